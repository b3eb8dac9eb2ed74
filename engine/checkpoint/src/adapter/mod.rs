//! A PEFT LoRA adapter: finds its matrices for the modules of a program, and reads them in the order of a slot.

mod blocks;
mod config;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::LazyLock;

use plimsoll_model::{LoraTerm, Program, SLOT_RANK, spellings};
use plimsoll_protocol::{Failure, HubModel, Reason};
use regex::Regex;

pub use self::config::AdapterConfig;
use crate::files::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, invalid, unsupported};
use crate::fingerprint::digest;
use crate::locate::FLOATS;
use crate::shards::{Extent, Shards, other_format};
use crate::weights::widen;

/// What PEFT puts before the name of each module.
const PREFIX: &str = "base_model.model.";
/// What follows a module's name in those of its `A` and its `B`: for a GEMM, and for the embedding.
const ENDINGS: [[&str; 2]; 2] = [[".lora_A.weight", ".lora_B.weight"], [".lora_embedding_A", ".lora_embedding_B"]];
/// The parts of a multimodal model that text never reaches.
const NOT_FOR_TEXT: [&str; 7] =
    ["vision_tower.", "visual.", "audio_tower.", "multi_modal_projector.", "embed_vision.", "embed_audio.", "mtp."];
/// The values of a table that are compared with the base's at a time.
const COMPARED: usize = 1 << 16;

/// One module's `A` and `B`.
struct Pair {
    a: Extent,
    b: Extent,
    rank: usize,
    scale: f32,
}

/// An adapter's files, with every tensor found to belong to the model.
pub struct AdapterFiles {
    config: AdapterConfig,
    shards: Shards,
    /// By the program's name for the module.
    pairs: HashMap<String, Pair>,
    /// Whole tables that were saved beside the adapter, each with the base's name for it.
    tables: Vec<(String, String)>,
}

impl AdapterFiles {
    /// Opens those in `folder`, for any shard of a model.
    pub fn open(folder: &Path, program: &Program) -> Result<Self, Failure> {
        let config = AdapterConfig::read(folder)?;
        if let Some(failure) = other_format(folder) {
            return Err(failure);
        }
        let shards = Shards::of_files(folder, [ADAPTER_WEIGHTS.into()])?;
        let mut unused: BTreeSet<&str> = shards.names().collect();
        let (mut found, mut tables) = (Vec::new(), Vec::new());
        for LoraTerm { targets, embedding_scale, .. } in &program.adapted.terms {
            let endings = ENDINGS[usize::from(embedding_scale.is_some())];
            for (target, module) in
                targets.iter().flat_map(|it| spellings(&it.module).into_iter().map(move |as_| (it, as_)))
            {
                let names = endings.map(|ending| format!("{PREFIX}{module}{ending}"));
                if names.iter().filter(|name| unused.remove(name.as_str())).count() > 0 {
                    found.push((target, module.clone(), names));
                }
                // PEFT saves the embedding and the head whole if it adapts either, in case they have been resized.
                let whole = [".base_layer.weight", ".weight"].map(|ending| format!("{PREFIX}{module}{ending}"));
                let is_table = embedding_scale.is_some() || target.module == "lm_head";
                let saved = whole.into_iter().filter(|name| is_table && unused.remove(name.as_str()));
                tables.extend(saved.map(|name| (name, format!("{}.weight", target.module))));
            }
        }
        // BERT has a pooler that only a classifier uses.
        let idle = NOT_FOR_TEXT.into_iter().chain(Some("pooler.dense").filter(|it| !program.has_module(it)));
        if let Some(name) = unused.into_iter().find(|name| !idle.clone().any(|part| name.contains(&format!(".{part}"))))
        {
            return Err(stray(folder, name));
        }
        if found.is_empty() {
            return Err(invalid(folder, "the adapter changes none of the model's layers"));
        }

        let settings = config.ranks_and_scales(&Vec::from_iter(found.iter().map(|(_, module, _)| module.as_str())));
        let mut pairs = HashMap::new();
        for ((target, _, [a, b]), (rank, scale)) in found.into_iter().zip(settings) {
            let [outputs, inputs] = target.whole;
            let find = |name: &str, wanted: [usize; 2], of_rank: usize| match shards.shape(name) {
                Some(shape @ &[_, _]) if shape[1 - of_rank] != wanted[1 - of_rank] => {
                    Err(for_another(folder, format!("{name} has the shape {shape:?}, where this one needs {wanted:?}")))
                }
                Some(shape) if shape != wanted || rank == 0 => Err(invalid(
                    folder,
                    format!("{name} has the shape {shape:?}, but {ADAPTER_CONFIG} gives it the rank {rank}"),
                )),
                _ => shards.require(name, &wanted, FLOATS),
            };
            let (a, b) = (find(&a, [rank, inputs], 0)?, find(&b, [outputs, rank], 1)?);
            pairs.insert(target.module.clone(), Pair { a, b, rank, scale });
        }
        Ok(Self { config, shards, pairs, tables })
    }

    /// Its highest rank.
    pub fn rank(&self) -> usize {
        self.pairs.values().map(|pair| pair.rank).max().unwrap_or(0)
    }

