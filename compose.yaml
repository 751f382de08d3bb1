# Written by `dtnd deploy`; change the scenario and deploy it again, or add a compose.override.yaml.
#
#   docker compose up --build              Grafana is at localhost:3000, Prometheus at localhost:9090
#   DTND_SPEED=1 docker compose up         unscaled delays; another speed begins a new run
#   docker compose down --volumes          delete time zero, the keys and all bundles
name: dtnd-earth-mars

# Every node and shaper has these variables, so that Compose recreates it when a new run begins.
x-run: &run
  DTND_SPEED: ${DTND_SPEED:-240}
  DTND_SUBNET: ${DTND_SUBNET:-10.113.113}
  DTND_SCENARIO: "45d88ef046863b85"

x-hardening: &hardening
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 10m, max-file: "2"}}

x-dtnd: &dtnd
  <<: *hardening
  image: ${COMPOSE_PROJECT_NAME}-image
  pull_policy: never
  read_only: true
  environment: *run

x-healthcheck: &healthcheck {interval: 5s, timeout: 10s, retries: 3, start_period: 2m}

# A shaper owns the network namespace and its node joins it, so the node needs no privilege and
# is still shaped after a restart.
x-shaper: &shaper
  <<: *dtnd
  user: "0"
  working_dir: /
  cap_add: [NET_ADMIN, NET_RAW, SYS_NICE]
  devices: [/dev/net/tun]
  cpu_shares: 9500  # the CPU weight of nice -10, which a shaper has outside a container
  volumes: ["testbed:/testbed"]
  restart: unless-stopped
  depends_on:
    setup: {condition: service_completed_successfully}

x-node: &node
  <<: *dtnd
  init: true
  restart: unless-stopped
  stop_grace_period: 1m

services:
  # Writes time zero, the speed and the keys into the volumes, and exits.
  setup:
    <<: *dtnd
    build:
      context: .
      dockerfile: compose/Dockerfile
      args: [DTND_BASE_IMAGE]
    user: "0"
    working_dir: /
    cap_add: [CHOWN, SETGID, SETUID]
    network_mode: none
    entrypoint: [python, -m, dtnd.testbed.deploy.volumes]
    command: [setup]
    environment:
      <<: *run
      DTND_LEAD: ${DTND_LEAD:-20s}
    volumes:
      - ./compose/scenario.toml:/etc/dtnd/scenario.toml:ro,z
      - testbed:/testbed
      - state-1:/nodes/1
      - state-2:/nodes/2
      - state-3:/nodes/3
      - state-4:/nodes/4
      - state-5:/nodes/5

  shaper-base:
    <<: *shaper
    command: [container, shaper, "base", --report, /testbed/shaper-1.json]
    hostname: "base"
    networks:
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.10", aliases: ["base"]}
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.10/9114", /ready]

  "base":
    <<: *node
    command: [container, node, "${DTND_SUBNET:-10.113.113}.10/9114", "base"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.10/9113", /metrics]
    network_mode: service:shaper-base
    volumes: ["testbed:/testbed:ro", "state-1:/state"]
    depends_on:
      shaper-base: {condition: service_healthy, restart: true}

  shaper-sat0:
    <<: *shaper
    command: [container, shaper, "sat0", --report, /testbed/shaper-2.json]
    hostname: "sat0"
    networks:
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.11", aliases: ["sat0"]}
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.11/9114", /ready]

  "sat0":
    <<: *node
    command: [container, node, "${DTND_SUBNET:-10.113.113}.11/9114", "sat0"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.11/9113", /metrics]
    network_mode: service:shaper-sat0
    volumes: ["testbed:/testbed:ro", "state-2:/state"]
    depends_on:
      shaper-sat0: {condition: service_healthy, restart: true}

  shaper-sat1:
    <<: *shaper
    command: [container, shaper, "sat1", --report, /testbed/shaper-3.json]
    hostname: "sat1"
    networks:
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.12", aliases: ["sat1"]}
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.12/9114", /ready]

  "sat1":
    <<: *node
    command: [container, node, "${DTND_SUBNET:-10.113.113}.12/9114", "sat1"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.12/9113", /metrics]
    network_mode: service:shaper-sat1
    volumes: ["testbed:/testbed:ro", "state-3:/state"]
    depends_on:
      shaper-sat1: {condition: service_healthy, restart: true}

  shaper-rover1:
    <<: *shaper
    command: [container, shaper, "rover1", --report, /testbed/shaper-4.json]
    hostname: "rover1"
    networks:
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.13", aliases: ["rover1"]}
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.13/9114", /ready]

  "rover1":
    <<: *node
    command: [container, node, "${DTND_SUBNET:-10.113.113}.13/9114", "rover1"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.13/9113", /metrics]
    network_mode: service:shaper-rover1
    volumes: ["testbed:/testbed:ro", "state-4:/state"]
    depends_on:
      shaper-rover1: {condition: service_healthy, restart: true}

  shaper-rover2:
    <<: *shaper
    command: [container, shaper, "rover2", --report, /testbed/shaper-5.json]
    hostname: "rover2"
    networks:
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.14", aliases: ["rover2"]}
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.14/9114", /ready]

  "rover2":
    <<: *node
    command: [container, node, "${DTND_SUBNET:-10.113.113}.14/9114", "rover2"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, container, answers, "${DTND_SUBNET:-10.113.113}.14/9113", /metrics]
    network_mode: service:shaper-rover2
    volumes: ["testbed:/testbed:ro", "state-5:/state"]
    depends_on:
      shaper-rover2: {condition: service_healthy, restart: true}

  prometheus:
    <<: *hardening
    image: ${DTND_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=1GB
    volumes: ["./compose/prometheus:/etc/prometheus:ro,z", "prometheus:/prometheus"]
    networks:
      default: {}
      links: {ipv4_address: "${DTND_SUBNET:-10.113.113}.2"}
    ports: ["127.0.0.1:${DTND_PROMETHEUS_PORT:-9090}:9090"]
    restart: unless-stopped

  grafana:
    <<: *hardening
    image: ${DTND_GRAFANA_IMAGE:-grafana/grafana:12.0.2}
    environment:
      # Anonymous read-only access from this machine. There is no account, and so no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/dtnd.json
    volumes:
      - ./compose/grafana/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./compose/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro,z
    ports: ["127.0.0.1:${DTND_GRAFANA_PORT:-3000}:3000"]
    restart: unless-stopped

networks:
  links:
    internal: true
    ipam:
      config: [{subnet: "${DTND_SUBNET:-10.113.113}.0/24"}]

volumes:
  testbed:
  prometheus:
  state-1:
  state-2:
  state-3:
  state-4:
  state-5:
