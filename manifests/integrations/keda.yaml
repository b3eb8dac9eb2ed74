# KEDA scales the model `chat` in the namespace `default`, from zero and back.
# docs/guides/autoscaling.md says what it needs.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: chat, namespace: default}
spec:
  scaleTargetRef: {apiVersion: plimsoll.dev/v1alpha1, kind: ModelDeployment, name: chat}
  minReplicaCount: 0
  maxReplicaCount: 4
  pollingInterval: 5
  triggers:
    # The requests that are open. Those that the gateway holds are not enough: they fall to 0 once a replica serves.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # For each replica.
        threshold: "16"
        query: |
          sum({__name__=~"plimsoll_gateway_requests_held|plimsoll_requests_(running|waiting)", namespace="default", model="chat"})
            or vector(0)
    # How many were open on average, which counts those that begin and end between two scrapes.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        threshold: "16"
        query: |
          sum(rate(plimsoll_request_seconds_sum{namespace="default", model="chat"}[1m])) or vector(0)
