use std::path::Path;

use plimsoll_checkpoint::{ModelConfig, Tokenizer};
use plimsoll_scheduler::Mask;

use super::*;
use crate::vocabulary::Vocabulary;

const ID: RequestId = RequestId(1);

fn matchers(vocabulary: &Vocabulary) -> Matchers {
    Matchers::new(&vocabulary.load().unwrap()).unwrap()
}

/// Whether each byte of `text` is allowed in turn, and then its end.
fn accepts(constraint: &Constraint, text: &str) -> bool {
    let mut matchers = matchers(&Vocabulary::Bytes);
    let mut allowed = matchers.run(Job::Open(ID, constraint.clone(), Vec::new())).unwrap().unwrap();
    for token in text.bytes().map(TokenId::from) {
        if !Mask(allowed.0).contains(token) {
            return false;
        }
        allowed = matchers.run(Job::Advance(ID, token)).unwrap().unwrap();
    }
    allowed.1
}

fn assert_language(constraint: &Constraint, accepted: &[&str], refused: &[&str]) {
    accepted.iter().for_each(|text| assert!(accepts(constraint, text), "{constraint:?} refuses {text:?}"));
    refused.iter().for_each(|text| assert!(!accepts(constraint, text), "{constraint:?} accepts {text:?}"));
}

#[test]
fn a_choice_is_plain_text_and_may_be_empty_or_the_start_of_another() {
    let choices = ["a", "a.b", "", "x|y", "/\\\"\n", "né 🙂", "\\d"];
    assert_language(&Constraint::Choice(choices.map(String::from).into()), &choices, &["aab", "a.", "x", "7", "né"]);
}

#[test]
fn a_regex_matches_the_whole_text() {
    let date = Constraint::Regex(r"\d{2}/[\d-]+".into());
    assert_language(&date, &["12/3-4"], &["12/", " 12/3", "12/3 ", "١٢/3"]);
    assert_language(&Constraint::Regex("^(yes|no)$".into()), &["yes", "no"], &["", "yesno"]);
}

#[test]
fn json_follows_its_schema_and_has_bounded_whitespace() {
    let tree = r##"{"$ref": "#/$defs/node", "$defs": {"node": {
        "type": "object", "required": ["n"], "additionalProperties": false,
        "properties": {"n": {"type": "integer", "maximum": 9}, "next": {"$ref": "#/$defs/node"}}}}}"##;
    let endless = format!("{{{}\"n\":1}}", " ".repeat(25));
    assert_language(
        &Constraint::JsonSchema(tree.into()),
        &[r#"{"n":1}"#, "{\n  \"n\": -3, \"next\": {\"n\": 9}\n}"],
        &["{}", r#"{"n":10}"#, r#"{"n":1,"m":2}"#, r#"{"n":1"#, &endless],
    );
    assert_language(&Constraint::JsonObject, &["{}", r#"{"a":[1,null,"é"]}"#], &["[]", "1", "{a:1}"]);
    assert_language(&Constraint::JsonSchema("true".into()), &["[]", "1"], &["x"]);
}

#[test]
fn a_grammar_can_hold_a_schema() {
    let call = Constraint::Lark(r#"start: "<call>" %json {"type": "boolean"} "</call>""#.into());
    assert_language(&call, &["<call>true</call>"], &["<call>1</call>", "<call>true"]);
}

#[test]
fn a_bad_constraint_gets_a_short_message_that_names_the_cause() {
    let schema = |text: &str| Constraint::JsonSchema(text.into());
    for (constraint, cause) in [
        (schema("{"), "it is not JSON"),
        (schema("[]"), "must be an object"),
        (schema(r#"{"type": "text"}"#), "text"),
        (schema(r#"{"type": "array", "uniqueItems": true}"#), "uniqueItems"),
        (schema(r#"{"type": "integer", "minimum": 2, "maximum": 1}"#), "Unsatisfiable"),
        (schema(r#"{"$ref": "other.json"}"#), "other.json"),
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::Regex("a(?=b)".into()), "look-around"),
        (Constraint::Lark(format!("start: missing {}", "\"a\" ".repeat(500))), "missing"),
    ] {
        let message = matchers(&Vocabulary::Bytes).run(Job::Open(ID, constraint, Vec::new())).unwrap().unwrap_err();
        assert!(message.contains(cause) && message.len() <= MAX_MESSAGE && !message.contains('\n'), "{message}");
    }
}

#[test]
fn in_each_kind_of_tokenizer_a_mask_has_exactly_the_tokens_whose_text_fits() {
    const TEXT: &str = " the né 🙂<s></s>";
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny");
    let checkpoints = ["llama3-rope-bf16", "wide-heads-f16"].map(|name| {
        let folder = tiny.join(name);
        let padded = ModelConfig::read(&folder).unwrap().shape.vocab + 40;
        (Tokenizer::read(&folder).unwrap(), padded, Vocabulary::Checkpoint(folder, padded))
    });
    let stand_in = (Tokenizer::stand_in(320).unwrap(), 320, Vocabulary::StandIn(320));
    for (tokenizer, size, vocabulary) in checkpoints.into_iter().chain([stand_in]) {
        let (mut matchers, mut rest, mut output) = (matchers(&vocabulary), TEXT.as_bytes(), Vec::new());
        loop {
            // Opened afresh at each token, as a resumed request is.
            let open = Job::Open(ID, Constraint::Choice(vec![TEXT.into()]), output.clone());
            let (words, may_end) = matchers.run(open).unwrap().unwrap();
            let text = |token| Some(tokenizer.bytes_of(token)).filter(|_| !tokenizer.is_special(token));
            let fits = |&token: &TokenId| text(token).is_some_and(|text| !text.is_empty() && rest.starts_with(&text));
            let fitting: Vec<TokenId> = (0..size as TokenId).filter(fits).collect();
            assert_eq!((Mask(words), may_end), (Mask::of(size, fitting.clone()), rest.is_empty()), "{vocabulary:?}");
            let Some(&token) = fitting.last() else { break };
            rest = &rest[tokenizer.bytes_of(token).len()..];
            output.push(token);
        }
        assert!(rest.is_empty());
    }
}
