//! Floats as Python spells them: `1e-05` and `1e+21`, where Rust has `0.00001` or `1e21`.

use minijinja::Value;

/// Python's `str`. The library already quotes the strings within a list or a map as Python does.
pub(crate) fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| respell(&value.to_string()), Into::into)
}

/// `text` is JSON, or a Python literal.
pub(crate) fn respell(text: &str) -> String {
    let (mut respelt, mut rest) = (String::with_capacity(text.len()), text);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' | '\'' => quoted_length(rest, first),
            '0'..='9' => rest.find(|it| !matches!(it, '0'..='9' | '.' | 'e' | '+' | '-')).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (token, after) = rest.split_at(length);
        match token.contains(['.', 'e']).then(|| token.parse::<f64>()) {
            Some(Ok(float)) => respelt += &spell(float),
            _ => respelt += token,
        }
        rest = after;
    }
    respelt
}

fn quoted_length(text: &str, quote: char) -> usize {
    let mut is_escaped = false;
    let is_end = |character| {
        let was_escaped = is_escaped;
        is_escaped = !was_escaped && character == '\\';
        !was_escaped && character == quote
    };
    text[1..].find(is_end).map_or(text.len(), |inside| inside + 2)
}

/// Rust's `Debug` turns to an exponent just where Python does.
fn spell(float: f64) -> String {
    let text = format!("{float:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map(|(digits, exponent)| format!("{digits}e{exponent:+03}")).unwrap_or(text)
}
