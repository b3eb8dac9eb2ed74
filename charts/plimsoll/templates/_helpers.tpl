{{- define "plimsoll.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* image.tag is TAG, TAG@DIGEST or DIGEST. */}}
{{- define "plimsoll.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toString | trimPrefix "@" -}}
{{ .Values.image.repository }}{{ regexMatch "^[a-z0-9]+:" $tag | ternary "@" ":" }}{{ $tag }}
{{- end }}

{{/* A digest names only the one image, so this goes by the tag, or else by the chart's version. */}}
{{- define "plimsoll.cudaImage" -}}
{{- $tagged := include "plimsoll.image" . | splitList "@" | first -}}
{{- $version := regexMatch ":[^/]+$" $tagged | ternary "" (print ":" .Chart.AppVersion) -}}
{{ .Values.image.cuda | default (print $tagged $version "-cuda") }}
{{- end }}

{{/* Takes the values of a pod. A mesh's proxy must start before its container, and outlast its drain. */}}
{{- define "plimsoll.podAnnotations" -}}
{{- $native := dict "sidecar.istio.io/nativeSidecar" "true" "config.alpha.linkerd.io/proxy-enable-native-sidecar" "true" -}}
{{ mergeOverwrite $native (.podAnnotations | default dict) | toJson }}
{{- end }}

{{- define "plimsoll.selector" -}}
app.kubernetes.io/name: plimsoll-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "plimsoll.labels" -}}
{{ include "plimsoll.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "plimsoll.gateway.name" -}}
{{ .Release.Name }}-gateway
{{- end }}

{{- define "plimsoll.gateway.selector" -}}
app.kubernetes.io/name: plimsoll-gateway
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "plimsoll.gateway.labels" -}}
{{ include "plimsoll.gateway.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "plimsoll.gateway.metadata" -}}
name: {{ include "plimsoll.gateway.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "plimsoll.gateway.labels" . | nindent 2 }}
{{- end }}

{{- define "plimsoll.gateway.url" -}}
{{- $port := int .Values.gateway.service.port -}}
{{- $service := printf "http://%s.%s.svc" (include "plimsoll.gateway.name" .) .Release.Namespace -}}
{{ .Values.gateway.url | trimSuffix "/" | default (eq $port 80 | ternary $service (printf "%s:%d" $service $port)) }}
{{- end }}

{{- define "plimsoll.modelPods" -}}
matchLabels: {app.kubernetes.io/managed-by: plimsoll-operator}
matchExpressions:
  - {key: plimsoll.dev/model, operator: Exists}
{{- end }}

{{/* Takes the root, an account, the labels, a name, and a namespace or nothing. The role's rules must follow it. */}}
{{- define "plimsoll.grant" -}}
{{- $root := index . 0 }}{{ $account := index . 1 }}{{ $labels := index . 2 }}{{ $name := index . 3 }}
{{- $namespace := index . 4 }}{{ $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include $labels $root | fromYaml) }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $root.Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
{{- end }}

{{/* What the operator's pod and the gateway's have in common. Takes the root, and the values of that pod. */}}
{{- define "plimsoll.pod" -}}
{{- $root := index . 0 }}{{ $own := index . 1 -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- $nodes := $own.nodeSelector | default dict }}
{{- with $root.Values.image.architecture }}{{ $nodes = merge (dict) $nodes (dict "kubernetes.io/arch" .) }}{{ end }}
{{- with $nodes }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- range $field := list "tolerations" "affinity" "priorityClassName" }}
{{- with get $own $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* And their containers, likewise. */}}
{{- define "plimsoll.container" -}}
{{- $root := index . 0 }}{{ $own := index . 1 -}}
image: {{ include "plimsoll.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
command: [/usr/local/bin/plimsoll-operator]
env:
  - {name: RUST_LOG, value: {{ $root.Values.logLevel | quote }}}
  - {name: PLIMSOLL_LOG_FORMAT, value: {{ $root.Values.logFormat | default "json" }}}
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
resources: {{ $own.resources | default dict | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  readOnlyRootFilesystem: true
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
