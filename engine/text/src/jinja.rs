//! Jinja as transformers sets it up.

use jiff::Timestamp;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use crate::floats::text_of;

pub(crate) const NAME: &str = "chat template";
/// The most instructions in one rendering: enough for many thousands of messages, and an end to any loop.
const FUEL: u64 = 5_000_000;
const MAX_INDENT: usize = 64;

/// An environment whose one template is [`NAME`].
pub(crate) fn compile(source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    // Debug output would copy the user's messages into errors.
    environment.set_debug(false);
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", crate::tojson::tojson);
    environment.set_formatter(|output, _, value| match value.as_str() {
        Some(text) => Ok(output.write_str(text)?),
        None => Ok(output.write_str(&text_of(value))?),
    });
    environment
        .add_filter("string", |value: Value| if value.as_str().is_some() { value } else { text_of(&value).into() });
    environment.add_filter("indent", indent);
    // Templates ask this of `tools`, which is none in a chat that has none.
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    // Jinja reads every kind of line ending as "\n".
    environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n")))?;
    Ok(environment)
}

/// `strftime_now`, stopped at `now` so that all renderings of one chat agree.
pub(crate) fn strftime_at(now: Timestamp) -> Value {
    Value::from_function(move |format: &str| {
        jiff::fmt::strtime::format(format, &now.to_zoned(jiff::tz::TimeZone::UTC))
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    })
}

/// The library's own drops a last line break.
fn indent(
    text: &Value,
    width: Option<usize>,
    first: Option<bool>,
    blank: Option<bool>,
    named: Kwargs,
) -> Result<String, Error> {
    let margin = " ".repeat(width.or(named.get("width")?).unwrap_or(4).min(MAX_INDENT));
    let (first, blank) = (first.or(named.get("first")?) == Some(true), blank.or(named.get("blank")?) == Some(true));
    named.assert_all_used()?;
    let mut indented = String::new();
    for (index, line) in (text_of(text) + "\n").lines().enumerate() {
        let has_margin = if index == 0 { first } else { blank || !line.is_empty() };
        indented.extend([if index == 0 { "" } else { "\n" }, if has_margin { &margin } else { "" }, line]);
    }
    Ok(indented)
}

/// `{% generation %}` marks the assistant's words for training. An `if true` has the same effect on white space.
fn without_generation_tags(source: &str) -> String {
    let blocks = source.split("{%").enumerate().map(|(index, block)| {
        let tag = block.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some(tag @ "generation") => block.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => block.replacen(tag, "endif", 1),
            _ => block.into(),
        }
    });
    blocks.collect::<Vec<_>>().join("{%")
}

/// The string methods that templates use and the library lacks, and then the library's.
fn python_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    let list = |parts: &[&str]| parts.iter().copied().map(Value::from).collect::<Value>();
    Ok(match (value.as_str(), method) {
        (Some(text), "removeprefix") => text.strip_prefix(part()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(part()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let part = part()?;
            list(&text.split_once(part).map_or([text, "", ""], |(before, after)| [before, part, after]))
        }
        (Some(text), "rpartition") => {
            let part = part()?;
            list(&text.rsplit_once(part).map_or(["", "", text], |(before, after)| [before, part, after]))
        }
        (Some(text), "rsplit") => {
            let (separator, most): (&str, Option<usize>) = from_args(arguments)?;
            let parts: Vec<_> =
                text.rsplitn(most.map_or(usize::MAX, |most| most.saturating_add(1)), separator).collect();
            parts.into_iter().rev().map(Value::from).collect()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_renders_what_jinja2_does() {
        for (source, wanted) in [
            ("{% for it in [none, 1, [], {}, 'a'] %}{{ 1 if it is iterable else 0 }}{% endfor %}", "00111"),
            (r"{{ 'a\n' | indent(2) }}b {{ 0.00001 | tojson }}", "a\nb 1e-05"),
            (r"{{ 'a\n\nb' | indent(1, true) }}|{{ 'a\n\nb' | indent(blank=true, width=1) }}", " a\n\n b|a\n \n b"),
            (
                "{{ 1e21 }} {{ -0.00001 | string }} {{ 0.0001 }} {{ 2.0 }} {{ 10 }} {{ '0.00001' }}",
                "1e+21 -1e-05 0.0001 2.0 10 0.00001",
            ),
            (r#"{{ {'1.50': [1.5e-7, "it's 1.50", true, none]} }}"#, r#"{'1.50': [1.5e-07, "it's 1.50", True, None]}"#),
            (r#"{{ ['"1.50\\', 1e16] | tojson }}"#, r#"["\"1.50\\", 1e+16]"#),
        ] {
            assert_eq!(compile(source).unwrap().get_template(NAME).unwrap().render(()).unwrap(), wanted);
        }
    }
}
