# Prometheus can load this file as it is. tests/monitoring has its tests.
groups:
  - name: plimsoll-models
    rules:
      - alert: PlimsollModelStalled
        expr: max by (namespace, model, reason) (plimsoll_model_condition{type="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} is stalled: {{ $labels.reason }}. kubectl describe pmd says what to change."
      # A new node and a large download take a while. A model that sleeps counts as Ready.
      - alert: PlimsollModelNotReady
        expr: max by (namespace, model) (plimsoll_model_condition{type="Ready"}) == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} has had no ready replica for 30 minutes."
      - alert: PlimsollModelOutOfMemory
        expr: max by (namespace, model, reason) (plimsoll_model_condition{type="OutOfMemory"}) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} ran out of memory: {{ $labels.reason }}. Its status.oom says what was done."
      - alert: PlimsollModelUnderPressure
        expr: max by (namespace, model) (plimsoll_pressure) >= 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} has been short of memory for 15 minutes. It may need more replicas."
      - alert: PlimsollWorkerRestarting
        expr: sum by (namespace, model) (increase(plimsoll_worker_restarts_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.namespace }}/{{ $labels.model }} keep restarting."
  - name: plimsoll-operator
    rules:
      - alert: PlimsollOperatorDown
        expr: absent(plimsoll_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator leads. Models serve on, but none wakes or scales.
      - alert: PlimsollOperatorFailing
        expr: |
          sum(rate(plimsoll_operator_reconciles_total{result="error"}[10m]))
            / sum(rate(plimsoll_operator_reconciles_total[10m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the operator's passes fail. Its log says why.
  - name: plimsoll-gateway
    rules:
      - alert: PlimsollGatewayDown
        expr: absent(plimsoll_gateway_buffered_bytes)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers Prometheus.
      - alert: PlimsollGatewayFailing
        expr: |
          sum by (namespace, model) (rate(plimsoll_gateway_requests_total{code=~"429|5.."}[5m]))
            / sum by (namespace, model) (rate(plimsoll_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.namespace }}/{{ $labels.model }} fail, or are refused for load."
      - alert: PlimsollRequestsHeld
        expr: sum by (namespace, model) (plimsoll_gateway_requests_held) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Requests for {{ $labels.namespace }}/{{ $labels.model }} have found no replica for 15 minutes."
