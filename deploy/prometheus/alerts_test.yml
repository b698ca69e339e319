# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: jobs and hosts
    interval: 1m
    input_series:
      - series: laggard_job_alert{training_job="a", trouble="hung", page="http://l/jobs/a"}
        values: 1x30
      - series: laggard_job_alert{training_job="b", trouble="straggling", page="http://l/jobs/b"}
        values: 1x30
      - series: laggard_job_alert{training_job="brief", trouble="slow", page="http://l/jobs/brief"}
        values: 1x2 stale
      - series: laggard_job_state{training_job="c", state="error", page="http://l/jobs/c"}
        values: 1x30
      - series: laggard_host_state{host="n1", state="replace_now", page="http://l/hosts/n1"}
        values: 1x30
      - series: laggard_host_state{host="n2", state="replace_at_checkpoint", page="http://l/hosts/n2"}
        values: 1x30
      - series: laggard_host_state{host="n3", state="watch", page="http://l/hosts/n3"}
        values: 1x30
      - series: laggard_nodes{state="replace_now"}
        values: 1x30
      - series: laggard_server_healthy
        values: 1x30
    alert_rule_test:
      - {eval_time: 2m, alertname: LaggardJobSlow, exp_alerts: []}
      - {eval_time: 20m, alertname: LaggardReplaceNodeNow, exp_alerts: []}
      - {eval_time: 20m, alertname: LaggardServerBehind, exp_alerts: []}
      - eval_time: 1m
        alertname: LaggardJobStuck
        exp_alerts:
          - exp_labels: {severity: critical, training_job: a, trouble: hung, page: "http://l/jobs/a"}
            exp_annotations: {summary: "a makes no progress: hung.", page: "http://l/jobs/a"}
      - eval_time: 6m
        alertname: LaggardJobSlow
        exp_alerts:
          - exp_labels:
              {severity: warning, training_job: b, trouble: straggling, page: "http://l/jobs/b"}
            exp_annotations: {summary: b is straggling., page: "http://l/jobs/b"}
      - eval_time: 20m
        alertname: LaggardJobUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, training_job: c, state: error, page: "http://l/jobs/c"}
            exp_annotations: {summary: The files of c cannot be used., page: "http://l/jobs/c"}
      - eval_time: 1m
        alertname: LaggardReplaceHostNow
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, state: replace_now, page: "http://l/hosts/n1"}
            exp_annotations: {summary: Replace n1 now., page: "http://l/hosts/n1"}
      - eval_time: 1m
        alertname: LaggardReplaceHostAtCheckpoint
        exp_alerts:
          - exp_labels:
              {severity: warning, host: n2, state: replace_at_checkpoint, page: "http://l/hosts/n2"}
            exp_annotations: {summary: Replace n2 at the next checkpoint., page: "http://l/hosts/n2"}

  - name: the server itself
    interval: 1m
    input_series:
      - series: laggard_server_healthy
        values: 0x30
      - series: laggard_server_unsent_alerts
        values: 3x30
      - series: up{job="laggard"}
        values: 1x20 0x10
      - series: up{job="node"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 5m, alertname: LaggardServerBehind, exp_alerts: []}
      - {eval_time: 20m, alertname: LaggardServerDown, exp_alerts: []}
      - eval_time: 15m
        alertname: LaggardServerBehind
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Laggard is not keeping up; its /healthz says why.}
      - eval_time: 15m
        alertname: LaggardWebhookFailing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Alerts that wait for Laggard's webhook: 3."}
      - eval_time: 28m
        alertname: LaggardServerDown
        exp_alerts:
          - exp_labels: {severity: critical, job: laggard}
            exp_annotations: {summary: "Laggard does not answer, so no job is watched."}
