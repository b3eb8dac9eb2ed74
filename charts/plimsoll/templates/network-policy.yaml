{{- if (.Values.networkPolicy).enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $here := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $operators := dict "matchLabels" (include "plimsoll.selector" . | fromYaml) }}
{{- $gateways := dict "matchLabels" (include "plimsoll.gateway.selector" . | fromYaml) }}
{{- $keyChecks := dict "matchExpressions" (list (dict "key" "plimsoll.dev/key-of" "operator" "Exists")) }}
{{- $fromOperator := dict "namespaceSelector" $here "podSelector" $operators }}
{{- $fromGateway := dict "namespaceSelector" $here "podSelector" $gateways }}

{{- /* A rule with no peers admits everyone, so where that is not meant there must be no rule. */}}
{{- $scraping := list }}
{{- with $policy.scrapers }}{{ $scraping = list (dict "from" . "ports" (list (dict "port" 8080))) }}{{ end }}
{{- $using := dict "from" $policy.clients "ports" (list (dict "port" 8000)) }}
{{- $modelRules := list
  (dict "from" (append $policy.directClients $fromGateway) "ports" (list (dict "port" 8000)))
  (dict "from" (concat $policy.scrapers (list $fromOperator $fromGateway)) "ports" (list (dict "port" 9000))) }}

{{- $all := list (list "operator" .Release.Namespace $operators $scraping) }}
{{- if (.Values.gateway).enabled }}
{{- $all = append $all (list "gateway" .Release.Namespace $gateways (append $scraping $using)) }}
{{- end }}
{{- range $policy.modelNamespaces | default (list .Values.watchNamespace | compact) }}
{{- $all = append $all (list "models" . (include "plimsoll.modelPods" $ | fromYaml) $modelRules) }}
{{- $all = append $all (list "key-checks" . $keyChecks (list (dict "from" (list $fromGateway) "ports" (list (dict "port" 8000))))) }}
{{- end }}

{{- range $all }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ index . 0 }}
  namespace: {{ index . 1 | quote }}
  labels:
    {{- include "plimsoll.labels" $ | nindent 4 }}
spec:
  {{- dict "policyTypes" (list "Ingress") "podSelector" (index . 2) "ingress" (index . 3) | toYaml | nindent 2 }}
{{- end }}
{{- end }}
