//! Carries an inspection into the status and back.

use plimsoll_api::{FailedInspection, InspectedModel, Shape};
use plimsoll_plan::{Bytes, ModelShape, Tokens};
use plimsoll_protocol::{Failure, Inspected, Reason};
use serde_json::json;

use crate::status::figures::signed;

pub(super) fn write_model(uri: &str, found: &Inspected) -> InspectedModel {
    let (disk_bytes, shape) = (signed(found.disk_bytes.0), write_shape(&found.shape));
    InspectedModel {
        uri: uri.into(),
        commit: found.commit.clone(),
        fingerprint: found.fingerprint.clone(),
        disk_bytes,
        shape,
    }
}

/// Nothing, if this release cannot plan from what is stored. The model is then inspected again.
pub(super) fn read_model(stored: &InspectedModel) -> Option<Inspected> {
    // Without its commit, each replica would take whichever the branch named as it started.
    if stored.uri.starts_with("hf://") && stored.commit.is_none() {
        return None;
    }
    let (disk_bytes, shape) = (Bytes(stored.disk_bytes.try_into().ok()?), read_shape(&stored.shape)?);
    let fingerprint = stored.fingerprint.clone().filter(|it| !it.is_empty());
    Some(Inspected { shape, commit: stored.commit.clone(), fingerprint, disk_bytes, flaw: None })
}

/// A model that can be planned but not served, or else why there is none.
pub(super) fn read_failure(stored: &FailedInspection) -> Result<Inspected, Failure> {
    let reason = serde_json::from_value(json!(stored.reason)).unwrap_or(Reason::EngineError);
    let failure = Failure::new(reason, &stored.message);
    match stored.shape.as_ref().and_then(read_shape) {
        Some(shape) => {
            Ok(Inspected { shape, commit: None, fingerprint: None, disk_bytes: Bytes(0), flaw: Some(failure) })
        }
        None => Err(failure),
    }
}

pub(super) fn write_shape(shape: &ModelShape) -> Shape {
    Shape {
        layers: signed(shape.layers),
        hidden: signed(shape.hidden),
        intermediate: signed(shape.intermediate),
        heads: signed(shape.heads),
        kv_heads: signed(shape.kv_heads),
        head_dim: signed(shape.head_dim),
        vocab: signed(shape.vocab),
        max_positions: signed(shape.max_positions.0),
        tied_embeddings: shape.tied_embeddings,
        dtype: shape.dtype.to_string(),
        qkv_bias: shape.qkv_bias,
        qk_norm: shape.qk_norm,
        quantization_group: shape.quantization_group.map(signed),
    }
}

fn read_shape(stored: &Shape) -> Option<ModelShape> {
    let size = |size: i64| usize::try_from(size).ok().filter(|size| *size > 0);
    Some(ModelShape {
        layers: size(stored.layers)?,
        hidden: size(stored.hidden)?,
        intermediate: size(stored.intermediate)?,
        heads: size(stored.heads)?,
        kv_heads: size(stored.kv_heads)?,
        head_dim: size(stored.head_dim)?,
        vocab: size(stored.vocab)?,
        max_positions: Tokens(size(stored.max_positions)?),
        tied_embeddings: stored.tied_embeddings,
        dtype: serde_json::from_value(json!(stored.dtype)).ok()?,
        qkv_bias: stored.qkv_bias,
        qk_norm: stored.qk_norm,
        quantization_group: stored.quantization_group.map(usize::try_from).transpose().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{object, smollm2};

    #[test]
    fn the_stored_form_is_written_and_read() {
        let stored: InspectedModel = object(json!({
            "uri": "hf://org/name",
            "commit": "c0".repeat(20),
            "diskBytes": 272_629_760,
            "shape": {
                "layers": 30, "hidden": 576, "intermediate": 1536, "heads": 9, "kvHeads": 3, "headDim": 64,
                "vocab": 49_152, "maxPositions": 8192, "tiedEmbeddings": true, "dtype": "bf16",
            },
        }));
        assert_eq!(write_model("hf://org/name", &smollm2()), stored);
        assert_eq!(read_model(&stored), Some(smollm2()));
        assert_eq!(read_model(&InspectedModel { commit: None, ..stored }), None);
    }

    #[test]
    fn biases_norms_and_quantisation_are_kept() {
        for shape in [
            ModelShape { qkv_bias: true, ..smollm2().shape },
            ModelShape { qk_norm: true, quantization_group: Some(64), ..smollm2().shape },
        ] {
            assert_eq!(read_shape(&object(json!(write_shape(&shape)))), Some(shape));
        }
    }
}
