# Each alert has a runbook, under its name, in docs/monitoring.md.
groups:
  - name: cannstream.records
    rules:
      # Device logs come in bursts, so device figures are shares of the time that the logs cover.
      # A window with no burst has no value, rather than a false 0.
      - record: device:cannstream_device_observed_seconds:increase10m
        expr: increase(cannstream_device_observed_seconds_total[10m]) > 0
      - record: device:cannstream_device_busy:ratio10m
        expr: increase(cannstream_device_busy_seconds_total[10m]) / device:cannstream_device_observed_seconds:increase10m
      - record: device:cannstream_device_idle:ratio10m
        expr: increase(cannstream_device_idle_seconds_total[10m]) / device:cannstream_device_observed_seconds:increase10m
      - record: device:cannstream_device_exposed_communication:ratio10m
        expr: >-
          increase(cannstream_device_exposed_communication_seconds_total[10m])
          / device:cannstream_device_observed_seconds:increase10m
      - record: capture:cannstream_step_seconds:mean10m
        expr: rate(cannstream_step_seconds_sum[10m]) / (rate(cannstream_step_seconds_count[10m]) > 0)

  # A group moves between cluster processes in a rebalance. Without `instance`, its alert stays the same alert.
  - name: cannstream.jobs
    rules:
      - alert: CannstreamHang
        expr: max without (instance, pod) (cannstream_cluster_findings{rule="hang"}) > 0
        labels: {severity: critical}
        annotations:
          summary: Rank {{ $labels.rank }} of job {{ $labels.job_id }} has not joined a collective in {{ $labels.group }}.
          runbook: docs/monitoring.md#cannstreamhang
      - alert: CannstreamMismatch
        expr: max without (instance, pod) (cannstream_cluster_findings{rule="mismatch"}) > 0
        labels: {severity: critical}
        annotations:
          summary: Rank {{ $labels.rank }} of job {{ $labels.job_id }} differs from its peers in {{ $labels.group }}.
          runbook: docs/monitoring.md#cannstreammismatch
      - alert: CannstreamStraggler
        expr: max without (instance, pod) (cannstream_cluster_findings{rule="straggler"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of job {{ $labels.job_id }} keeps coming late in {{ $labels.group }}.
          runbook: docs/monitoring.md#cannstreamstraggler
      - alert: CannstreamDeviceIdle
        expr: device:cannstream_device_idle:ratio10m > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Device {{ $labels.device }} on {{ $labels.instance }} is idle {{ $value | humanizePercentage }} of the time.
          runbook: docs/monitoring.md#cannstreamdeviceidle

  - name: cannstream.daemon
    rules:
      - alert: CannstreamDown
        expr: up{job=~".*cannstream.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cannstream on {{ $labels.instance }} does not answer.
          runbook: docs/monitoring.md#cannstreamdown
      # A stalled sink also makes a daemon unready and late. One cause gives one alert.
      - alert: CannstreamSinkDown
        expr: cannstream_sink_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cannstream on {{ $labels.instance }} cannot deliver events.
          runbook: docs/monitoring.md#cannstreamsinkdown
      - alert: CannstreamNotReady
        expr: cannstream_ready == 0 unless cannstream_sink_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cannstream on {{ $labels.instance }} is not ready.
          runbook: docs/monitoring.md#cannstreamnotready
      - alert: CannstreamLagging
        # A capture's series have labels of their own, so the alert takes the daemon's.
        expr: cannstream_sink_up * on (job, instance) group_left () max by (job, instance) (cannstream_lag_seconds) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cannstream on {{ $labels.instance }} is {{ $value | humanizeDuration }} behind.
          runbook: docs/monitoring.md#cannstreamlagging
      - alert: CannstreamDataLoss
        expr: >-
          increase(cannstream_losses_total[10m]) > 0
          or label_replace(increase(cannstream_sink_oversize_events_total[10m]) > 0, "reason", "oversize", "", "")
        labels: {severity: warning}
        annotations:
          summary: Profiler data was lost on {{ $labels.instance }} ({{ $labels.reason }}).
          runbook: docs/monitoring.md#cannstreamdataloss
      - alert: CannstreamUnreadableCaptures
        expr: cannstream_captures{state="unreadable"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cannstream on {{ $labels.instance }} cannot read {{ $value }} of its captures or folders.
          runbook: docs/monitoring.md#cannstreamunreadablecaptures
