# A gated model on one L4.
#
#   kubectl create secret generic hf --from-literal=token="$HF_TOKEN"
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: llama
spec:
  model:
    uri: hf://meta-llama/Meta-Llama-3-8B-Instruct
    tokenSecret: {name: hf, key: token}
  replicas: 1
  # The type lets the operator plan before there is a node, and steers the pod to one with that card.
  gpu: {count: 1, type: l4}
  servedNames: [llama]
  # These are kept or refused. The step size and the KV cache are fitted. With quantize: int8 it fits a T4 too.
  limits: {maxContext: 8192, maxSequences: 256}
