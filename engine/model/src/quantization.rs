//! Reads `quantization_config`. Three schemes of 4-bit weights are served, and any other is refused by name.

use std::slice;

use plimsoll_packed::{PANEL, Scheme};
use serde_json::{Value, json};

use crate::config::{Config, ConfigError};
use crate::{LANES, Layer, Mixer, Model};

/// How many inputs may share a scale in 4-bit weights, as they are kept in memory. The largest comes first.
pub const INT4_GROUPS: [usize; 3] = [128, 64, 32];
const SMALLEST_GROUP: usize = INT4_GROUPS[INT4_GROUPS.len() - 1];
/// All that a normalised config has of it.
const KEPT: &str = "int4_group";

/// How a checkpoint stores the matrices of its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredQuantization {
    /// Which tensors there are.
    pub scheme: Scheme,
    /// The inputs that share a scale, unless all of an output's do.
    pub group: Option<usize>,
}

/// An object of the config, and what to call it.
struct Section<'a>(&'a str, &'a Value);

/// Memory has the largest group that the kernels do, of those that divide the stored one and every width.
pub(crate) fn read(config: &mut Config, model: &mut Model) -> Result<(), ConfigError> {
    let section: Option<Value> = config.peek("quantization_config")?.or(config.peek("compression_config")?);
    model.stored_quantization = section.map(|it| stored(&it)).transpose().map_err(ConfigError::Unsupported)?;
    let Some(stored) = model.stored_quantization.map(|it| it.group).or(config.peek(KEPT)?.map(Some)) else {
        return Ok(());
    };
    let suits = |&group: &usize| stored.is_none_or(|own| own.is_multiple_of(group)) && packs_in(model, group);
    let group = INT4_GROUPS.into_iter().find(suits).ok_or_else(|| {
        ConfigError::Invalid(format!(
            "4-bit weights need hidden_size, intermediate_size and the query heads' width to be whole groups of one \
             of {INT4_GROUPS:?}, and the KV heads' width and each half of what turns in a head a multiple of {LANES}"
        ))
    })?;
    config.kept.set(KEPT, group.into());
    model.int4_group = Some(group);
    Ok(())
}

/// Whether every matrix of a layer is whole panels of outputs, and whole groups of inputs.
fn packs_in(model: &Model, group: usize) -> bool {
    let packs = |Layer { mixer, ffn, .. }: &Layer| {
        let (mixed, keys) = match mixer {
            Mixer::Attention(it) => (it.heads.query_width(), it.heads.kv_width()),
            Mixer::Delta(it) => (it.heads.value_width(), it.heads.key_width()),
        };
        let inputs = [model.hidden, ffn.mlp().intermediate, mixed];
        inputs.iter().all(|inputs| inputs.is_multiple_of(group)) && keys.is_multiple_of(PANEL)
    };
    model.layers.iter().all(packs) && model.program().is_aligned_to(PANEL)
}

fn stored(section: &Value) -> Result<StoredQuantization, String> {
    match section["quant_method"].as_str().map(str::to_lowercase).as_deref() {
        Some("awq") => awq(&Section("AWQ", section)),
        Some("gptq") => gptq(&Section("GPTQ", section)),
        Some("compressed-tensors") => compressed_tensors(&Section("compressed-tensors", section)),
        _ => Err(format!(
            "quantization {} is not supported: use awq, gptq or compressed-tensors in 4 bits, or plain weights",
            section["quant_method"]
        )),
    }
}

fn awq(section: &Section) -> Result<StoredQuantization, String> {
    section.allow(&["bits", "w_bit"], json!([4]))?;
    section.allow(&["version", "format"], json!(["gemm"]))?;
    section.allow(&["zero_point"], json!([true]))?;
    section.leaves_no_matrix_out("modules_to_not_convert")?;
    Ok(StoredQuantization { scheme: Scheme::Awq, group: section.group()? })
}

