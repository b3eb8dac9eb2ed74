# docs/start/install.md shows how to install the chart.

# One image holds the operator, the gateway and the engine. The default is the one that scripts/image loads into the
# throwaway cluster. A chart that scripts/release has packaged names the image that it built.
image:
  repository: localhost/plimsoll
  # TAG, TAG@sha256:... or sha256:...
  tag: dev
  # The Dockerfile's cuda target, for the engine of a model with spec.gpu. Default: REPOSITORY:TAG-cuda.
  cuda: ""
  # amd64 or arm64, if the images are built for only that one. Every pod then keeps to such nodes.
  architecture: ""
  # For every pod, the models' too.
  pullPolicy: IfNotPresent

# For the operator and the gateway. A model's pods are in another namespace, and take spec.pod.imagePullSecrets.
imagePullSecrets: []

# Serve the models of this namespace only, with Roles in place of ClusterRoles. Default: every namespace.
watchNamespace: ""

# Turn this off where something else owns the CRD, such as another release.
installCRD: true

# Lets whoever has the built-in view, edit or admin role in a namespace do the same with its ModelDeployments.
aggregateRoles: true

# A filter in the syntax of RUST_LOG, such as info,plimsoll_operator=debug.
logLevel: info
# json or text, for the operator and the gateway.
logFormat: json

# Pinned: an upgrade leaves the models' pods on the image that they have. Automatic: it rolls them onto this one.
# A model's own spec.engineUpdate goes over this.
engineUpdate: Pinned

# The operator's pods. One leads, and the others stand by.
replicas: 1
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 256Mi
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

gateway:
  # Without it a model is reached only at its own Service, and nothing wakes one from zero.
  enabled: true
  replicas: 2
  # The address in each model's status.url, such as an Ingress's. Default: the gateway's Service.
  url: ""
  # The namespace that /v1 serves. Default: watchNamespace, or else default.
  defaultNamespace: ""
  # The origins whose web pages may call it, such as https://app.example, or "*" for any.
  corsOrigins: []
  # How long a request may wait for its model to have a replica.
  holdSeconds: 600
  # How many may wait for one model, and how large their bodies may be together.
  maxHeld: 1024
  maxHeldBytes: 32Mi
  # How large one body may be, and all bodies together.
  maxBody: 16Mi
  maxBuffered: 128Mi
  # How much is kept of open streams, so that they can be resumed on another replica.
  maxResumable: 128Mi
  maxConnections: 4096
  # How long an answer may still take in a pod that is stopping, after the longest hold.
  drainSeconds: 120
  service:
    type: ClusterIP
    port: 80
    # Default: PreferDualStack for a ClusterIP, and otherwise the cluster's primary family alone.
    ipFamilyPolicy: ""
    annotations: {}
  resources:
    requests:
      cpu: 25m
      memory: 64Mi
    # It covers maxBuffered, maxResumable, and maxConnections with their buffers.
    limits:
      memory: 768Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

monitoring:
  # Only on OpenShift, where a PodMonitor or a rule sees no namespace but its own: those that have models.
  # Default: watchNamespace, or else the gateway's default namespace.
  modelNamespaces: []
  # These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
  podMonitor:
    enabled: false
    labels: {}
    interval: 15s
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap, for Grafana's sidecar to find by its labels.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Each list of peers is in the form of a NetworkPolicy's `from`.
networkPolicy:
  enabled: false
  # Who may use the gateway. Default: anyone.
  clients: []
  # Who may read the metrics. Default: nobody.
  scrapers: []
  # Where model pods get a policy too. Default: watchNamespace, if that is set.
  modelNamespaces: []
  # Who may use those models' own Services. Default: nobody but the gateway.
  directClients: []
