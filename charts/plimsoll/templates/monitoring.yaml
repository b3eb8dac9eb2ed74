{{- define "plimsoll.monitoring.metadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name }}-{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "plimsoll.labels" $root | fromYaml) (index . 2).labels | toYaml | nindent 2 }}
{{- end }}

{{- with $own := (.Values.monitoring).podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "system" $own) | nindent 2 }}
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
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], targetLabel: job}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "models" $own) | nindent 2 }}
spec:
  namespaceSelector: {{ empty $.Values.watchNamespace | ternary (dict "any" true) (dict "matchNames" (list $.Values.watchNamespace)) | toJson }}
  selector:
    {{- include "plimsoll.modelPods" $ | nindent 4 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .interval }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_plimsoll_dev_model], targetLabel: model}
        - {action: replace, replacement: plimsoll-model, targetLabel: job}
{{- end }}{{ end }}

{{- with (.Values.monitoring).alerts }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "alerts" .) | nindent 2 }}
spec:
  groups:
    {{- range ($.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- if or (ne .name "plimsoll-gateway") ($.Values.gateway).enabled }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}{{ end }}

{{- with (.Values.monitoring).dashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "plimsoll.monitoring.metadata" (list $ "dashboard" .) | nindent 2 }}
data:
  plimsoll.json: |
    {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}{{ end }}