fn gptq(section: &Section) -> Result<StoredQuantization, String> {
    const FORMAT: [&str; 2] = ["checkpoint_format", "format"];
    let group = section.group()?;
    section.allow(&["bits"], json!([4]))?;
    section.allow(&FORMAT, json!(["gptq", "gptq_v2"]))?;
    section.allow(&["pack_dtype"], json!(["int32"]))?;
    section.allow(&["is_marlin_format", "lm_head"], json!([false]))?;
    section.allow(&["dynamic"], json!([{}]))?;
    // With one group, or with groups that were fixed first, the order of quantising leaves no trace.
    if group.is_some() && section.1["static_groups"] != true {
        section.allow(&["desc_act"], json!([false]))?;
    }
    let zeros_less_one = !FORMAT.iter().any(|key| section.1[key] == "gptq_v2");
    Ok(StoredQuantization { scheme: Scheme::Gptq { zeros_less_one }, group })
}

fn compressed_tensors(section @ &Section(name, config): &Section) -> Result<StoredQuantization, String> {
    section.allow(&["format"], json!(["pack-quantized"]))?;
    section.allow(&["kv_cache_scheme", "transform_config"], json!([{}]))?;
    section.leaves_no_matrix_out("ignore")?;
    Section("compressed-tensors sparsity", &config["sparsity_config"]).allow(&["format"], json!(["dense"]))?;
    let groups: Vec<&Value> = config["config_groups"].as_object().into_iter().flat_map(|all| all.values()).collect();
    let [only] = groups[..] else {
        return Err(format!("{name} with {} config_groups is not supported: only one is", groups.len()));
    };
    Section(name, only).allow(&["input_activations", "output_activations"], json!([null]))?;

    let weights = Section(name, &only["weights"]);
    weights.allow(&["num_bits"], json!([4]))?;
    weights.allow(&["type"], json!(["int"]))?;
    weights.allow(&["strategy"], json!(["group", "channel"]))?;
    weights.allow(&["actorder"], json!(["weight", "static", false]))?;
    let group = if weights.1["group_size"].is_null() { None } else { weights.group()? };
    Ok(StoredQuantization { scheme: Scheme::CompressedTensors { symmetric: weights.1["symmetric"] != false }, group })
}

impl Section<'_> {
    /// Refuses any of `keys` that is given, and is not one of the list `allowed`.
    fn allow(&self, keys: &[&str], allowed: Value) -> Result<(), String> {
        let (&Self(name, section), allowed) = (self, allowed.as_array().map_or(&[][..], Vec::as_slice));
        for (key, given) in keys.iter().map(|key| (key, &section[key])).filter(|(_, given)| !given.is_null()) {
            let in_lower_case = given.as_str().map(|text| json!(text.to_lowercase()));
            if !allowed.contains(in_lower_case.as_ref().unwrap_or(given)) {
                let allowed: Vec<String> = allowed.iter().map(Value::to_string).collect();
                return Err(format!("{name} with {key} {given} is not supported: only {} is", allowed.join(" or ")));
            }
        }
        Ok(())
    }

    /// Refuses any name or pattern under `key` but those of modules that are read unquantised anyway.
    fn leaves_no_matrix_out(&self, key: &str) -> Result<(), String> {
        let &Self(name, section) = self;
        let is_plain = |module: &str| {
            let unread = ["visual", "vision", "multi_modal_projector", "mtp"];
            ["lm_head", "embed_tokens", "norm", "router", "conv1d", "in_proj_a", "in_proj_b"]
                .iter()
                .chain(&unread)
                .any(|plain| module.contains(plain))
                || module.trim_end_matches('$').ends_with("gate")
        };
        let modules = section[key].as_array().map_or(slice::from_ref(&section[key]), Vec::as_slice);
        match modules.iter().find(|module| !module.is_null() && !module.as_str().is_some_and(is_plain)) {
            Some(module) => Err(format!(
                "{name} with {key} {module} is not supported: only lm_head, embed_tokens, norms and routers may be left out"
            )),
            None => Ok(()),
        }
    }

    fn group(&self) -> Result<Option<usize>, String> {
        let &Self(name, section) = self;
        let given = section.get("group_size").or(section.get("q_group_size"));
        match given.map_or(Some(128), Value::as_i64) {
            Some(-1) => Ok(None),
            Some(group @ 1..) if (group as usize).is_multiple_of(SMALLEST_GROUP) => Ok(Some(group as usize)),
            _ => Err(format!(
                "{name} with group_size {} is not supported: only a multiple of {SMALLEST_GROUP} or -1 is",
                given.unwrap_or_default()
            )),
        }
    }
}
