# Gemma 4's text model on one L40S. NVFP4 stays packed in memory, and needs no Blackwell card.
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: gemma
spec:
  model:
    uri: hf://nvidia/Gemma-4-31B-IT-NVFP4
  gpu: {count: 1, type: l40s}
  limits: {maxContext: 32768}
