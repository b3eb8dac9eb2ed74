# gpt-oss with its MXFP4 experts, at its full context on one L4. openai/gpt-oss-120b does the same on one H100.
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: gpt-oss
spec:
  model:
    uri: hf://openai/gpt-oss-20b
  gpu: {count: 1, type: l4}
  limits: {maxContext: 131072}
