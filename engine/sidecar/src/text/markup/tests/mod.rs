mod calls;
mod reasoning;
mod round_trips;

use serde_json::json;

use super::formats::REASONING_FORMATS;
use super::*;

fn reasoning_format(opening: &str, is_wrapped: bool) -> &'static ReasoningFormat {
    let is_it = |it: &&ReasoningFormat| it.opening == opening && matches!(it.layout, Layout::Wrapped(_)) == is_wrapped;
    REASONING_FORMATS.iter().find(is_it).unwrap()
}

/// The tools `f` and `g`. The names of `f`'s arguments say their types.
fn calls_in(format: &str) -> Calls {
    let properties = json!({
        "text": {"type": "string"}, "int": {"type": "integer"}, "flag": {"type": "boolean"}, "list": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "either": {"type": ["string", "number"]},
        "object": {"$ref": "#/$defs/object"}, "level": {"enum": [1, 2]}, "any": {}, "cycle": {"$ref": "#/$defs/cycle"},
    });
    let cycle = json!({"anyOf": [{"$ref": "#/$defs/cycle"}, {"$ref": "#/$defs/cycle"}]});
    let schema = json!({"properties": properties, "allOf": [{"properties": {"inherited": {"type": "integer"}}}], "$defs": {"object": {"type": "object"}, "cycle": cycle}});
    let tools = [Signature::new("f", &schema), Signature::new("g", &json!({}))].into();
    Calls { format: CALL_FORMATS.iter().find(|it| it.name == format).unwrap(), tools, most: usize::MAX }
}

/// The reasoning, the text, and each call as `name(arguments)`.
fn parts(splitter: Splitter, output: &str, finish: FinishReason) -> [String; 3] {
    let whole = splitter.split_all(output.split_inclusive(|_| true), finish);
    let calls = whole.calls.into_iter().map(|call| format!("{}({})", call.name.unwrap(), call.arguments));
    [whole.reasoning, whole.text, calls.collect()]
}
