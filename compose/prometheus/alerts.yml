groups:
  - name: dtnd
    rules:
      # The second expression covers controllers that report no congestion state.
      - alert: NodeStaysCongested
        expr: |
          max by (node) (dtnd_congestion_state{state="C"} == 1)
          or max by (node) (dtnd_buffer_used_bytes / dtnd_buffer_capacity_bytes > 0.95)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been congested or nearly full for five real minutes"
          remedy: Give it a larger buffer or more contacts, or offer less traffic.

      - alert: ShaperRunsLate
        expr: |
          (sum by (node) (rate(dtnd_shaper_late_packets_total[5m]))
            + sum by (node) (rate(dtnd_shaper_overruns_total[5m])))
          / (sum by (node) (rate(dtnd_shaper_packets_total[5m]))
            + sum by (node) (rate(dtnd_shaper_overruns_total[5m]))) > 0.01
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.node }}'s packets are over 0.25 s late"
          remedy: The links do not follow the plan, so results are invalid. Lower the speed.

      - alert: TargetDown
        expr: up{job=~"dtnd|dtnd-shaper"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} of {{ $labels.node }} cannot be scraped"
          remedy: Read its log. Under Compose, restart a node whose shaper's container was restarted.

      - alert: NeighbourDisagrees
        expr: dtnd_neighbour_plan_differs == 1 or abs(dtnd_neighbour_clock_offset_seconds) > 2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.neighbour }} has a different plan or clock from {{ $labels.node }}"
          remedy: Deploy one scenario and time zero to both, and synchronise their clocks.

      - alert: StoreFailing
        expr: dtnd_store_failing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot write to its disk, and accepts no bundles"
          remedy: "`dtnd status` shows the cause."
