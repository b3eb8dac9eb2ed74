# A hybrid model on one H100. Tool calls and reasoning need no settings.
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen
spec:
  model:
    uri: hf://Qwen/Qwen3.5-27B
  gpu: {count: 1, type: h100}
  # Each sequence takes a state slot of about 150 MiB, so maxSequences is left to be fitted.
  limits: {maxContext: 131072}
