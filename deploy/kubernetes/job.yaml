# A training Job whose captures cannstream follows. Put in your own image and command.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          # It needs the CANN toolkit, with msprof on PATH.
          image: registry.example.com/my-training:1.0
          command:
            - msprof
            - --output=/profiles
            - --task-time=l1
            - --ai-core=off
            # The profiler deletes a capture's oldest files when it reaches half of this.
            - --storage-limit=2000MB
            - python
            - train.py
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # Not batch.kubernetes.io/job-name, which came with Kubernetes 1.27. Under Volcano, use volcano.sh/job-name.
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['job-name']
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          resources:
            limits:
              huawei.com/Ascend910: 8
          volumeMounts:
            # The pod sees only its own folder, and the chart's path pattern takes labels from these names.
            - name: profiles
              mountPath: /profiles
              subPathExpr: $(POD_NAMESPACE)/$(JOB_NAME)/$(POD_NAME)
      volumes:
        - name: profiles
          hostPath:
            path: /var/profiles
            type: DirectoryOrCreate
