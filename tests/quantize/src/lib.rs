//! Writes a checkpoint in the AWQ format, for tests. It shares no code with the engine's reader.
//!
//! Each weight is rounded to the nearest quant, with no calibration, so every machine writes the same bytes.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

/// SmolLM2's 576 inputs are not whole groups of the usual 128.
const GROUP: usize = 64;
/// The column that each nibble of a word holds, from the lowest up.
const COLUMNS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

#[allow(missing_docs)]
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A name, a type, a shape and the bytes.
type Tensor = (String, Dtype, Vec<usize>, Vec<u8>);

/// Copies the folder `from`, which has one file of bf16 weights, with its projections in 4 bits and the rest in f16.
pub fn to_awq(from: &Path, to: &Path) -> Result {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if name != "model.safetensors" && from.join(&name).is_file() {
            fs::write(to.join(&name), fs::read(from.join(&name))?)?;
        }
    }
    let mut config: Value = fs::read_to_string(from.join("config.json"))?.parse()?;
    config["torch_dtype"] = json!("float16");
    config["quantization_config"] =
        json!({"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": true, "version": "gemm"});
    fs::write(to.join("config.json"), config.to_string())?;

    let mut tensors = Vec::new();
    for (name, stored) in SafeTensors::deserialize(&fs::read(from.join("model.safetensors"))?)?.iter() {
        if stored.dtype() != Dtype::BF16 {
            return Err(format!("{name} is {}, not BF16", stored.dtype()).into());
        }
        let values: Vec<f32> = stored.data().as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()).collect();
        match name.strip_suffix("_proj.weight") {
            Some(stem) => tensors.extend(quantize(&format!("{stem}_proj"), &values, stored.shape()[1])),
            None => tensors.push((name.into(), Dtype::F16, stored.shape().into(), in_f16(&values))),
        }
    }
    let views =
        tensors.iter().map(|(name, dtype, shape, data)| Ok((name, TensorView::new(*dtype, shape.clone(), data)?)));
    Ok(safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, None, &to.join("model.safetensors"))?)
}

fn quantize(name: &str, weights: &[f32], inputs: usize) -> [Tensor; 3] {
    let (outputs, groups) = (weights.len() / inputs, inputs / GROUP);
    let (mut quants, mut zeros) = (vec![0; inputs * outputs], vec![0; groups * outputs]);
    let mut scales = vec![0.0; groups * outputs];
    for (index, own) in weights.chunks(GROUP).enumerate() {
        let (output, group) = (index / groups, index % groups);
        let (least, most) = own.iter().fold((0f32, 0f32), |(least, most), &it| (least.min(it), most.max(it)));
        let scale = f16::from_f32((most - least).max(1e-5) / 15.0).to_f32();
        // The cast rounds down, and stops at 0.
        let nearest = |quant: f32| ((quant + 0.5) as u8).min(15);
        let zero = nearest(-least / scale);
        (scales[group * outputs + output], zeros[group * outputs + output]) = (scale, zero);
        for (input, weight) in (group * GROUP..).zip(own) {
            quants[input * outputs + output] = nearest(weight / scale + f32::from(zero));
        }
    }
    [
        (format!("{name}.qweight"), Dtype::I32, vec![inputs, outputs / 8], pack(&quants)),
        (format!("{name}.qzeros"), Dtype::I32, vec![groups, outputs / 8], pack(&zeros)),
        (format!("{name}.scales"), Dtype::F16, vec![groups, outputs], in_f16(&scales)),
    ]
}

fn pack(quants: &[u8]) -> Vec<u8> {
    let word = |eight: &[u8; 8]| COLUMNS.iter().rfold(0, |word, &column| word << 4 | u32::from(eight[column]));
    quants.as_chunks().0.iter().map(word).flat_map(u32::to_le_bytes).collect()
}

fn in_f16(values: &[f32]) -> Vec<u8> {
    bytemuck::cast_slice(&<Vec<f16> as half::vec::HalfFloatVecExt>::from_f32_slice(values)).into()
}

#[test]
fn columns_that_hold_0_to_7_pack_to_0x75316420() {
    assert_eq!(pack(&[0, 1, 2, 3, 4, 5, 6, 7]), 0x7531_6420u32.to_le_bytes());
}
