//! The JSON types that a tool's schema allows each of its arguments.

use std::ops::BitOr;

use serde_json::Value;

/// The most schemas that are visited for one argument. References may form a cycle.
const MAX_VISITS: usize = 64;

/// A set of JSON types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Types(u8);

impl Types {
    const NONE: Self = Self(0);
    pub(super) const STRING: Self = Self(1);
    pub(super) const NUMBER: Self = Self(2);
    pub(super) const BOOLEAN: Self = Self(4);
    pub(super) const NULL: Self = Self(8);
    pub(super) const ARRAY: Self = Self(16);
    pub(super) const OBJECT: Self = Self(32);
    pub(super) const ANY: Self = Self(63);
    pub(super) const NOT_STRING: Self = Self(62);

    pub(super) fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn named(name: &Value) -> Self {
        match name.as_str() {
            Some("string") => Self::STRING,
            Some("number" | "integer") => Self::NUMBER,
            Some("boolean") => Self::BOOLEAN,
            Some("null") => Self::NULL,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => Self::NONE,
        }
    }

    fn of_value(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::STRING,
            Value::Number(_) => Self::NUMBER,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Null => Self::NULL,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Those that `schema` mentions.
    fn mentioned(schema: &Value, root: &Value, visits: &mut usize) -> Self {
        *visits += 1;
        let list = |keyword| schema[keyword].as_array().into_iter().flatten();
        let named = list("type").chain(schema.get("type")).map(Self::named);
        let listed = list("enum").chain(schema.get("const")).take(MAX_VISITS).map(Self::of_value);
        let nullable = (schema["nullable"] == true).then_some(Self::NULL);
        let mut types = named.take(MAX_VISITS).chain(listed).chain(nullable).fold(Self::NONE, BitOr::bitor);
        for inner in referred(schema, root).into_iter().chain(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list)) {
            if *visits >= MAX_VISITS {
                break;
            }
            types = types | Self::mentioned(inner, root, visits);
        }
        types
    }

    fn of_schema(schema: &Value, root: &Value) -> Self {
        Some(Self::mentioned(schema, root, &mut 0)).filter(|&types| types != Self::NONE).unwrap_or(Self::ANY)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

fn referred<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// What the parser needs to know of a tool.
pub(crate) struct Signature {
    pub name: String,
    properties: Vec<(String, Types)>,
    others: Types,
}

impl Signature {
    /// `parameters` is the tool's JSON schema.
    pub(crate) fn new(name: &str, parameters: &Value) -> Self {
        let object = referred(parameters, parameters).unwrap_or(parameters);
        let types = |schema| Types::of_schema(schema, parameters);
        let parts = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| object[keyword].as_array()).flatten();
        let objects =
            [object].into_iter().chain(parts.take(MAX_VISITS).map(|it| referred(it, parameters).unwrap_or(it)));
        let properties = objects.filter_map(|object| object["properties"].as_object()).flatten();
        let others = object.get("additionalProperties").filter(|&schema| schema != false);
        Self {
            name: name.into(),
            properties: properties.map(|(key, schema)| (key.clone(), types(schema))).collect(),
            others: others.map_or(Types::STRING, types),
        }
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.properties.iter().any(|(known, _)| known == key)
    }

    pub(super) fn types_of(&self, key: &str) -> Types {
        self.properties.iter().find(|(known, _)| known == key).map_or(self.others, |&(_, types)| types)
    }

    /// The bytes that it holds.
    pub(crate) fn size(&self) -> usize {
        let properties = self.properties.iter().map(|property| size_of_val(property) + property.0.len());
        size_of::<Self>() + self.name.len() + properties.sum::<usize>()
    }
}
