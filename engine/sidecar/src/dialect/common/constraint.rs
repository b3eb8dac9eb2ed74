//! Structured output, in each of its spellings.

use plimsoll_protocol::Constraint;

use super::{Fields, decode};
use crate::error::ApiError;
use crate::request::Structure;

/// How a parameter's value gives a constraint.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// A JSON schema, or a string that holds one.
    Schema,
    /// True, for any JSON object.
    AnyObject,
    Regex,
    Choice,
    Grammar,
}

impl Fields<'_> {
    /// The constraint in the field `name`. Errors call it `parameter`.
    pub(crate) fn structure(&self, name: &str, form: Form, parameter: &str) -> Result<Option<Structure>, ApiError> {
        let Some(json) = self.raw(name) else { return Ok(None) };
        if json.len() > Constraint::MAX_BYTES {
            let problem = format!("{parameter} has {} bytes, but the limit is {}", json.len(), Constraint::MAX_BYTES);
            return Err(ApiError::invalid(parameter, problem));
        }
        let constraint = match form {
            Form::Schema if json.starts_with('"') => Constraint::JsonSchema(decode(parameter, json)?),
            Form::Schema => Constraint::JsonSchema(json.into()),
            Form::AnyObject if decode(parameter, json)? => Constraint::JsonObject,
            Form::AnyObject => return Ok(None),
            Form::Regex => Constraint::Regex(decode(parameter, json)?),
            Form::Choice => Constraint::Choice(decode(parameter, json)?),
            Form::Grammar => Constraint::Lark(decode(parameter, json)?),
        };
        Ok(Some(Structure { parameter: parameter.into(), constraint }))
    }

    /// The constraint in an object with a `type`: OpenAI's `response_format`, or TGI's `grammar`.
    pub(crate) fn typed_structure(&self, name: &str) -> Result<Option<Structure>, ApiError> {
        if self.raw(name).is_none() {
            return Ok(None);
        }
        let format = self.object(name)?;
        let (holder, field, form) = match format.get::<String>("type")?.as_deref() {
            Some("text") => return Ok(None),
            // TGI's own spellings have a `value`.
            Some("json" | "json_object") if format.raw("value").is_some() => (format, "value", Form::Schema),
            Some("regex") => (format, "value", Form::Regex),
            Some("json_object") => {
                return Ok(Some(Structure { parameter: name.into(), constraint: Constraint::JsonObject }));
            }
            // The agents' APIs have the schema beside the type.
            Some("json_schema") if format.raw("schema").is_some() => (format, "schema", Form::Schema),
            Some("json_schema") => (
                format.object(if format.raw("value").is_some() { "value" } else { "json_schema" })?,
                "schema",
                Form::Schema,
            ),
            _ => {
                let types = "text, json_object, json_schema, or with a value json or regex";
                return Err(ApiError::invalid(name, format!("the type of {name} must be {types}")));
            }
        };
        let missing = || ApiError::invalid(name, format!("{name} has no {field}"));
        holder.structure(field, form, name)?.ok_or_else(missing).map(Some)
    }
}

/// The one constraint that was given, if any was.
pub(crate) fn at_most_one(given: impl IntoIterator<Item = Option<Structure>>) -> Result<Option<Structure>, ApiError> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(Structure { parameter: first, .. }), Some(Structure { parameter: second, .. })) => {
            Err(ApiError::invalid(&second, format!("{first} and {second} both constrain the output: give only one")))
        }
        (only, _) => Ok(only),
    }
}
