//! The table of models in the manual is made from `tests/models`.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use plimsoll_model::{Model, WeightFormat};
use plimsoll_packed::float::Float;
use plimsoll_plan::{GPU_COUNTS, GpuType, HostLimit, Sizing, Tokens, plan};

const HEADER: &str = "| Model | Formats | Weights | Smallest GPU |\n|---|---|---|---|\n";
const CONTEXT: Tokens = Tokens(32_768);

fn name(format: WeightFormat) -> &'static str {
    match format {
        WeightFormat::Dense => "16 bits",
        WeightFormat::Int4 { .. } => "int4",
        WeightFormat::Int8 => "int8",
        WeightFormat::Float(Float::Fp8 | Float::Fp8Block) => "FP8",
        WeightFormat::Float(Float::Mxfp4) => "MXFP4",
        WeightFormat::Float(Float::Nvfp4) => "NVFP4",
    }
}

fn row(folder: &Path) -> String {
    let config = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let model = Model::from_config(&config).unwrap();
    let program = model.program();
    let matrices = program.params.iter().filter(|spec| spec.kind.role.is_quantizable());
    let formats = Vec::from_iter(matrices.map(|spec| name(spec.format)).collect::<BTreeSet<_>>()).join(", ");

    let (max_context, size) = (Some(CONTEXT.min(model.max_positions)), program.stored_size());
    let fits = |&(gpus, card): &(usize, GpuType)| {
        let sizing = Sizing { max_context, gpus: Some(gpus), gpu_type: Some(card), ..Sizing::default() };
        card.usable() * gpus > size && plan(&model, &sizing, HostLimit::Unknown).is_ok_and(|it| it.plan.fits)
    };
    let (gpus, card) =
        GPU_COUNTS.into_iter().flat_map(|gpus| GpuType::ALL.map(|card| (gpus, card))).find(fits).unwrap();
    format!("| {} | {formats} | {size} | {gpus} x `{card}` |\n", folder.file_name().unwrap().display())
}

#[test]
fn the_manuals_table_of_models_is_up_to_date() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folders: BTreeSet<_> = fs::read_dir(root.join("tests/models")).unwrap().map(|it| it.unwrap().path()).collect();
    let rows: String = folders.iter().map(|folder| row(folder)).collect();

    let file = root.join("docs/reference/models.md");
    let page = fs::read_to_string(&file).unwrap();
    let (before, table) = page.split_once(HEADER).unwrap();
    let current = format!("{before}{HEADER}{rows}\n{}", table.split_once("\n\n").unwrap().1);
    if env::var_os("REGENERATE").is_some() {
        return fs::write(file, current).unwrap();
    }
    assert!(page == current, "run REGENERATE=1 cargo test --workspace --test models_table, to get:\n{rows}");
}
