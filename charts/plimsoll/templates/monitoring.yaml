{{- /*
OpenShift's Prometheus confines a PodMonitor or a rule to its own namespace, and sets the label `namespace` to that.
So there each namespace with models gets its own, and the operator's and the gateway's series have the model's
namespace as `exported_namespace`.
*/}}
{{- $isConfined := .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- $modelNamespaces := list .Release.Namespace }}
{{- if $isConfined }}
{{- $usual := coalesce .Values.watchNamespace (.Values.gateway).defaultNamespace "default" }}
{{- $modelNamespaces = (.Values.monitoring).modelNamespaces | default (list $usual) }}
{{- end }}
{{- $systemSeries := "plimsoll_(model|operator|gateway)_" }}

{{- /* Takes the root, a name, the values of that part, and a namespace. */}}
{{- define "plimsoll.monitoring.metadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name }}-{{ index . 1 }}
namespace: {{ index . 3 | quote }}
labels:
  {{- merge (include "plimsoll.labels" $root | fromYaml) (index . 2).labels | toYaml | nindent 2 }}
{{- end }}

{{- /* A query or a legend, with that label renamed. The dashboard's variable of the same name stays. */}}
{{- define "plimsoll.monitoring.exported" -}}
{{ regexReplaceAll "([^$])\\bnamespace\\b" . "${1}exported_namespace" }}
{{- end }}

{{- with $own := (.Values.monitoring).podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "system" $own $.Release.Namespace) | nindent 2 }}
spec:
  namespaceSelector: {matchNames: [{{ $.Release.Namespace | quote }}]}
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ $.Release.Name | quote }}}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [plimsoll-operator, plimsoll-gateway]}
  podMetricsEndpoints:
    - port: health
      interval: {{ .interval }}
      # The `namespace` of these series is the model's, and not the pod's.
      honorLabels: {{ not $isConfined }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], targetLabel: job}
{{- range $modelNamespaces }}
{{- $only := $isConfined | ternary . $.Values.watchNamespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "models" $own .) | nindent 2 }}
spec:
  namespaceSelector: {{ empty $only | ternary (dict "any" true) (dict "matchNames" (list $only)) | toJson }}
  selector:
    {{- include "plimsoll.modelPods" $ | nindent 4 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ $own.interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_plimsoll_dev_model], targetLabel: model}
        - {action: replace, replacement: plimsoll-model, targetLabel: job}
{{- end }}
{{- end }}{{ end }}

{{- with $own := (.Values.monitoring).alerts }}{{ if .enabled }}
{{- range $namespace := prepend $modelNamespaces $.Release.Namespace | uniq }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "alerts" $own $namespace) | nindent 2 }}
spec:
  groups:
    {{- range $group := ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- $rules := list }}
    {{- range .rules }}
    {{- if not (regexMatch $systemSeries .expr) }}
    {{- if has $namespace $modelNamespaces }}{{ $rules = append $rules . }}{{ end }}
    {{- else if eq $namespace $.Release.Namespace }}
    {{- $rules = append $rules ($isConfined | ternary (include "plimsoll.monitoring.exported" (toJson .) | fromJson) .) }}
    {{- end }}
    {{- end }}
    {{- if and $rules (or (ne .name "plimsoll-gateway") ($.Values.gateway).enabled) }}
    {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}{{ end }}

{{- with (.Values.monitoring).dashboard }}{{ if .enabled }}
{{- $json := $.Files.Get "files/dashboard.json" }}
{{- if $isConfined }}
{{- $dashboard := fromJson $json }}
{{- $queries := $dashboard.templating.list }}
{{- range $dashboard.panels }}{{ $queries = concat $queries (.targets | default list) }}{{ end }}
{{- range $query := $queries }}{{ if regexMatch $systemSeries (toJson $query) }}
{{- range $field, $text := pick $query "query" "expr" "legendFormat" }}
{{- $_ := set $query $field (include "plimsoll.monitoring.exported" $text) }}
{{- end }}
{{- end }}{{ end }}
{{- $json = toPrettyJson $dashboard }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "dashboard" . $.Release.Namespace) | nindent 2 }}
data:
  plimsoll.json: |
    {{- $json | nindent 4 }}
{{- end }}{{ end }}
