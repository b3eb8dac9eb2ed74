apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "plimsoll.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "plimsoll.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must not overlap. Models serve on while there is none.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "plimsoll.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "plimsoll.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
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
            - --health-address=0.0.0.0:8080
          ports:
            - {name: health, containerPort: 8080}
          {{- include "plimsoll.container" (list . .Values) | nindent 10 }}
