//! The format of each matrix. A checkpoint may mix several, and leave any matrix in 16 bits.

mod methods;
mod patterns;

use std::collections::BTreeMap;

use plimsoll_packed::float::Float;
use plimsoll_packed::{Scheme, WeightFormat};
use serde_json::{Value, json};

use self::patterns::Patterns;
use crate::config::{Config, ConfigError};
use crate::{Ffn, LANES, Model, Param, Projection, Role, Shared};

/// How many inputs may share a scale in 4-bit integers, as they are kept in memory. The largest comes first.
pub const INT4_GROUPS: [usize; 3] = [128, 64, 32];
/// All that a normalised config has of it.
const KEPT: [&str; 3] = ["int4_group", "formats", "shared_experts_apart"];

/// How a checkpoint stores its 4-bit integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredQuantization {
    /// Which tensors there are.
    pub scheme: Scheme,
    /// The inputs that share a scale, unless all of an output's do.
    pub group: Option<usize>,
}

/// How a checkpoint stores one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stored {
    Plain,
    Int4(StoredQuantization),
    Float(Float),
}

/// The first of these that matches a module says how it is stored. One that none matches is plain.
type Rules = Vec<(Patterns, Stored)>;

/// By the name of a projection, a letter for each layer, or one for all of them. It is a stored format.
pub(crate) type Formats = BTreeMap<String, String>;

const FLOATS: [(char, Float); 4] =
    [('c', Float::Fp8), ('b', Float::Fp8Block), ('m', Float::Mxfp4), ('n', Float::Nvfp4)];

impl Stored {
    fn letter(self) -> char {
        match self {
            Self::Plain => '-',
            Self::Int4(_) => 'i',
            Self::Float(float) => FLOATS.into_iter().find(|(_, it)| *it == float).map_or('-', |(letter, _)| letter),
        }
    }
}

impl Model {
    /// With `int4_group` and no list of formats, all the layers' large matrices are in 4-bit integers.
    pub(crate) fn format_of(&self, projection: Projection, layer: Option<usize>) -> WeightFormat {
        let letter = match self.formats.get(&projection.to_string()) {
            Some(letters) => letters.chars().nth(layer.unwrap_or(0)).or(letters.chars().next()),
            None => (self.formats.is_empty() && Role::Matrix(projection).is_quantizable()).then_some('i'),
        };
        match (FLOATS.into_iter().find(|(own, _)| Some(*own) == letter), self.int4_group) {
            (Some((_, float)), _) => WeightFormat::Float(float),
            (None, Some(group)) if letter == Some('i') => WeightFormat::Int4 { group },
            _ => WeightFormat::Dense,
        }
    }

    /// The same model with room for LoRA adapters. A shared expert gets GEMMs of its own, which they may then target.
    pub fn with_adapters(mut self) -> Self {
        use Projection::{Down, ExpertDown, ExpertGateUp, GateUp};
        if self.set_shared_experts_apart() {
            for (dense, experts) in [(GateUp, ExpertGateUp), (Down, ExpertDown)] {
                if let Some(letters) = self.formats.get(&experts.to_string()).cloned() {
                    self.formats.entry(dense.to_string()).or_insert(letters);
                }
            }
        }
        Self { takes_adapters: true, ..self }
    }

    /// Returns whether any was not yet.
    fn set_shared_experts_apart(&mut self) -> bool {
        let mut has_changed = false;
        for layer in &mut self.layers {
            if let Some(Ffn::Experts(moe)) = &mut layer.ffn {
                has_changed |= matches!(moe.shared, Some(Shared::Expert { .. }));
                moe.shared = moe.shared.map(Shared::apart);
            }
        }
        has_changed
    }

    /// Whether the checkpoint has any matrix in fewer than 16 bits.
    pub fn is_quantized(&self) -> bool {
        self.int4_group.is_some() || !self.formats.is_empty()
    }
}

