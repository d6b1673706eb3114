global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yaml]
scrape_configs:
  # The demo serves the daemon's and the cluster's metrics on one address.
  - job_name: cannstream
    static_configs:
      - targets: ["demo:9478"]
