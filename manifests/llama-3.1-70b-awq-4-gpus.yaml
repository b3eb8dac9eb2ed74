# A 70B model in 4 bits, shared among four L4s in one pod.
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: llama-70b
spec:
  model:
    uri: hf://hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4
  gpu: {count: 4, type: l4}
  # The KV cache takes what is left of the cards. kvDtype: fp8 would hold twice the tokens.
  limits: {maxContext: 17500}
