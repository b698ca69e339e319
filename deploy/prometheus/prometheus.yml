# Merge this into your own configuration.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: laggard
    scrape_interval: 30s
    static_configs:
      - targets: ["127.0.0.1:8517"]
    # If the server has a LAGGARD_TOKEN:
    # authorization:
    #   credentials_file: /etc/prometheus/laggard-token
