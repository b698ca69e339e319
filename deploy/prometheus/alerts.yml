groups:
  # For the metrics of `laggard serve`, or of an hourly `laggard fleet --metrics`.
  - name: laggard
    rules:
      # A server names each host in the rules of the next group, which take the place of these two.
      - alert: LaggardReplaceNodeNow
        expr: laggard_nodes{state="replace_now"} > 0 unless on (instance) laggard_server_healthy
        labels:
          severity: critical
        annotations:
          summary: "Hosts that slow their jobs by 20% or more: {{ $value }}. Run `laggard nodes`."
      - alert: LaggardReplaceNodeAtCheckpoint
        expr: >-
          laggard_nodes{state="replace_at_checkpoint"} > 0
          unless on (instance) laggard_server_healthy
        labels:
          severity: warning
        annotations:
          summary: "Hosts to replace at the next checkpoint: {{ $value }}. Run `laggard nodes`."
      - alert: LaggardWasteHigh
        expr: laggard_fleet_waste_ratio > 0.10
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "Stragglers cost {{ $value | humanizePercentage }} of the GPU time."
      - alert: LaggardWasteRising
        expr: laggard_fleet_waste_ratio - laggard_fleet_previous_waste_ratio > 0.05
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "Waste is over five points higher than in the period before."
      - alert: LaggardBrokenJobs
        expr: laggard_fleet_broken_jobs > 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "Jobs that cannot be analysed: {{ $value }}. Run `laggard lake verify`."
      - alert: LaggardNoJobs
        expr: sum without (verdict) (laggard_fleet_jobs) == 0
        for: 2h
        labels:
          severity: warning
        annotations:
          summary: "The fleet report saw no job. Check the lake's location, and ingest."
      - alert: LaggardReportStale
        expr: >-
          time() - laggard_fleet_last_run_timestamp_seconds > 3 * 3600
          or absent(laggard_fleet_last_run_timestamp_seconds)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "There is no fleet report from the last three hours."
  # For the metrics of `laggard serve`.
  - name: laggard-server
    rules:
      - alert: LaggardJobStuck
        expr: laggard_job_alert{trouble=~"hung|failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.training_job }} makes no progress: {{ $labels.trouble }}."
          page: "{{ $labels.page }}"
      - alert: LaggardJobSlow
        expr: laggard_job_alert{trouble=~"straggling|slow"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.training_job }} is {{ $labels.trouble }}."
          page: "{{ $labels.page }}"
      - alert: LaggardJobUnreadable
        expr: laggard_job_state{state="error"} == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The files of {{ $labels.training_job }} cannot be used."
          page: "{{ $labels.page }}"
      - alert: LaggardReplaceHostNow
        expr: laggard_host_state{state="replace_now"} == 1
        labels:
          severity: critical
        annotations:
          summary: "Replace {{ $labels.host }} now."
          page: "{{ $labels.page }}"
      - alert: LaggardReplaceHostAtCheckpoint
        expr: laggard_host_state{state="replace_at_checkpoint"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Replace {{ $labels.host }} at the next checkpoint."
          page: "{{ $labels.page }}"
      - alert: LaggardServerBehind
        expr: laggard_server_healthy == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Laggard is not keeping up; its /healthz says why."
      - alert: LaggardWebhookFailing
        expr: laggard_server_unsent_alerts > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Alerts that wait for Laggard's webhook: {{ $value }}."
      - alert: LaggardServerDown
        expr: up{job="laggard"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Laggard does not answer, so no job is watched."
