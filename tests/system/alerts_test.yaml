rule_files: [../../configs/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: qosagent_workload_violation_seconds_total{workload="api", instance="n1"}
        values: 0+30x15
      - series: qosagent_workload_violation_seconds_total{workload="fine", instance="n1"}
        values: 0+1x15
    promql_expr_test:
      - expr: count by (alertname, workload) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - labels: '{alertname="QosSlaViolated", workload="api"}'
            value: 1
