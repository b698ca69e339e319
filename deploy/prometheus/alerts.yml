# For the metrics of an hourly `laggard fleet --metrics`.
groups:
  - name: laggard
    rules:
      - alert: LaggardReplaceNodeNow
        expr: laggard_nodes{state="replace_now"} > 0
        labels:
          severity: critical
        annotations:
          summary: "Hosts that slow their jobs by 20% or more: {{ $value }}. Run `laggard nodes`."
      - alert: LaggardReplaceNodeAtCheckpoint
        expr: laggard_nodes{state="replace_at_checkpoint"} > 0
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
