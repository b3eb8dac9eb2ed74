# Generated from the chart. Do not edit: docs/start/install.md shows how to set the image.
# Apply the CRD first. It is in a file apart, so that deleting this one leaves the models.
apiVersion: v1
kind: Namespace
metadata:
  name: plimsoll-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: plimsoll/templates/gateway.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plimsoll-gateway
  namespace: "plimsoll-system"
  labels:
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll-gateway
      app.kubernetes.io/instance: "plimsoll"
---
# Source: plimsoll/templates/gateway.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: plimsoll-gateway
  namespace: "plimsoll-system"
  labels:
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
---
# Source: plimsoll/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: plimsoll-operator
  namespace: plimsoll-system
  labels:
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
---
# Source: plimsoll/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-gateway
rules:
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: plimsoll/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-operator
rules:
  # It reads the spec, and writes only the status.
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments]
    verbs: [list, watch]
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments/status]
    verbs: [update]
  # Some clusters require this of whoever makes a child that a foreground deletion waits for.
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments/finalizers]
    verbs: [update]
  # `get` shows whether a name is taken. The garbage collector does the deleting.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  # They tell the new pods of a restart from the old, and say why a pod is refused.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, create, delete]
  # After an OOM kill it raises a pod's limit or lowers its plan, and it deletes a pod whose GPU keeps failing.
  # It also gives them their resource's labels.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  # For a claim's access modes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # For gpu.deviceClass.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [create]
  # Only events say why a Job has no pod, why a volume does not mount, or whether a node is being added.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
# Source: plimsoll/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plimsoll-view
  labels:
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments, modeldeployments/scale, modeldeployments/status]
    verbs: [get, list, watch]
---
# Source: plimsoll/templates/user-roles.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plimsoll-edit
  labels:
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments, modeldeployments/scale]
    verbs: [create, update, patch, delete, deletecollection]

---
# Source: plimsoll/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-gateway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plimsoll-gateway}
subjects:
  - {kind: ServiceAccount, name: plimsoll-gateway, namespace: "plimsoll-system"}
---
# Source: plimsoll/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plimsoll-operator}
subjects:
  - {kind: ServiceAccount, name: plimsoll-operator, namespace: "plimsoll-system"}
---
# Source: plimsoll/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-gateway-leases
  namespace: plimsoll-system
rules:
  # All that it writes: which models are waited for.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]

---
# Source: plimsoll/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-operator-leases
  namespace: plimsoll-system
rules:
  # Its own, by which one operator leads, and the gateways', which say what they hold.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]

---
# Source: plimsoll/templates/gateway.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-gateway-leases
  namespace: plimsoll-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plimsoll-gateway-leases}
subjects:
  - {kind: ServiceAccount, name: plimsoll-gateway, namespace: "plimsoll-system"}
---
# Source: plimsoll/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/instance: plimsoll
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/version: 0.1.0
  name: plimsoll-operator-leases
  namespace: plimsoll-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plimsoll-operator-leases}
subjects:
  - {kind: ServiceAccount, name: plimsoll-operator, namespace: "plimsoll-system"}
---
# Source: plimsoll/templates/gateway.yaml
apiVersion: v1
kind: Service
metadata:
  name: plimsoll-gateway
  namespace: "plimsoll-system"
  labels:
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  ipFamilyPolicy: PreferDualStack
  selector:
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/instance: "plimsoll"
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Source: plimsoll/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll-operator
  namespace: plimsoll-system
  labels:
    app.kubernetes.io/name: plimsoll-operator
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
spec:
  # One leads, and the others stand by. Models serve on while there is none, but are not scaled or woken.
  replicas: 1
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll-operator
      app.kubernetes.io/instance: "plimsoll"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plimsoll-operator
        app.kubernetes.io/instance: "plimsoll"
        app.kubernetes.io/version: "0.1.0"
      annotations: {"config.alpha.linkerd.io/proxy-enable-native-sidecar":"true","sidecar.istio.io/nativeSidecar":"true"}
    spec:
      serviceAccountName: plimsoll-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          args:
            - run
            - --engine-image=localhost/plimsoll:dev
            - --engine-cuda-image=localhost/plimsoll:dev-cuda
            - --engine-pull-policy=IfNotPresent
            - --engine-update=Pinned
            - --health-address=[::]:8080
            - --leader-election
            - "--gateway-url=http://plimsoll-gateway.plimsoll-system.svc"
          ports:
            - {name: health, containerPort: 8080}
          image: "localhost/plimsoll:dev"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/plimsoll-operator]
          env:
            - {name: RUST_LOG, value: "info"}
            - {name: PLIMSOLL_LOG_FORMAT, value: json}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"50m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError

---
# Source: plimsoll/templates/gateway.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll-gateway
  namespace: "plimsoll-system"
  labels:
    app.kubernetes.io/name: plimsoll-gateway
    app.kubernetes.io/instance: "plimsoll"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll-gateway
      app.kubernetes.io/instance: "plimsoll"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plimsoll-gateway
        app.kubernetes.io/instance: "plimsoll"
        app.kubernetes.io/version: "0.1.0"
      annotations: {"config.alpha.linkerd.io/proxy-enable-native-sidecar":"true","sidecar.istio.io/nativeSidecar":"true"}
    spec:
      serviceAccountName: plimsoll-gateway
      # It exits as soon as its requests are answered. The last may come at the end of the 5 s that it lingers.
      terminationGracePeriodSeconds: 725
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: plimsoll-gateway
              app.kubernetes.io/instance: "plimsoll"
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gateway
          args:
            - gateway
            - --address=[::]:8000
            - --health-address=[::]:8080
            - --default-namespace=default
            - --hold-seconds=600
            - --max-held=1024
            - --max-held-bytes=32Mi
            - --max-body=16Mi
            - --max-buffered=128Mi
            - --max-resumable=128Mi
            - --max-connections=4096
          ports:
            - {name: http, containerPort: 8000}
            - {name: health, containerPort: 8080}
          image: "localhost/plimsoll:dev"
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/plimsoll-operator]
          env:
            - {name: RUST_LOG, value: "info"}
            - {name: PLIMSOLL_LOG_FORMAT, value: json}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
          livenessProbe:
            httpGet: {path: /livez, port: health}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {"limits":{"memory":"768Mi"},"requests":{"cpu":"25m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
