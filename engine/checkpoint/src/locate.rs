//! Finds the tensors that a program reads in a checkpoint's files.

use std::path::Path;

use plimsoll_model::{Dtype, Model, Program, Projection, Role, StoredQuantization, TensorSpec, WeightFormat};
use plimsoll_packed::float::Float;
use plimsoll_packed::{Scheme, Tile, Window};
use plimsoll_protocol::Failure;
use safetensors::Dtype::{BF16, F16, F32, I32};

use crate::files::unsupported;
use crate::floats::Floats;
use crate::shards::{Extent, Shards};
use crate::tensors::{Source, Tensor};

pub(crate) const FLOATS: &[safetensors::Dtype] = &[BF16, F16, F32];
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
/// Rows of the two tables that are compared at a time: at most 1 MiB of each, for the widest real models.
const COMPARED_ROWS: usize = 16;

/// All of the tensor that `spec` takes a part of.
pub(crate) fn tensor(
    shards: &Shards,
    program: &Program,
    quantization: Option<StoredQuantization>,
    spec: &TensorSpec,
) -> Result<Tensor, Failure> {
    let (tensor, folder) = (Tensor::whole(spec, program, program.dtype), shards.folder());
    let is_declared = program.params.iter().any(|it| it.format.is_quantized());
    check_form(shards, &tensor, is_declared).map_err(|problem| unsupported(folder, problem))?;
    match (tensor.format, quantization) {
        (WeightFormat::Int4 { .. }, Some(quantization)) => packed(shards, folder, quantization, tensor),
        (WeightFormat::Float(float), _) => {
            Ok(Tensor { source: Source::Floats(Floats::find(shards, &tensor.name, float, spec.whole)?), ..tensor })
        }
        _ => plain(shards, program, &spec.dimensions, tensor),
    }
}

/// A tensor that is quantised where a plain one is expected, or the other way round, is not a missing one.
fn check_form(shards: &Shards, tensor @ Tensor { name, format, .. }: &Tensor, is_declared: bool) -> Result<(), String> {
    let (module, role) = (name.strip_suffix(".weight").unwrap_or(name), tensor.place.param.kind.role);
    let has_integers = shards.has(&format!("{module}.qweight")) || shards.has(&format!("{name}_shape"));
    let is_large = role.is_quantizable() || matches!(role, Role::Embedding | Role::Matrix(Projection::Head));
    let problem = match (has_integers || Floats::are_in(shards, name), format.is_quantized()) {
        (false, true) if shards.has(name) => "is not quantised, but quantization_config does not leave it out",
        (true, false) if is_large && is_declared => "is quantised, but quantization_config leaves it out",
        (true, false) if is_large => {
            "is quantised, but config.json has no quantization_config that says so: add one, with quant_method and the \
             settings in quantize_config.json or quant_config.json"
        }
        (true, false) if has_integers => "is in 4-bit integers, which is supported only for the large matrices",
        _ => return Ok(()),
    };
    Err(format!("{module} {problem}"))
}

fn plain(shards: &Shards, program: &Program, dimensions: &[usize], tensor: Tensor) -> Result<Tensor, Failure> {
    let width = tensor.transposed.map_or(tensor.width, |[run, _]| run);
    // A small matrix that is kept in 16 bits is decoded, whatever floats it is in.
    if Floats::are_in(shards, &tensor.name) {
        let find = |float| Floats::find(shards, &tensor.name, float, [tensor.rows * tensor.width / width, width]);
        let floats = [Float::Nvfp4, Float::Mxfp4, Float::Fp8Block].into_iter().find_map(|float| find(float).ok());
        let source = Source::Floats(floats.map_or_else(|| find(Float::Fp8), Ok)?);
        return Ok(Tensor { dtype: Dtype::F32, source, ..tensor });
    }
    let mut found = shards.find(&tensor.name, dimensions, FLOATS)?;
    // A tied pair is saved under either name.
    let is_tied = program.output_layer().is_none_or(|layer| layer.head.weights.kind.role == Role::Embedding);
    if found.is_none() && is_tied && tensor.name == EMBEDDING {
        found = shards.find(HEAD, dimensions, FLOATS)?;
    }
    let extent = found.map_or_else(|| shards.require(&tensor.name, dimensions, FLOATS), Ok)?;
    Ok(Tensor { dtype: extent.float(), source: Source::Plain(extent.with_width(width)), ..tensor })
}

fn packed(shards: &Shards, folder: &Path, quantization: StoredQuantization, tensor: Tensor) -> Result<Tensor, Failure> {
    let (scheme, stored_group) = (quantization.scheme, quantization.group.unwrap_or(tensor.width));
    let name = |suffix: &str| format!("{}{suffix}", tensor.name.trim_end_matches("weight"));
    let require =
        |suffix, window: &Window, dtypes| shards.require(&name(suffix), &window.clone().map(|all| all.end), dtypes);
    let windows = scheme.windows(&Tile { outputs: 0..tensor.rows, inputs: 0..tensor.width }, stored_group);
    let (quants, scales, zeros) = scheme.suffixes();
    let (quants, scales) = (require(quants, &windows[0], &[I32])?, require(scales, &windows[1], FLOATS)?);
    let zeros = zeros.map(|zeros| require(zeros, &windows[2], &[I32])).transpose()?;

    // Some configs say `desc_act: false` of weights that have an order of their own.
    if let (Scheme::Gptq { .. }, Some(order)) = (scheme, shards.find(&name("g_idx"), &[tensor.width], &[I32])?) {
        let mut groups = vec![0u32; tensor.width];
        shards.read(&order, &[0..1, 0..tensor.width], bytemuck::cast_slice_mut(&mut groups))?;
        if groups.iter().enumerate().any(|(input, &group)| group as usize != input / stored_group) {
            let problem = format!("{} reorders the inputs: GPTQ with desc_act is not supported", name("g_idx"));
            return Err(unsupported(folder, problem));
        }
    }
    Ok(Tensor {
        dtype: scales.float(),
        source: Source::Packed { scheme, stored_group, quants, scales, zeros },
        ..tensor
    })
}

/// Whether the files have a head and an embedding table, and they are not the same.
pub(crate) fn has_own_head(shards: &Shards, model: &Model) -> Result<bool, Failure> {
    let find = |name| shards.find(name, &[model.vocab, model.hidden], FLOATS);
    let (Some(table), Some(head)) = (find(EMBEDDING)?, find(HEAD)?) else { return Ok(false) };
    for first in (0..model.vocab).step_by(COMPARED_ROWS) {
        let window = [first..model.vocab.min(first + COMPARED_ROWS), 0..model.hidden];
        let read = |extent: &Extent| {
            let mut bytes = vec![0; extent.size(&window)];
            shards.read(extent, &window, &mut bytes).map(|()| (extent.dtype, bytes))
        };
        if read(&table)? != read(&head)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `model` with its experts stacked, if that is how the files have them.
pub(crate) fn with_stacked_experts(shards: &Shards, model: &Model) -> Option<Model> {
    let stacked = model.clone().with_stacked_experts();
    let first =
        stacked.program().tensors().find(|it| it.place.param.kind.role == Role::Matrix(Projection::ExpertDown))?;
    (shards.has(&first.name) || Floats::are_in(shards, &first.name)).then_some(stacked)
}
