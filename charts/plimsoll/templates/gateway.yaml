{{- /* The parentheses are for `helm upgrade --reuse-values`, which leaves out values that are newer than the release. */}}
{{- if (.Values.gateway).enabled }}
{{- $name := include "plimsoll.gateway.name" . }}
{{- $gateway := .Values.gateway -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "plimsoll.gateway.metadata" . | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  selector:
    matchLabels:
      {{- include "plimsoll.gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "plimsoll.gateway.labels" . | nindent 8 }}
      annotations: {{ include "plimsoll.podAnnotations" $gateway }}
    spec:
      serviceAccountName: {{ $name }}
      # It exits as soon as its requests are answered. The last may come at the end of the 5 s that it lingers.
      terminationGracePeriodSeconds: {{ add 5 $gateway.holdSeconds $gateway.drainSeconds }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "plimsoll.gateway.selector" . | nindent 14 }}
      {{- include "plimsoll.pod" (list . $gateway) | nindent 6 }}
      containers:
        - name: gateway
          args:
            - gateway
            - --address=[::]:8000
            - --health-address=[::]:8080
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            - --default-namespace={{ coalesce $gateway.defaultNamespace .Values.watchNamespace "default" }}
            {{- range $gateway.corsOrigins }}
            - {{ printf "--cors-origin=%s" . | quote }}
            {{- end }}
            - --hold-seconds={{ int $gateway.holdSeconds }}
            - --max-held={{ int $gateway.maxHeld }}
            - --max-held-bytes={{ $gateway.maxHeldBytes }}
            - --max-body={{ $gateway.maxBody }}
            - --max-buffered={{ $gateway.maxBuffered }}
            - --max-resumable={{ $gateway.maxResumable | default "128Mi" }}
            - --max-connections={{ int $gateway.maxConnections }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: health, containerPort: 8080}
          {{- include "plimsoll.container" (list . $gateway) | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "plimsoll.gateway.metadata" . | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  {{- /* A load balancer gets no second public address unasked. */}}
  {{- with $gateway.service.ipFamilyPolicy | default (eq $gateway.service.type "ClusterIP" | ternary "PreferDualStack" "") }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "plimsoll.gateway.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "plimsoll.gateway.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "plimsoll.gateway.selector" . | nindent 6 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "plimsoll.gateway.metadata" . | nindent 2 }}
---
{{ include "plimsoll.grant" (list . $name "plimsoll.gateway.labels" $name .Values.watchNamespace) }}
rules:
  - apiGroups: [plimsoll.dev]
    resources: [modeldeployments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
{{ include "plimsoll.grant" (list . $name "plimsoll.gateway.labels" (print $name "-leases") .Release.Namespace) }}
rules:
  # All that it writes: which models are waited for.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
{{- end }}
