# For `promtool test rules`. Each alert fires for the model `ill`, not before its time, and never for the model `well`.
rule_files: [../../charts/plimsoll/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'plimsoll_model_condition{namespace="a", model="ill", type="Stalled", reason="DoesNotFit"}', values: 1+0x40}
      - {series: 'plimsoll_model_condition{namespace="a", model="well", type="Stalled", reason="Serving"}', values: 0+0x40}
      # A change of reason does not start the wait again.
      - {series: 'plimsoll_model_condition{namespace="a", model="ill", type="Ready", reason="Downloading"}', values: 0+0x19 stale}
      - {series: 'plimsoll_model_condition{namespace="a", model="ill", type="Ready", reason="Loading"}', values: _x20 0+0x20}
      - {series: 'plimsoll_model_condition{namespace="a", model="well", type="Ready", reason="ScaledToZero"}', values: 1+0x40}
      - {series: 'plimsoll_model_condition{namespace="a", model="ill", type="OutOfMemory", reason="HostOOMKilled"}', values: 0 0 1+0x38}
      - {series: 'plimsoll_pressure{namespace="a", model="ill", pod="1"}', values: 1+0x40}
      - {series: 'plimsoll_pressure{namespace="a", model="ill", pod="2"}', values: 0+0x40}
      - {series: 'plimsoll_pressure{namespace="a", model="well"}', values: 1+0x10 0 1+0x28}
      - {series: 'plimsoll_worker_restarts_total{namespace="a", model="ill"}', values: 0+0x30 1+1x9}
      - {series: 'plimsoll_worker_restarts_total{namespace="a", model="well"}', values: 7+0x30 8+0x9}
    alert_rule_test:
      - {alertname: PlimsollModelStalled, eval_time: 4m}
      - alertname: PlimsollModelStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, model: ill, reason: DoesNotFit}
            exp_annotations: {summary: "a/ill is stalled: DoesNotFit. kubectl describe pmd says what to change."}
      - {alertname: PlimsollModelNotReady, eval_time: 29m}
      - alertname: PlimsollModelNotReady
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, model: ill}
            exp_annotations: {summary: a/ill has had no ready replica for 30 minutes.}
      - {alertname: PlimsollModelOutOfMemory, eval_time: 1m}
      - alertname: PlimsollModelOutOfMemory
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, model: ill, reason: HostOOMKilled}
            exp_annotations: {summary: "a/ill ran out of memory: HostOOMKilled. Its status.oom says what was done."}
      - {alertname: PlimsollModelUnderPressure, eval_time: 14m}
      - alertname: PlimsollModelUnderPressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, model: ill}
            exp_annotations: {summary: a/ill has been short of memory for 15 minutes. It may need more replicas.}
      - {alertname: PlimsollWorkerRestarting, eval_time: 32m}
      - alertname: PlimsollWorkerRestarting
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, model: ill}
            exp_annotations: {summary: The workers of a/ill keep restarting.}

  - interval: 1m
    input_series:
      # The lead passes from one to the other, and then is lost.
      - {series: 'plimsoll_operator_leader{pod="1"}', values: 1+0x9 0+0x40}
      - {series: 'plimsoll_operator_leader{pod="2"}', values: 0+0x9 1+0x9 0+0x30}
      - {series: 'plimsoll_operator_reconciles_total{result="ok"}', values: 0+10x60}
      - {series: 'plimsoll_operator_reconciles_total{result="error"}', values: 0+1x29 30+10x30}
    alert_rule_test:
      - {alertname: PlimsollOperatorDown, eval_time: 24m}
      - alertname: PlimsollOperatorDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No operator leads. Models serve on, but none wakes or scales."}
      - {alertname: PlimsollOperatorFailing, eval_time: 40m}
      - alertname: PlimsollOperatorFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over a quarter of the operator's passes fail. Its log says why.}

  - interval: 1m
    input_series:
      - {series: 'plimsoll_gateway_buffered_bytes{pod="1"}', values: 0+0x9 stale}
      - {series: 'plimsoll_gateway_buffered_bytes{pod="2"}', values: 0+0x19 stale}
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="ill", code="200"}', values: 0+92x20}
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="ill", code="429"}', values: 0+4x20}
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="ill", code="503"}', values: 0+4x20}
      # Wrong keys and clients that leave are not the model's failures.
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="well", code="401"}', values: 0+50x20}
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="well", code="499"}', values: 0+50x20}
      - {series: 'plimsoll_gateway_requests_total{namespace="a", model="well", code="502"}', values: 0+1x20}
      - {series: 'plimsoll_gateway_requests_held{namespace="a", model="ill"}', values: 3+0x20}
      - {series: 'plimsoll_gateway_requests_held{namespace="a", model="well"}', values: 3+0x8 0+0x11}
    alert_rule_test:
      - {alertname: PlimsollGatewayDown, eval_time: 21m}
      - alertname: PlimsollGatewayDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No gateway answers Prometheus.}
      - {alertname: PlimsollGatewayFailing, eval_time: 4m}
      - alertname: PlimsollGatewayFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, model: ill}
            exp_annotations: {summary: "Over 5% of the requests for a/ill fail, or are refused for load."}
      - {alertname: PlimsollRequestsHeld, eval_time: 14m}
      - alertname: PlimsollRequestsHeld
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, model: ill}
            exp_annotations: {summary: Requests for a/ill have found no replica for 15 minutes.}
