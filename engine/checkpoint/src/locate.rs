//! Finds the tensors that a program reads in a checkpoint's files.

use std::path::Path;

use plimsoll_model::{Dtype, Model, Program, Projection, Role, StoredQuantization, TensorSpec};
use plimsoll_packed::{Scheme, Tile, Window};
use plimsoll_protocol::Failure;
use safetensors::Dtype::{BF16, F16, F32, I32};

use crate::files::unsupported;
use crate::shards::{Extent, Shards};
use crate::tensors::{Source, Tensor};

const FLOATS: &[safetensors::Dtype] = &[BF16, F16, F32];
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
    check_form(shards, &tensor).map_err(|problem| unsupported(folder, problem))?;
    match quantization.filter(|_| tensor.group.is_some()) {
        Some(quantization) => packed(shards, folder, quantization, tensor),
        None => plain(shards, program, &spec.dimensions, tensor),
    }
}

/// A tensor that is quantised where a plain one is expected, or the other way round, is not a missing one.
fn check_form(shards: &Shards, tensor: &Tensor) -> Result<(), String> {
    let Some(module) = tensor.name.strip_suffix(".weight") else { return Ok(()) };
    let is_packed = ["qweight", "weight_packed"].iter().any(|quants| shards.has(&format!("{module}.{quants}")));
    let problem = match (shards.has(&tensor.name), is_packed, tensor.group) {
        (true, false, Some(_)) => "is not quantised: a layer that is left out is not supported",
        (false, true, None) if tensor.place.param.role.is_quantizable() => {
            "is quantised, but config.json has no quantization_config: add one, with quant_method and the settings \
             in quantize_config.json or quant_config.json"
        }
        (false, true, None) => "is quantised, which is supported only for the layers' matrices",
        _ => return Ok(()),
    };
    Err(format!("{module} {problem}"))
}

fn plain(shards: &Shards, program: &Program, dimensions: &[usize], tensor: Tensor) -> Result<Tensor, Failure> {
    let mut found = shards.find(&tensor.name, dimensions, FLOATS)?;
    // A tied pair is saved under either name.
    if found.is_none() && [tensor.place.param.role, program.output_layer.head.weights.role] == [Role::Embedding; 2] {
        found = shards.find(HEAD, dimensions, FLOATS)?;
    }
    let mut extent = found.map_or_else(|| shards.require(&tensor.name, dimensions, FLOATS), Ok)?;
    extent.width = tensor.width;
    Ok(Tensor { dtype: float(&extent), source: Source::Plain(extent), ..tensor })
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
        dtype: float(&scales),
        source: Source::Packed { scheme, stored_group, quants, scales, zeros },
        ..tensor
    })
}

fn float(extent: &Extent) -> Dtype {
    match extent.dtype {
        BF16 => Dtype::Bf16,
        F16 => Dtype::F16,
        _ => Dtype::F32,
    }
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
    let first = stacked.program().tensors().find(|it| it.place.param.role == Role::Matrix(Projection::ExpertDown))?;
    shards.has(&first.name).then_some(stacked)
}
