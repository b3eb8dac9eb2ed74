//! The CEL rules by which the API server refuses a resource before the operator sees it.

use serde_json::{Value, json};

/// A Service's name may have 63 characters. The rest is room for suffixes.
const MAX_NAME: usize = 50;
/// One part of a hub's id or revision.
const HUB_PART: &str = "[A-Za-z0-9_][A-Za-z0-9_.-]*";

pub(crate) const OBJECT_NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
pub(crate) const SECRET_KEY: &str = "^[-._a-zA-Z0-9]+$";

fn rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// Holds if `value`, a string or an integer, is a quantity of at least 1Mi. `16` and `500m` are slips, not sizes.
fn is_size(value: &str) -> String {
    format!(
        "(type({value}) == string ? isQuantity({value}) && !quantity({value}).isLessThan(quantity('1Mi')) \
         : {value} >= 1048576)"
    )
}

const SIZE_ADVICE: &str = "must be a size of at least 1Mi, with a unit, such as 512Mi or 22Gi";

pub(crate) fn name() -> Value {
    json!([rule(
        &format!("size(self.metadata.name) <= {MAX_NAME} && self.metadata.name.matches('^[a-z][-a-z0-9]*$')"),
        &format!(
            "the name becomes a Service's name: start it with a letter, and use at most {MAX_NAME} lower-case \
             letters, digits and '-'"
        ),
    )])
}

/// The pattern of a uri on a hub, in a store or on a claim.
pub(crate) fn location() -> String {
    let hub = format!("hf://{HUB_PART}/{HUB_PART}(@{HUB_PART}(/{HUB_PART})*)?");
    let claim = "pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/[^[:cntrl:]]*)?";
    let bucket = "s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^[:cntrl:]]*)?";
    let image = "oci://[A-Za-z0-9][-A-Za-z0-9.:]*/[-A-Za-z0-9_./:@]+";
    format!("^({hub}|{claim}|{bucket}|{image})$")
}

pub(crate) fn uri() -> Value {
    let page = format!("^https://(huggingface|hf)[.]co/{HUB_PART}/{HUB_PART}(/tree/{HUB_PART})?");
    let corrected = format!("self.find('{page}').find('[.]co/.*').substring(4).replace('/tree/', '@')");
    json!([
        rule(
            &format!("self.matches('{}|{page}')", location()),
            "must be hf://org/name, hf://org/name@revision, s3://bucket/prefix, oci://registry/repository:tag or \
             pvc://claim/path",
        ),
        {
            "rule": format!("!self.matches('{page}')"),
            "messageExpression": format!("'that is the address of a web page: write hf://' + {corrected}"),
        },
        rule("!self.matches('/[.][.](/|$)')", "the path must stay inside the claim: remove '..'"),
    ])
}

pub(crate) fn source() -> Value {
    json!([
        rule(
            "!has(self.cacheClaim) || !self.uri.startsWith('pvc://')",
            "cacheClaim is for a model that is downloaded: one on a claim is not",
        ),
        rule(
            "!has(self.fingerprint) || self.uri.startsWith('pvc://') || self.uri.startsWith('s3://')",
            "fingerprint is for a model on a claim or in a bucket: pin one on a hub with hf://org/name@commit",
        ),
    ])
}

pub(crate) fn keys() -> Value {
    json!([rule("!has(self.apiKeySecret) || !has(self.apiKeysSecret)", "give apiKeySecret or apiKeysSecret, not both")])
}

pub(crate) fn size() -> Value {
    json!([rule(&is_size("self"), SIZE_ADVICE)])
}

pub(crate) fn resource_list() -> Value {
    let sized = |name: &str| {
        let is_size = is_size(&format!("self['{name}']"));
        rule(&format!("!('{name}' in self) || {is_size}"), &format!("{name} {SIZE_ADVICE}"))
    };
    json!([
        sized("memory"),
        sized("ephemeral-storage"),
        rule("!('nvidia.com/gpu' in self)", "ask for GPUs with spec.gpu.count, so that the plan knows of them"),
    ])
}

pub(crate) fn gpu() -> Value {
    json!([rule("!has(self.resourceName) || !has(self.deviceClass)", "give resourceName or deviceClass, not both")])
}

pub(crate) fn limits() -> Value {
    json!([rule(
        "!has(self.kvTokens) || !has(self.maxContext) || self.kvTokens >= self.maxContext",
        "kvTokens must hold one request of maxContext tokens: raise one or lower the other",
    )])
}

pub(crate) fn autoscaling() -> Value {
    json!([rule(
        "!has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
        "minReplicas must not be more than maxReplicas",
    )])
}
