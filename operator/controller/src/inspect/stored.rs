//! Carries an inspection into the status and back.

use plimsoll_api::{Description, FailedInspection, InspectedModel};
use plimsoll_model::{Bytes, ModelShape, NormalizedConfig};
use plimsoll_protocol::{Failure, Inspected, Reason};
use serde_json::json;

use crate::status::figures::signed;

pub(super) fn write_model(uri: &str, found: &Inspected) -> InspectedModel {
    let (disk_bytes, description) = (signed(found.disk_bytes.0), write_config(&found.config));
    InspectedModel {
        uri: uri.into(),
        commit: found.commit.clone(),
        fingerprint: found.fingerprint.clone(),
        disk_bytes,
        description,
    }
}

/// Nothing, if this release cannot plan from what is stored. The model is then inspected again.
pub(super) fn read_model(stored: &InspectedModel) -> Option<Inspected> {
    // Without its commit, each replica would take whichever the branch named as it started.
    if !stored.uri.starts_with("pvc://") && stored.commit.is_none() {
        return None;
    }
    let (disk_bytes, config) = (Bytes(stored.disk_bytes.try_into().ok()?), read_config(&stored.description)?);
    let fingerprint = stored.fingerprint.clone().filter(|it| !it.is_empty());
    Some(Inspected { config, commit: stored.commit.clone(), fingerprint, disk_bytes, flaw: None })
}

/// A model that can be planned but not served, or else why there is none.
pub(super) fn read_failure(stored: &FailedInspection) -> Result<Inspected, Failure> {
    let reason = serde_json::from_value(json!(stored.reason)).unwrap_or(Reason::EngineError);
    let failure = Failure::new(reason, &stored.message);
    match read_config(&stored.description) {
        Some(config) => {
            Ok(Inspected { config, commit: None, fingerprint: None, disk_bytes: Bytes(0), flaw: Some(failure) })
        }
        None => Err(failure),
    }
}

/// As a string, which a patch replaces whole.
pub(super) fn write_config(config: &NormalizedConfig) -> Description {
    Description { config: Some(config.to_string()), shape: None }
}

fn read_config(stored: &Description) -> Option<NormalizedConfig> {
    match &stored.config {
        Some(config) => serde_json::from_str(config).ok(),
        None => Some(serde_json::from_value::<ModelShape>(stored.shape.clone()?).ok()?.config())
            .filter(|it| it.model().is_ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{object, smollm2};

    fn stored(description: &str, value: serde_json::Value) -> InspectedModel {
        object(json!({"uri": "hf://org/name", "commit": "c0".repeat(20), "diskBytes": 272_629_760, description: value}))
    }

    #[test]
    fn the_stored_form_is_written_and_read() {
        let config = r#"{"version":1,"model_type":"llama","num_hidden_layers":30,"hidden_size":576,"intermediate_size":1536,
            "num_attention_heads":9,"num_key_value_heads":3,"head_dim":64,"vocab_size":49152,
            "max_position_embeddings":8192,"tie_word_embeddings":true,"dtype":"bfloat16","int4_group":null}"#;
        let stored = stored("config", config.into());
        assert_eq!(
            [read_model(&stored), read_model(&write_model("hf://org/name", &smollm2()))],
            [Some(smollm2()), Some(smollm2())]
        );
        assert_eq!(read_model(&InspectedModel { commit: None, ..stored }), None);
    }

    #[test]
    fn a_shape_is_read_as_a_config_unless_it_is_damaged() {
        let mut shape = json!({
            "layers": 30, "hidden": 576, "intermediate": 1536, "heads": 9, "kvHeads": 3, "headDim": 64,
            "vocab": 49_152, "maxPositions": 8192, "tiedEmbeddings": true, "dtype": "bf16",
        });
        assert_eq!(read_model(&stored("shape", shape.clone())), Some(smollm2()));
        for layers in [json!(0), json!("two")] {
            shape["layers"] = layers;
            assert_eq!(read_model(&stored("shape", shape.clone())), None);
        }
    }
}
