{{- $name := include "plimsoll.name" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "plimsoll.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plimsoll.labels" . | nindent 4 }}
---
{{ include "plimsoll.grant" (list . $name "plimsoll.labels" $name .Values.watchNamespace) }}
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
{{ include "plimsoll.grant" (list . $name "plimsoll.labels" (print $name "-leases") .Release.Namespace) }}
rules:
  # Its own, by which one operator leads, and the gateways', which say what they hold.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
