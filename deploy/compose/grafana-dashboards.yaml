apiVersion: 1
providers:
  - name: cannstream
    type: file
    options:
      path: /etc/grafana/dashboards
