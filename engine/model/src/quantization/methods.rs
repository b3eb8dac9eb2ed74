//! Reads `quantization_config`, as each tool writes it. What is not served is refused by name.

use plimsoll_packed::Scheme;
use plimsoll_packed::float::{BLOCK, Float};
use serde_json::{Value, json};

use super::patterns::Patterns;
use super::{INT4_GROUPS, Rules, Stored, StoredQuantization};

const SMALLEST_GROUP: usize = INT4_GROUPS[INT4_GROUPS.len() - 1];
/// The keys that list what is left in 16 bits.
const LEFT_OUT: [&str; 4] = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];

/// An object of the config, and what to call it.
struct Section<'a>(&'a str, &'a Value);

/// Whether some FP8 weights are declared with no quantised activations.
pub(super) fn is_weight_only(config: &Value) -> bool {
    let mut groups = config["config_groups"].as_object().into_iter().flat_map(|all| all.values());
    groups.any(|group| group["weights"]["num_bits"] == 8 && group["input_activations"].is_null())
}

/// The scales of activations and of the KV cache are not read. Those stay in 16 bits, or are scaled as they come.
pub(super) fn rules(config: &Value) -> Result<Rules, String> {
    let everywhere = |stored| vec![(Patterns::all_layers(), stored)];
    let method = config["quant_method"].as_str().map(str::to_lowercase);
    let quantized = match method.as_deref() {
        Some("awq") => everywhere(Stored::Int4(awq(&Section("AWQ", config))?)),
        Some("gptq") => {
            let stored = Stored::Int4(gptq(&Section("GPTQ", config))?);
            vec![(left_out_of_gptq(&config["dynamic"])?, Stored::Plain), (Patterns::all_layers(), stored)]
        }
        Some("fp8") => everywhere(fp8(&Section("FP8", config), "weight_block_size")?),
        Some("mxfp4") => vec![(Patterns::of(&json!("experts"))?, Stored::Float(Float::Mxfp4))],
        Some("modelopt") => modelopt(config)?,
        Some("compressed-tensors") => compressed_tensors(&Section("compressed-tensors", config))?,
        _ => {
            let known = "use awq, gptq, compressed-tensors, fp8, mxfp4, modelopt, or plain weights";
            return Err(format!("quantization {} is not supported: {known}", config["quant_method"]));
        }
    };
    let left_out = LEFT_OUT.iter().map(|key| {
        let mut patterns = Patterns::of(&config[key])?;
        // llm-compressor lists every module that it has not quantised, even one whose children it has.
        patterns.spares_children = method.as_deref() == Some("compressed-tensors");
        Ok((patterns, Stored::Plain))
    });
    left_out.chain(quantized.into_iter().map(Ok)).collect()
}

fn fp8(section: &Section, block: &str) -> Result<Stored, String> {
    section.allow(&["fmt"], json!(["e4m3", "float8_e4m3fn"]))?;
    section.allow(&[block], json!([[BLOCK, BLOCK]]))?;
    Ok(Stored::Float(if section.1[block].is_null() { Float::Fp8 } else { Float::Fp8Block }))
}

fn modelopt(config: &Value) -> Result<Rules, String> {
    let stored = |settings: &Value| match settings["quant_algo"].as_str() {
        Some("FP8" | "FP8_PER_CHANNEL_PER_TOKEN") => Ok(Stored::Float(Float::Fp8)),
        Some("NVFP4" | "W4A16_NVFP4") => {
            Section("NVFP4", settings).allow(&["group_size"], json!([16])).map(|()| Stored::Float(Float::Nvfp4))
        }
        _ => {
            Err(format!("modelopt with quant_algo {} is not supported: only FP8 and NVFP4 are", settings["quant_algo"]))
        }
    };
    let Some(layers) = config["quantized_layers"].as_object().filter(|_| config["quant_algo"] == "MIXED_PRECISION")
    else {
        return Ok(vec![(Patterns::all_layers(), stored(config)?)]);
    };
    let named = layers.iter().map(|(name, it)| Ok((name, stored(it)?))).collect::<Result<Vec<_>, String>>()?;
    let rule = |float| {
        let names: Vec<_> = named.iter().filter(|(_, it)| *it == Stored::Float(float)).map(|(name, _)| name).collect();
        Ok((Patterns::of(&json!(names))?, Stored::Float(float)))
    };
    [Float::Fp8, Float::Nvfp4].into_iter().map(rule).collect()
}

