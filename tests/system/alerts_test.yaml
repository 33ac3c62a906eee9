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
  - interval: 1m
    input_series:
      - series: up{job="qosmaster", instance="down"}
        values: 0x100
      - series: up{job="qosmaster", instance="fine"}
        values: 1x98 0 0
      - series: qosagent_master_connected{instance="cut"}
        values: 0x100
      - series: qosagent_master_connected{instance="fine"}
        values: 1x100
      - series: qosmaster_database_up{instance="bad"}
        values: 1x90 0x9
      - series: qosmaster_database_up{instance="fine"}
        values: 1x100
      - series: qosmaster_nodes{state="lost", instance="bad"}
        values: 2x100
      - series: qosmaster_nodes{state="lost", instance="fine"}
        values: 0x100
      - series: qosmaster_nodes{state="ready", instance="fine"}
        values: 9x100
      - series: qosmaster_workloads{state="lost", instance="bad"}
        values: 1x100
      - series: qosmaster_workloads{state="running", instance="fine"}
        values: 9x100
      - series: qosmaster_queue_length{instance="bad"}
        values: 3x100
      - series: qosmaster_queue_length{instance="fine"}
        values: 500-1x100
      - series: qosmaster_queue_length{instance="idle"}
        values: 0x100
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 100m
        exp_samples:
          - labels: '{alertname="QosMasterDown", instance="down"}'
            value: 1
          - labels: '{alertname="QosAgentCutOff", instance="cut"}'
            value: 1
          - labels: '{alertname="QosMasterDatabaseDown", instance="bad"}'
            value: 1
          - labels: '{alertname="QosNodesLost", instance="bad"}'
            value: 1
          - labels: '{alertname="QosWorkloadsLost", instance="bad"}'
            value: 1
          - labels: '{alertname="QosQueueNotShrinking", instance="bad"}'
            value: 1
