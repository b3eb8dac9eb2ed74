# A long-context model on a small card.
apiVersion: plimsoll.dev/v1alpha1
kind: ModelDeployment
metadata:
  name: yi
spec:
  model:
    uri: hf://01-ai/Yi-6B-200K
  gpu: {count: 1, type: t4}
  # A T4 cannot hold the model's 200,000 tokens, so the context is fitted: see status.plan.limits.
  # An 8-bit cache doubles it, at a small cost in accuracy.
  limits: {kvDtype: fp8}
