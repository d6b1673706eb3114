# A Prometheus for one machine that runs both `cannstream run` and `cannstream cluster`. List your own nodes.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: cannstream
    static_configs:
      - targets: ["127.0.0.1:9478"]
  - job_name: cannstream-cluster
    static_configs:
      - targets: ["127.0.0.1:9479"]
