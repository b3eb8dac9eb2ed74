//! What no grammar can enforce is checked on the finished output.

use plimsoll_tests::models::{TIED, merged, tiny};
use plimsoll_tests::server::{COMPLETIONS, Server};
use serde_json::{Value, json};

use crate::text;

#[test]
fn output_that_misses_its_schema_is_an_error_and_any_other_is_served() {
    let server = Server::serve(&tiny(TIED), "");
    let schema = json!({"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": true});
    let request = json!({"prompt": "a", "max_tokens": 200, "temperature": 9, "structured_outputs": {"json": schema}});
    let statuses = Vec::from_iter((0..12).map(|seed| {
        let (status, body) = server.post(COMPLETIONS, &merged(request.clone(), &json!({"seed": seed})));
        if status == 200 {
            let list: Value = text(&body["choices"][0]["text"]).parse().unwrap();
            assert_ne!(list[0], list[1]);
        } else {
            let error = &body["error"];
            assert!(error["type"] == "schema_mismatch" && text(&error["message"]).contains("/uniqueItems"), "{body}");
        }
        status
    }));
    assert!(statuses.contains(&200) && statuses.contains(&422), "{statuses:?}");
    assert_eq!(server.complete(&merged(request, &json!({"max_tokens": 1})))["finish_reason"], "length");
}
