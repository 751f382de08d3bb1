global:
  # At speed 240, a contact of 1000 s lasts four seconds.
  scrape_interval: 2s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  # targets.json sets `job` to dtnd or dtnd-shaper, and `node`. A node exports the same `node` label.
  - job_name: dtnd
    honor_labels: true
    file_sd_configs:
      - files: [targets.json]
