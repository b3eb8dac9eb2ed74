//! Narrows a schema, where that steers the model to output that validation will pass. A model that does not see the
//! schema would otherwise leave out a union's tag, or make up the keys of a map.

use serde_json::{Value, json};

use super::relax::{HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS};

/// Returns whether `root` is unchanged.
pub(super) fn apply(root: &mut Value) -> bool {
    let (mut edits, mut places) = (Vec::new(), vec![(String::new(), &*root)]);
    while let Some((place, schema)) = places.pop() {
        let branches = schema["oneOf"].as_array().into_iter().flatten().enumerate();
        for (index, branch) in branches {
            let (place, branch) = referred(branch, root).unwrap_or((format!("{place}/oneOf/{index}"), branch));
            edits.extend(required_with_tags(branch).map(|required| (place, vec![("required", required)])));
        }
        edits.extend(named_keys(schema, root).map(|keywords| (place.clone(), keywords)));
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match value {
                Value::Object(named) if HOLD_NAMED_SCHEMAS.contains(&keyword.as_str()) => {
                    let escaped = |name: &str| name.replace('~', "~0").replace('/', "~1");
                    places.extend(named.iter().map(|(name, it)| (format!("{place}/{keyword}/{}", escaped(name)), it)));
                }
                _ if !HOLD_SCHEMAS.contains(&keyword.as_str()) => {}
                Value::Array(listed) => {
                    places.extend(
                        listed.iter().enumerate().map(|(index, it)| (format!("{place}/{keyword}/{index}"), it)),
                    );
                }
                _ => places.push((format!("{place}/{keyword}"), value)),
            }
        }
    }
    let is_unchanged = edits.is_empty();
    for (place, keywords) in edits {
        if let Some(schema) = root.pointer_mut(&place).and_then(Value::as_object_mut) {
            schema.extend(keywords.into_iter().map(|(keyword, value)| (keyword.into(), value)));
        }
    }
    is_unchanged
}

fn referred<'a>(schema: &Value, root: &'a Value) -> Option<(String, &'a Value)> {
    let place = schema["$ref"].as_str()?.strip_prefix('#')?;
    Some((place.into(), root.pointer(place)?))
}

/// A branch's `required`, if that lacks some of its constant properties. pydantic's have defaults, and so are optional.
fn required_with_tags(branch: &Value) -> Option<Value> {
    let required = branch["required"].as_array().map_or(&[][..], Vec::as_slice);
    let tags = branch["properties"].as_object()?.iter().filter(|(_, schema)| schema.get("const").is_some());
    let missing = Vec::from_iter(tags.map(|(name, _)| json!(name)).filter(|name| !required.contains(name)));
    (!missing.is_empty()).then(|| [required, &missing].concat().into())
}

/// What a map's `propertyNames` says, in keywords that a grammar can enforce.
fn named_keys(map: &Value, root: &Value) -> Option<Vec<(&'static str, Value)>> {
    let names =
        map.get("propertyNames").filter(|_| map.get("properties").or(map.get("patternProperties")).is_none())?;
    let names = referred(names, root).map_or(names, |(_, names)| names);
    let (keyword, keys) = match (names["enum"].as_array(), names["pattern"].as_str()) {
        (Some(listed), _) => ("properties", listed.iter().filter_map(Value::as_str).collect()),
        (None, pattern) => ("patternProperties", vec![pattern?]),
    };
    let value = map.get("additionalProperties").unwrap_or(&Value::Bool(true));
    let named = Value::from_iter(keys.into_iter().map(|key| (key, value.clone())));
    Some(vec![(keyword, named), ("additionalProperties", false.into())])
}
