//! Judges finished output by all of its schema, of which a grammar may have enforced only a part.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jsonschema::{Draft, Validator};
use serde_json::json;

use super::compiler::brief;
use super::syntax::parse;

const ADDRESS: &str = "json-schema:///request";

/// The library checks a root schema against its metaschema, which takes megabytes for each level of nesting. So the
/// root is only a reference, in the draft whose metaschema is smallest, and the schema keeps its own draft.
pub(super) fn validator(schema: &str) -> Result<Validator, String> {
    let schema = parse(schema)?;
    let resource = Draft::default().detect(&schema).unwrap_or_default().create_resource(schema);
    let options = jsonschema::options().with_draft(Draft::Draft4).with_resource(ADDRESS, resource);
    guarded(|| options.should_validate_formats(true).build(&json!({"$ref": ADDRESS})).map_err(brief))?
}

/// How `json` fails to match `schema`, if it does.
pub(super) fn mismatch(schema: &str, json: &str) -> Result<Option<String>, String> {
    let validator = validator(schema)?;
    let instance = match parse(json) {
        Ok(instance) => instance,
        Err(problem) => return Ok(Some(problem)),
    };
    let error = guarded(|| validator.validate(&instance).err())?;
    Ok(error.map(|error| {
        let keyword = error.schema_path.as_str().trim_start_matches("/$ref");
        // Unmasked, the message would open with the whole value, and its cause would be cut off.
        brief(format!("at \"{}\", {} (#{keyword})", error.instance_path, error.masked()))
    }))
}

fn guarded<T>(task: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(task)).map_err(|_| "the validator fails on it".into())
}
