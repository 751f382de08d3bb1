apiVersion: 1
providers:
  - name: dtnd
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
