-- Runs the health check in manifests/integrations on each state of a resource. scripts/lint runs this.

local patch = assert(io.open("manifests/integrations/argocd-health.yaml")):read("*a")
local check = assert(load(patch:match(": |\n(.*)")))

local function health(observed, ...)
  local conditions = {}
  for _, type in ipairs({"Ready", "Reconciling", "Stalled"}) do
    local holds = table.concat({...}, " "):find(type)
    table.insert(conditions, {type = type, status = holds and "True" or "False", message = type})
  end
  obj = {metadata = {generation = 2}, status = observed and {observedGeneration = observed, conditions = conditions}}
  local result = check()
  return result.status .. ": " .. result.message
end

assert(health(2, "Ready") == "Healthy: Ready")
assert(health(2, "Ready", "Reconciling") == "Progressing: Reconciling")
assert(health(2, "Ready", "Stalled") == "Degraded: Stalled")
assert(health(1, "Ready") == "Progressing: Waiting for the operator")
assert(health(nil) == "Progressing: Waiting for the operator")