fn awq(section: &Section) -> Result<StoredQuantization, String> {
    section.allow(&["bits", "w_bit"], json!([4]))?;
    section.allow(&["version", "format"], json!(["gemm"]))?;
    section.allow(&["zero_point"], json!([true]))?;
    Ok(StoredQuantization { scheme: Scheme::Awq, group: section.group()? })
}

fn gptq(section: &Section) -> Result<StoredQuantization, String> {
    const FORMAT: [&str; 2] = ["checkpoint_format", "format"];
    let group = section.group()?;
    section.allow(&["bits"], json!([4]))?;
    section.allow(&FORMAT, json!(["gptq", "gptq_v2"]))?;
    section.allow(&["pack_dtype"], json!(["int32"]))?;
    section.allow(&["is_marlin_format", "lm_head"], json!([false]))?;
    // With one group, or with groups that were fixed first, the order of quantising leaves no trace.
    if group.is_some() && section.1["static_groups"] != true {
        section.allow(&["desc_act"], json!([false]))?;
    }
    let zeros_less_one = !FORMAT.iter().any(|key| section.1[key] == "gptq_v2");
    Ok(StoredQuantization { scheme: Scheme::Gptq { zeros_less_one }, group })
}

/// GPTQModel's `dynamic` has settings by regular expression. One that starts with `-:` leaves its modules out.
fn left_out_of_gptq(dynamic: &Value) -> Result<Patterns, String> {
    let mut left_out = Vec::new();
    for (pattern, settings) in dynamic.as_object().into_iter().flatten() {
        match pattern.strip_prefix("-:") {
            Some(expression) => left_out.push(format!("re:{expression}")),
            None if *settings == json!({}) => {}
            None => return Err(format!("GPTQ with dynamic settings for {pattern:?} is not supported")),
        }
    }
    Patterns::of(&left_out.into())
}

fn compressed_tensors(section @ &Section(name, config): &Section) -> Result<Rules, String> {
    let formats = [
        "pack-quantized",
        "float-quantized",
        "naive-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision",
    ];
    section.allow(&["format"], json!(formats))?;
    section.allow(&["transform_config"], json!([{}]))?;
    Section("compressed-tensors sparsity", &config["sparsity_config"]).allow(&["format"], json!(["dense"]))?;
    let mut groups: Vec<&Value> =
        config["config_groups"].as_object().into_iter().flat_map(|all| all.values()).collect();
    if groups.is_empty() {
        return Err(format!("{name} with no config_groups is not supported"));
    }
    // A group that names its modules goes before one for every matrix.
    groups.sort_by_key(|group| group["targets"] == json!(["Linear"]));
    let rule = |group: &Value| {
        let targets =
            if group["targets"].is_null() { Patterns::all_layers() } else { Patterns::of(&group["targets"])? };
        Ok((targets, compressed_weights(&Section(name, &group["weights"]))?))
    };
    groups.into_iter().map(rule).collect()
}

fn compressed_weights(weights: &Section) -> Result<Stored, String> {
    weights.allow(&["type"], json!(["int", "float"]))?;
    weights.allow(&["actorder"], json!(["weight", "static", false]))?;
    let is_float = weights.1["type"] == "float";
    if is_float && weights.1["num_bits"] == 8 {
        weights.allow(&["strategy"], json!(["tensor", "channel", "block"]))?;
        return fp8(weights, "block_structure");
    }
    weights.allow(&["num_bits"], json!([4]))?;
    if is_float {
        weights.allow(&["group_size"], json!([16, 32]))?;
        return Ok(Stored::Float(if weights.1["group_size"] == 32 { Float::Mxfp4 } else { Float::Nvfp4 }));
    }
    weights.allow(&["strategy"], json!(["group", "channel"]))?;
    let group = if weights.1["group_size"].is_null() { None } else { weights.group()? };
    let scheme = Scheme::CompressedTensors { symmetric: weights.1["symmetric"] != false };
    Ok(Stored::Int4(StoredQuantization { scheme, group }))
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