    /// How many slots it takes.
    pub fn slots(&self) -> usize {
        self.rank().div_ceil(SLOT_RANK)
    }

    /// A digest of its files, as a model has.
    pub fn fingerprint(&self) -> Result<String, Failure> {
        digest(&self.shards, [ADAPTER_CONFIG.into()])
    }

    /// Refuses it if it names a model on the hub as its base, and that is not `served` or a quantised copy of it.
    /// Models of one shape cannot be told apart in any other way.
    pub fn check_base(&self, served: &HubModel) -> Result<(), Failure> {
        // A path such as `models/base` has the form of a hub id, but a published model's name has a size or a version.
        let named = self.config.base.as_ref().and_then(|name| name.parse::<HubModel>().ok());
        let named = named.filter(|named| named.id().contains(|letter: char| letter.is_ascii_digit()));
        match named.filter(|named| plain_name(named) != plain_name(served)) {
            None => Ok(()),
            Some(named) => Err(for_another(
                self.shards.folder(),
                format!(
                    "it was trained on {}, not {}. To use it all the same, serve a copy whose {ADAPTER_CONFIG} has \
                     no base_model_name_or_path",
                    named.id(),
                    served.id()
                ),
            )),
        }
    }

    /// Refuses it if a table that was saved with it is not that of the model in `base`.
    pub fn check_tables(&self, base: &Path) -> Result<(), Failure> {
        if self.tables.is_empty() {
            return Ok(());
        }
        let (own, base) = (&self.shards, &Shards::open(base)?);
        for (name, in_base) in &self.tables {
            let in_base = [in_base, "model.embed_tokens.weight", "lm_head.weight"].into_iter().find(|it| base.has(it));
            let shape = own.shape(name).unwrap_or_default();
            let differs = || {
                let problem =
                    format!("{name} is not the base's, and a table that was trained or resized is not supported");
                unsupported(own.folder(), problem)
            };
            let theirs = in_base.and_then(|name| base.require(name, shape, FLOATS).ok()).ok_or_else(differs)?;
            let (ours, theirs) = (own.require(name, shape, FLOATS)?, theirs);
            for first in (0..ours.values).step_by(COMPARED) {
                let window = [0..1, first..ours.values.min(first + COMPARED)];
                let read = |shards: &Shards, extent: Extent| {
                    shards
                        .read_all(&extent.with_width(extent.values), &window)
                        .map(|bytes| widen(extent.float(), &bytes))
                };
                // Training may have held it in another format, and bf16 rounds the most.
                let is_close = |(ours, theirs): (&f32, f32)| (ours - theirs).abs() <= ours.abs() / 256.0 + 1e-7;
                if !read(own, ours)?.iter().zip(read(base, theirs)?).all(is_close) {
                    return Err(differs());
                }
            }
        }
        Ok(())
    }
}

/// A model's name with no owner, and with no word that only tells its format.
fn plain_name(model: &HubModel) -> String {
    static FORMAT: LazyLock<Regex> = LazyLock::new(|| {
        let words = "meta|hf|unsloth|bnb|awq|gptq|marlin|quantized|dynamic|static|block|autoround|bits?";
        Regex::new(&format!(r"^(?:{words}|(?:int|nf|bf|(?:mx|nv)?fp)\d+|\d+(?:bits?|g)|g\d+|w\da\d+)$"))
            .expect("it is valid")
    });
    let name = model.id().rsplit('/').next().unwrap_or_default().to_lowercase();
    name.split(['-', '_', '.']).filter(|word| !FORMAT.is_match(word)).collect()
}

/// That the adapter in `folder` was trained on another model.
fn for_another(folder: &Path, evidence: impl std::fmt::Display) -> Failure {
    let message = format!("{}: the adapter is for another base model: {evidence}", folder.display());
    Failure::new(Reason::InvalidModel, message)
}

/// Says why a tensor has no place.
fn stray(folder: &Path, name: &str) -> Failure {
    let module = ENDINGS.as_flattened().iter().find_map(|ending| name.strip_suffix(ending));
    match module.map(|module| module.strip_prefix(PREFIX).unwrap_or(module)) {
        None => unsupported(folder, format!("the tensor {name} is not supported: only lora_A and lora_B are")),
        Some(module)
            if ["experts", "kv_b_proj", "conv1d", "embeddings.", "pooler.", "classifier", "score"]
                .iter()
                .any(|it| module.contains(it)) =>
        {
            unsupported(folder, format!("LoRA on {module} is not supported: merge the adapter into its base"))
        }
        Some(module) => for_another(folder, format!("it adapts {module}, which this one does not have")),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quantised_copy_has_its_bases_name_and_another_fine_tune_does_not() {
        let name = |id: &str| super::plain_name(&id.parse().unwrap());
        let base = name("meta-llama/Llama-3.1-8B-Instruct");
        for copy in [
            "unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit",
            "a/Llama-3.1-8B-Instruct-quantized.w4a16",
            "a/llama-3_1-8b-instruct-AWQ-INT4",
        ] {
            assert_eq!(name(copy), base);
        }
        for other in
            ["meta-llama/Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B-Instruct", "mistralai/Mistral-7B-Instruct-v0.3"]
        {
            assert_ne!(name(other), base);
        }
    }
}
