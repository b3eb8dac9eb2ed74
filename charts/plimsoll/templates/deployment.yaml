apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "plimsoll.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plimsoll.labels" . | nindent 4 }}
spec:
  # One leads, and the others stand by. Models serve on while there is none, but are not scaled or woken.
  replicas: {{ .Values.replicas | default 1 }}
  strategy:
    type: RollingUpdate
  selector:
    matchLabels:
      {{- include "plimsoll.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "plimsoll.labels" . | nindent 8 }}
      annotations: {{ include "plimsoll.podAnnotations" .Values }}
    spec:
      serviceAccountName: {{ include "plimsoll.name" . }}
      {{- include "plimsoll.pod" (list . .Values) | nindent 6 }}
      containers:
        - name: operator
          args:
            - run
            - --engine-image={{ include "plimsoll.image" . }}
            - --engine-cuda-image={{ include "plimsoll.cudaImage" . }}
            - --engine-pull-policy={{ .Values.image.pullPolicy }}
            {{- with .Values.image.architecture }}
            - --engine-architecture={{ . }}
            {{- end }}
            - --engine-update={{ .Values.engineUpdate | default "Pinned" }}
            - --health-address=[::]:8080
            - --leader-election
            {{- if (.Values.gateway).enabled }}
            - {{ print "--gateway-url=" (include "plimsoll.gateway.url" .) | quote }}
            {{- end }}
            {{- with .Values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8080}
          {{- include "plimsoll.container" (list . .Values) | nindent 10 }}
