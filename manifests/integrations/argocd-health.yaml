# Teaches Argo CD a ModelDeployment's health:
#   kubectl patch configmap argocd-cm --namespace argocd --patch-file manifests/integrations/argocd-health.yaml
data:
  resource.customizations.health.plimsoll.dev_ModelDeployment: |
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      -- Ready comes last, since it stays true through a rollout and through an edit that is refused.
      for _, rule in ipairs({{"Stalled", "Degraded"}, {"Reconciling", "Progressing"}, {"Ready", "Healthy"}}) do
        for _, condition in ipairs(status.conditions or {}) do
          if condition.type == rule[1] and condition.status == "True" then
            return {status = rule[2], message = condition.message}
          end
        end
      end
    end
    return {status = "Progressing", message = "Waiting for the operator"}