pub(crate) fn read(config: &mut Config, model: &mut Model) -> Result<(), ConfigError> {
    let section: Option<Value> = config.peek("quantization_config")?.or(config.peek("compression_config")?);
    let stored_group = match section {
        Some(section) => {
            let rules = methods::rules(&section).map_err(ConfigError::Unsupported)?;
            // A shared expert is often left in 16 bits, and then cannot go through the others' GEMMs.
            let assigned = assign(model, &rules).or_else(|_| {
                set_shared_experts_apart(config, model);
                assign(model, &rules)
            });
            (model.formats, model.stored_quantization) = assigned.map_err(ConfigError::Unsupported)?;
            model.is_weight_only = methods::is_weight_only(&section);
            model.stored_quantization.map(|it| it.group)
        }
        None => {
            model.formats = config.peek(KEPT[1])?.unwrap_or_default();
            if config.peek(KEPT[2])? == Some(true) {
                set_shared_experts_apart(config, model);
            }
            config.peek(KEPT[0])?.map(Some)
        }
    };
    // Memory has the largest group that the kernels do, of those that divide the stored one and every width.
    let divides = |group: &usize| stored_group.flatten().is_none_or(|own: usize| own.is_multiple_of(*group));
    let suits = INT4_GROUPS.into_iter().filter(divides).any(|group| {
        model.int4_group = stored_group.map(|_| group);
        !model.is_quantized() || model.program().packs()
    });
    if !suits {
        return Err(ConfigError::Invalid(format!(
            "quantised weights need hidden_size, intermediate_size and the query heads' width to be whole groups of one \
             of {INT4_GROUPS:?}, and the KV heads' width and each half of what turns in a head a multiple of {LANES}"
        )));
    }
    model.int4_group.inspect(|&group| config.kept.set(KEPT[0], group.into()));
    if !model.formats.is_empty() {
        config.kept.set(KEPT[1], json!(model.formats));
    }
    Ok(())
}

fn set_shared_experts_apart(config: &mut Config, model: &mut Model) {
    config.kept.set(KEPT[2], true.into());
    model.set_shared_experts_apart();
}

/// What `rules` give each matrix of `model`, and how its 4-bit integers are stored if it has any.
fn assign(model: &Model, rules: &Rules) -> Result<(Formats, Option<StoredQuantization>), String> {
    let (mut by_layer, mut int4) = (BTreeMap::<Projection, BTreeMap<usize, char>>::new(), None);
    let mut seen: Vec<(Param, String, Stored)> = Vec::new();
    for part in model.program().parts.iter().filter(|part| !part.rows.is_empty()) {
        let (param, module) = (part.place.param, part.module_name(0));
        let Role::Matrix(projection) = param.kind.role else { continue };
        let is_seen = seen.last().is_some_and(|(other, name, _)| (*other, name) == (param, &module));
        if is_seen || !(param.kind.role.is_quantizable() || projection == Projection::Head) {
            continue;
        }
        let stored = rules.iter().find(|(patterns, _)| patterns.matches(&module)).map_or(Stored::Plain, |(_, it)| *it);
        if let Some((_, other, _)) = seen.iter().find(|(other, _, its)| *other == param && *its != stored) {
            return Err(format!(
                "{other} and {module} are multiplied as one, so formats that differ are not supported"
            ));
        }
        if let Stored::Int4(own) = stored
            && *int4.get_or_insert(own) != own
        {
            return Err(format!(
                "{module} is in another scheme of 4-bit integers than the rest, which is not supported"
            ));
        }
        by_layer.entry(projection).or_default().insert(part.layer.unwrap_or(0), stored.letter());
        seen.push((param, module, stored));
    }
    by_layer.retain(|_, letters| letters.values().any(|&letter| letter != '-'));
    let spell = |(projection, letters): (Projection, BTreeMap<usize, char>)| {
        let first = letters.values().copied().next().unwrap_or('-');
        let layers = if letters.values().all(|&letter| letter == first) { 1 } else { model.layers.len() };
        (projection.to_string(), (0..layers).map(|layer| letters.get(&layer).unwrap_or(&first)).collect())
    };
    Ok((by_layer.into_iter().map(spell).collect(), int4))
}
