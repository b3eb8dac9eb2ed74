//! The `tojson` filter as transformers defines it: Python's `json.dumps`, with nothing escaped for HTML.

use std::io;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::Serializer;
use serde_json::ser::{Formatter, PrettyFormatter};

const MAX_INDENT: usize = 16;

/// One line, with these after each item and after each key.
struct Separated(String, String);

impl Formatter for Separated {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { self.0.as_bytes() })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.1.as_bytes())
    }
}

pub(crate) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let (indent, ensure_ascii) =
        (options.get::<Option<usize>>("indent")?, options.get::<Option<bool>>("ensure_ascii")?);
    let separators = match options.get::<Option<Value>>("separators")? {
        Some(pair) => Separated(pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => Separated(", ".into(), ": ".into()),
    };
    let failed = |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    let mut value = serde_json::to_value(value).map_err(failed)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let mut bytes = Vec::new();
    let written = match indent.map(|width| vec![b' '; width.min(MAX_INDENT)]) {
        Some(spaces) => {
            value.serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(&spaces)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, separators)),
    };
    written.map_err(failed)?;
    let json = crate::floats::respell(&String::from_utf8_lossy(&bytes));
    if ensure_ascii != Some(true) {
        return Ok(json);
    }
    let escape = |unit: u16| {
        u8::try_from(unit).ok().filter(u8::is_ascii).map_or(format!("\\u{unit:04x}"), |byte| char::from(byte).into())
    };
    Ok(json.encode_utf16().map(escape).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_writes_what_python_writes() {
        let mut environment = minijinja::Environment::new();
        environment.add_filter("tojson", super::tojson);
        let render = |filter| {
            environment.render_str(&format!("{{{{ {{'b': [1, \"<'é🙂\"], 'a': none}} | {filter} }}}}"), ()).unwrap()
        };
        assert_eq!(render("tojson"), r#"{"b": [1, "<'é🙂"], "a": null}"#);
        assert_eq!(render("tojson(ensure_ascii=true)"), r#"{"b": [1, "<'\u00e9\ud83d\ude42"], "a": null}"#);
        assert_eq!(render("tojson(sort_keys=true, separators=(',', ':'))"), r#"{"a":null,"b":[1,"<'é🙂"]}"#);
        assert_eq!(render("tojson(indent=1)"), "{\n \"b\": [\n  1,\n  \"<'é🙂\"\n ],\n \"a\": null\n}");
    }
}
