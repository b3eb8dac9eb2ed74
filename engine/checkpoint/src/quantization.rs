//! Reads `quantization_config`. Three schemes of 4-bit weights are served, and any other is refused by name.

use std::path::Path;
use std::slice;

use plimsoll_packed::Scheme;
use plimsoll_plan::{ModelShape, QUANTIZATION_GROUPS};
use plimsoll_protocol::Failure;
use serde_json::{Value, json};

use crate::files::unsupported;

/// How a checkpoint stores the matrices of its layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quantization {
    pub scheme: Scheme,
    /// The inputs that share a scale, unless all of an output's do.
    pub group: Option<usize>,
}

/// An object of the config, and what to call it.
struct Section<'a>(&'a str, &'a Value);

impl Quantization {
    /// That of the `config` at `path`, if it has any.
    pub(crate) fn of(config: &Value, path: &Path) -> Result<Option<Self>, Failure> {
        let keys = ["quantization_config", "compression_config"];
        let Some(section) = keys.map(|key| &config[key]).into_iter().find(|section| !section.is_null()) else {
            return Ok(None);
        };
        let read = match section["quant_method"].as_str().map(str::to_lowercase).as_deref() {
            Some("awq") => awq(&Section("AWQ", section)),
            Some("gptq") => gptq(&Section("GPTQ", section)),
            Some("compressed-tensors") => compressed_tensors(&Section("compressed-tensors", section)),
            _ => Err(format!(
                "quantization {} is not supported: use awq, gptq or compressed-tensors in 4 bits, or plain weights",
                section["quant_method"]
            )),
        };
        read.map(Some).map_err(|problem| unsupported(path, problem))
    }

    /// The group to keep in memory: the largest that the kernels have, of those that divide the stored one.
    pub(crate) fn group_for(&self, shape: &ModelShape) -> usize {
        let suits = |&group: &usize| self.group.is_none_or(|own| own.is_multiple_of(group)) && shape.packs_in(group);
        QUANTIZATION_GROUPS.into_iter().find(suits).unwrap_or(SMALLEST_GROUP)
    }
}

const SMALLEST_GROUP: usize = QUANTIZATION_GROUPS[QUANTIZATION_GROUPS.len() - 1];

fn awq(section: &Section) -> Result<Quantization, String> {
    section.allow(&["bits", "w_bit"], json!([4]))?;
    section.allow(&["version", "format"], json!(["gemm"]))?;
    section.allow(&["zero_point"], json!([true]))?;
    section.leaves_no_matrix_out("modules_to_not_convert")?;
    Ok(Quantization { scheme: Scheme::Awq, group: section.group()? })
}

fn gptq(section: &Section) -> Result<Quantization, String> {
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
    Ok(Quantization { scheme: Scheme::Gptq { zeros_less_one }, group })
}

fn compressed_tensors(section @ &Section(name, config): &Section) -> Result<Quantization, String> {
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
    Ok(Quantization { scheme: Scheme::CompressedTensors { symmetric: weights.1["symmetric"] != false }, group })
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
        let is_plain = |module: &str| ["lm_head", "embed_tokens", "norm"].iter().any(|plain| module.contains(plain));
        let modules = section[key].as_array().map_or(slice::from_ref(&section[key]), Vec::as_slice);
        match modules.iter().find(|module| !module.is_null() && !module.as_str().is_some_and(is_plain)) {
            Some(module) => Err(format!(
                "{name} with {key} {module} is not supported: only lm_head, embed_tokens and norms may be left out"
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
