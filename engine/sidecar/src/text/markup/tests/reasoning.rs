use super::*;
use crate::text::markup::pattern::MAX_HELD;

const EOS: FinishReason = FinishReason::Eos(0);

#[test]
fn reasoning_is_only_what_opens_the_answer() {
    for (thinking, output, reasoning, text) in [
        (Thinking::Perhaps, "\n<think>\na < b\n</think>\n\nSo </think> it is. ", "a < b", "So </think> it is. "),
        (Thinking::Perhaps, " I <think>", "", " I <think>"),
        (Thinking::Perhaps, "<thi", "", "<thi"),
        (Thinking::Now, "cut </thi", "cut </thi", ""),
        (Thinking::Now, "<think>\na</think>b", "a", "b"),
        (Thinking::Never, "<think>a</think>", "", "<think>a</think>"),
    ] {
        let splitter = Splitter::new(Some(reasoning_format("<think>", false)), thinking, None);
        assert_eq!(parts(splitter, output, EOS), [reasoning, text, ""]);
    }
}

#[test]
fn granite_wraps_its_answer() {
    let splitter = Splitter::new(Some(reasoning_format("<think>", true)), Thinking::Perhaps, None);
    assert_eq!(parts(splitter.clone(), "<think>a</think><response>b</response>", EOS), ["a", "b", ""]);
    assert_eq!(parts(splitter, "a <response>", EOS), ["", "a <response>", ""]);
}

#[test]
fn a_call_in_the_reasoning_counts_only_if_the_model_ends_there() {
    let splitter = Splitter::new(Some(reasoning_format("<think>", false)), Thinking::Now, Some(calls_in("Qwen XML")));
    let draft = "So:\n<tool_call><function=f></function></tool_call>";
    assert_eq!(parts(splitter.clone(), draft, EOS), ["So:", "", "f({})"]);
    assert_eq!(parts(splitter.clone(), draft, FinishReason::Length), [draft, "", ""]);
    for draft in [draft.to_owned(), draft.to_owned() + &"a".repeat(MAX_HELD - 50)] {
        let output = format!("{draft}\n</think><function=g></function>");
        assert_eq!(parts(splitter.clone(), &output, EOS), [&draft, "", "g({})"]);
    }
}

#[test]
fn harmony_sorts_messages_by_channel_and_recipient() {
    let harmony = |thinking, messages: &[&str]| {
        let format = reasoning_format("<|channel|>analysis<|message|>", false);
        let splitter = Splitter::new(Some(format), thinking, Some(calls_in("Harmony")));
        parts(splitter, &messages.join("<|end|><|start|>assistant"), EOS)
    };
    let [analysis, answer] = ["<|channel|>analysis<|message|>a", "<|channel|>final<|message|>b"];
    let preamble = "<|channel|>commentary<|message|>c";
    assert_eq!(harmony(Thinking::Perhaps, &[analysis, analysis, preamble, answer]), ["a\na", "c\nb", ""]);
    assert_eq!(harmony(Thinking::Never, &[analysis, answer]), ["", "a\nb", ""]);
    assert_eq!(harmony(Thinking::Perhaps, &[analysis, "<|channel|>fi"]), ["a", "", ""]);
    assert_eq!(harmony(Thinking::Perhaps, &["to a continued message<|return|>"]), ["", "to a continued message", ""]);
    assert_eq!(harmony(Thinking::Perhaps, &["<|channel|>no header"]), ["", "<|channel|>no header", ""]);
    for header in [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
        "<|channel|>commentary to=f",
        "<|channel|>analysis to=functions.f<|constrain|>json",
    ] {
        let call = format!("{header}<|message|>{{\"a\": 1}}<|call|>");
        assert_eq!(harmony(Thinking::Perhaps, &[&call]), ["", "", r#"f({"a": 1})"#]);
        assert_eq!(harmony(Thinking::Perhaps, &[analysis, preamble, &call]), ["a", "c", r#"f({"a": 1})"#]);
        let no_tools =
            Splitter::new(Some(reasoning_format("<|channel|>analysis<|message|>", false)), Thinking::Never, None);
        assert_eq!(parts(no_tools, &call, EOS), ["", r#"{"a": 1}"#, ""]);
    }
}
