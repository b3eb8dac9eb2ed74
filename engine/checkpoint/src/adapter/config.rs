//! Reads `adapter_config.json`, as PEFT writes it.

use std::path::Path;

use plimsoll_model::SLOT_RANK;
use plimsoll_protocol::{Failure, Reason};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::{ADAPTER_CONFIG, invalid, read_json, unsupported};

/// Settings that make an adapter more than `B A`, unless they are off or empty.
const UNSUPPORTED: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
];
/// Ways to start training that change the base's weights too. PEFT can save such an adapter as a plain one.
const CHANGE_THE_BASE: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

#[derive(Deserialize)]
struct File {
    peft_type: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    base_model_name_or_path: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// A setting, and the modules that have another value of it.
#[derive(Debug)]
struct Patterned {
    usual: f32,
    patterns: Vec<(String, f32)>,
}

impl Patterned {
    fn new(key: &str, usual: f32, patterns: Option<Map<String, Value>>) -> Result<Self, String> {
        let read = |(pattern, value): (String, Value)| match (value.as_f64(), matcher(&pattern)) {
            (Some(value), Ok(_)) => Ok((pattern, value as f32)),
            (None, _) => Err(format!("{key} has {value} for {pattern:?}, but must have a number")),
            (_, Err(_)) => Err(format!("{key} has {pattern:?}, which is not a regular expression that can be read")),
        };
        Ok(Self { usual, patterns: patterns.into_iter().flatten().map(read).collect::<Result<_, _>>()? })
    }

    /// The value for each of `modules`: that of the first pattern that matches its end.
    /// An adapter may have a pattern for every module, so only one is compiled at a time.
    fn of(&self, modules: &[&str]) -> Vec<f32> {
        let mut values = vec![self.usual; modules.len()];
        for (matcher, value) in self.patterns.iter().rev().filter_map(|(it, value)| Some((matcher(it).ok()?, value))) {
            values.iter_mut().zip(modules).filter(|(_, module)| matcher.is_match(module)).for_each(|it| *it.0 = *value);
        }
        values
    }
}

fn matcher(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$"))
}

/// What an adapter's config says.
#[derive(Debug)]
pub struct AdapterConfig {
    /// The model that it was trained on, as that was named then.
    pub(super) base: Option<String>,
    ranks: Patterned,
    alphas: Patterned,
    is_rank_stabilized: bool,
}

impl AdapterConfig {
    /// That in `folder`. Whatever would change the adapter's effect is implemented or refused by name.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let path = &folder.join(ADAPTER_CONFIG);
        let absent = || Failure::new(Reason::ModelNotFound, format!("{} has no {ADAPTER_CONFIG}", folder.display()));
        let file: File = read_json(path)?.ok_or_else(absent)?;
        if let Some(other) = file.peft_type.filter(|kind| kind != "LORA") {
            return Err(unsupported(path, format!("peft_type {other:?} is not supported: only \"LORA\" is")));
        }
        let text = |key: &str| file.rest.get(key).and_then(Value::as_str);
        let is_on = |key: &&str| match file.rest.get(*key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(fields)) => !fields.is_empty(),
            Some(_) => true,
        };
        if let Some(key) = UNSUPPORTED.into_iter().find(is_on) {
            return Err(unsupported(path, format!("{key} is not supported: merge the adapter into its base")));
        }
        if let Some(bias) = text("bias").filter(|&bias| bias != "none") {
            return Err(unsupported(path, format!("bias {bias:?} is not supported: only \"none\" is")));
        }
        if let Some(way) = text("init_lora_weights").filter(|way| CHANGE_THE_BASE.iter().any(|it| way.starts_with(it)))
        {
            let advice = "save it with path_initial_model_for_weight_conversion, or merge it into its base";
            return Err(unsupported(path, format!("init_lora_weights {way:?} changes the base's weights: {advice}")));
        }
        let patterned = |key, usual, patterns| Patterned::new(key, usual, patterns).map_err(|it| invalid(path, it));
        Ok(Self {
            base: file.base_model_name_or_path.filter(|name| !name.is_empty()),
            ranks: patterned("rank_pattern", file.r.unwrap_or(8) as f32, file.rank_pattern)?,
            alphas: patterned("alpha_pattern", file.lora_alpha.unwrap_or(8.0), file.alpha_pattern)?,
            is_rank_stabilized: file.use_rslora.unwrap_or(false),
        })
    }

    /// The most slots that it can take.
    pub fn slots(&self) -> usize {
        let highest = self.ranks.patterns.iter().fold(self.ranks.usual, |highest, (_, rank)| highest.max(*rank));
        (highest as usize).div_ceil(SLOT_RANK).max(1)
    }

    /// The rank of each of `modules`, and what its `B A` is multiplied by.
    pub(super) fn ranks_and_scales(&self, modules: &[&str]) -> Vec<(usize, f32)> {
        let scale = |rank: f32, alpha: f32| alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank };
        let both = self.ranks.of(modules).into_iter().zip(self.alphas.of(modules));
        both.map(|(rank, alpha)| (rank as usize, scale(rank, alpha))).collect()
    }
}
