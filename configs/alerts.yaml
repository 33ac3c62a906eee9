# Prometheus alert rules. They assume that the scrape jobs are named qosagent and qosmaster.
groups:
  - name: qosagent
    rules:
      - alert: QosSlaViolated
        expr: rate(qosagent_workload_violation_seconds_total[5m]) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workload }} misses its SLA over 10% of the time. Run qosctl explain on {{ $labels.instance }}."
      - alert: QosSlaNotKept
        expr: qosagent_workload_state{state=~"no-signal|unenforced"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} is {{ $labels.state }}. Run qosctl status on {{ $labels.instance }}."
      - alert: QosPauseForgotten
        expr: qosagent_workload_state{state="paused"} == 1
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} has been paused for 12 hours. Run qosctl resume on {{ $labels.instance }}."
      - alert: QosAgentDown
        expr: up{job="qosagent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so its SLAs may not be kept."
      - alert: QosAgentLagging
        expr: rate(qosagent_tick_overruns_total[5m]) > 0.1 * rate(qosagent_ticks_total[5m]) or rate(qosagent_ticks_total[5m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot keep up with its tick."
      - alert: QosSettingsContested
        expr: rate(qosagent_repairs_total[10m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Another program on {{ $labels.instance }} keeps overwriting the agent's settings. See the agent's log."
      - alert: QosInterfaceNotShaped
        expr: qosagent_interface_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} cannot be shaped. Run qosctl doctor on {{ $labels.instance }}."
      - alert: QosGpuUnhealthy
        expr: qosagent_gpu_healthy == 0 or qosagent_gpu_driver_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A GPU or its driver has failed. Run qosctl doctor on {{ $labels.instance }}."
      - alert: QosAgentCutOff
        expr: qosagent_master_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot reach its master. Run qosctl doctor there."
  - name: qosmaster
    rules:
      - alert: QosMasterDown
        expr: up{job="qosmaster"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The master on {{ $labels.instance }} cannot be scraped. If it is down, nothing is admitted or moved."
      - alert: QosMasterDatabaseDown
        expr: qosmaster_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The master on {{ $labels.instance }} cannot use its database, so it admits nothing. See its log."
      - alert: QosNodesLost
        expr: qosmaster_nodes{state="lost"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes are lost. Run qosctl nodes, and qosctl forget for those that are gone for good."
      - alert: QosWorkloadsLost
        expr: qosmaster_workloads{state="lost"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} workloads have lost their node and have no other. Run qosctl workloads --state lost."
      - alert: QosQueueNotShrinking
        expr: qosmaster_queue_length > 0 and delta(qosmaster_queue_length[30m]) >= 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workloads wait, and the queue does not shrink. Run qosctl workloads --state queued."
