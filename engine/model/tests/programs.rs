//! What holds for the program of every family.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use plimsoll_model::*;

fn read(folder: &Path) -> Model {
    Model::from_config(&serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap()).unwrap()
}

fn models_in(folder: &str) -> Vec<Model> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests").join(folder)).unwrap();
    let models: Vec<Model> =
        entries.map(|entry| entry.unwrap().path()).filter(|it| it.is_dir()).map(|it| read(&it)).collect();
    assert!(models.len() >= 5);
    models
}

#[test]
fn a_normalised_config_is_short_and_gives_the_same_buffers() {
    for model in [models_in("models"), models_in("reference/tiny")].concat() {
        let text = model.config.to_string();
        let again = serde_json::from_str::<NormalizedConfig>(&text).unwrap().model().unwrap();
        let sizes = |model: &Model| {
            let program = model.program();
            let limits = (model.max_positions, model.int4_group, program.dtype, program.is_aligned_to(LANES));
            (program.stored_size(), program.weight_counts(), program.params, program.values, program.cache, limits)
        };
        assert!(text.len() < 900 && sizes(&again) == sizes(&model), "{text}");
    }
}

#[test]
fn a_config_of_another_version_is_refused() {
    let later: NormalizedConfig = serde_json::from_str(r#"{"version": 2, "model_type": "llama"}"#).unwrap();
    assert!(later.model().unwrap_err().to_string().contains("has the version 2"));
}

#[test]
fn the_shards_read_all_of_each_tensor_and_share_the_large_ones_out() {
    use Projection::*;
    for (model, gpus) in models_in("reference/tiny").iter().flat_map(|model| GPU_COUNTS.map(|gpus| (model, gpus))) {
        let mut reads = BTreeMap::<String, Vec<(Role, usize)>>::new();
        let shards = (0..gpus).filter_map(|rank| Shard::new(model, rank, gpus).ok());
        for spec in shards.flat_map(|it| Vec::from_iter(model.lower(it).tensors())) {
            let ([rows, width], role) = (spec.whole, spec.place.param.kind.role);
            let counts = reads.entry(spec.name).or_insert(vec![(role, 0); rows * width]);
            for row in (spec.rows.start..).step_by(spec.step).take(spec.rows.len()) {
                for column in spec.columns.clone() {
                    let at = spec
                        .transposed
                        .map_or(row * width + column, |run| (row / run * width + column) * run + row % run);
                    counts[at] = (role, counts[at].1 + 1);
                }
            }
        }
        for (name, counts) in reads {
            let is_right = |&(role, count): &(Role, usize)| match role {
                // KV heads can be replicated, and keys can be the values too.
                Role::Matrix(Qkv) if !name.contains("q_proj") => (1..=2 * gpus).contains(&count),
                Role::Matrix(Router | LatentIn | ExpertsIn | ExpertsOut | LayerInputs | LayerGate | LayerOut) => {
                    count == gpus
                }
                Role::Embedding | Role::Convolution | Role::Matrix(_) => count == 1,
                Role::LayerEmbedding | Role::Table | Role::Norm | Role::HeadNorm => count == gpus,
                Role::GroupNorm | Role::Bias | Role::Scalars => count == counts[0].1 && (1..=gpus).contains(&count),
            };
            assert!(counts.iter().all(is_right), "{name} on {gpus} GPUs");
        }
    }
}

#[test]
fn a_count_that_would_split_a_head_or_a_group_is_refused_with_those_that_do_not() {
    let mut model = read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny/gptq"));
    assert_eq!(Shard::new(&model, 0, 8), Err(Indivisible { given: 8, possible: vec![1, 2, 4] }));
    model.attentions_mut().for_each(|it| it.heads = Heads { heads: 24, kv_heads: 6, ..it.heads });
    assert_eq!(Shard::new(&model, 0, 4), Err(Indivisible { given: 4, possible: vec![1, 2] }));
}

#[test]
fn weights_are_counted_as_the_model_cards_count_them() {
    let counts =
        read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/models/qwen3-30b-a3b")).program().weight_counts();
    assert_eq!([counts.all, counts.active()].map(|count| count / 100_000_000), [305, 33]);
}

#[test]
fn phi_means_longrope_by_su_and_by_yarn_too() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny/phi4-mini/config.json");
    let config = fs::read_to_string(file).unwrap();
    let [su, yarn, longrope] = ["su", "yarn", "longrope"]
        .map(|name| Model::from_config(&config.replace("longrope", name).parse().unwrap()).unwrap());
    assert!(su == longrope && yarn == longrope && longrope.ropes[0].gain > 1.0);
}
