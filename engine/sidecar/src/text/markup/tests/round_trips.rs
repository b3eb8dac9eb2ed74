use plimsoll_text::{ChatOptions, ChatTemplate, Message, Turn};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::*;

const THINK: &str = "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}";
const GEMMA_VALUE: &str = "{% macro write(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}\
    {% for k in v %}{{ k }}:{{ write(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[\
    {% for it in v %}{{ write(it) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}";

/// A format's name, and how a template writes a turn's reasoning and text, and then a call. `PAIRS` opens a loop over
/// the call's arguments, `k` and `v`.
const FAMILIES: [[&str; 3]; 12] = [
    ["Hermes", THINK, "<tool_call>\n{{ f | tojson }}\n</tool_call>"],
    [
        "Qwen XML",
        THINK,
        "<tool_call>\n<function={{ f.name }}>PAIRS<parameter={{ k }}>\nVALUE{{ '\n' }}</parameter>{% endfor %}</function></tool_call>",
    ],
    [
        "Mistral",
        "{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
        "{{ raise_exception('id') if call.id | length != 9 }}[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    ],
    ["Granite", THINK, "<|tool_call|>[{{ f | tojson }}]"],
    [
        "MiniMax",
        THINK,
        "<minimax:tool_call>\n<invoke name=\"{{ f.name }}\">PAIRS<parameter name=\"{{ k }}\">VALUE</parameter>{% endfor %}</invoke></minimax:tool_call>",
    ],
    [
        "DeepSeek V3",
        THINK,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments + '<｜tool▁call▁end｜>' }}",
    ],
    [
        "DeepSeek V3",
        THINK,
        "{% if m.content is none %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>{% endif %}",
    ],
    [
        "DeepSeek DSML",
        THINK,
        "<｜DSML｜tool_calls><｜DSML｜invoke name=\"{{ f.name }}\">PAIRS<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">VALUE</｜DSML｜parameter>{% endfor %}</｜DSML｜invoke></｜DSML｜tool_calls>",
    ],
    [
        "GLM",
        THINK,
        "<tool_call>{{ f.name }}PAIRS<arg_key>{{ k }}</arg_key>\n<arg_value>VALUE</arg_value>{% endfor %}</tool_call>",
    ],
    [
        "Gemma 4",
        "<|channel>thought\n{{ m.reasoning_content }}<channel|>",
        "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>",
    ],
    [
        "Harmony",
        "{{ raise_exception('both') if m.thinking and m.content and m.tool_calls }}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>",
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>",
    ],
    ["Llama 3", THINK, "{{ raise_exception('one call') if not loop.first }}{{ f | tojson }}"],
];

fn template(prelude: &str, text: &str, call: &str) -> ChatTemplate {
    let call = call.replace("PAIRS", "{% for k, v in f.arguments | items %}");
    let call = call.replace("VALUE", "{{ v if v is string else v | tojson }}");
    let text = text.replace("{{ m.content }}", "{{ m.content or '' }}");
    ChatTemplate::new(&format!(
        "{GEMMA_VALUE}{prelude}{{% for m in messages %}}{{{{ m.role }}}}:{{% if m.role == 'assistant' %}}{text}\
         {{% for call in m.tool_calls %}}{{% set f = call.function %}}{call}{{% endfor %}}\
         {{% else %}}{{{{ m.content }}}}{{% endif %}};{{% endfor %}}{{{{ 'assistant:' if add_generation_prompt }}}}"
    ))
}

fn families() -> Vec<(ChatTemplate, ChatFormat)> {
    let templates = FAMILIES.iter().map(|[_, text, call]| template("", text, call));
    templates.map(|template| (ChatFormat::of(&template), template)).map(|(format, it)| (it, format)).collect()
}

fn answer(content: &str, reasoning: &str, calls: &[Value]) -> Message {
    let call =
        |(index, arguments): (usize, &Value)| tool_call(Some(format!("a-{index}")), "f".into(), arguments.clone());
    Message {
        role: "assistant".into(),
        content: content.into(),
        reasoning_content: Some(reasoning.into()),
        tool_calls: calls.iter().enumerate().map(call).collect(),
        ..Message::default()
    }
}

fn written((template, format): &(ChatTemplate, ChatFormat), messages: Vec<Message>) -> String {
    let options = ChatOptions { turn: Turn::Unopened, ..ChatOptions::default() };
    template.render(&format.replay(messages), &options).unwrap()
}

#[test]
fn each_format_is_recognized_by_what_its_template_writes() {
    let found: Vec<_> = families().iter().map(|(_, it)| (it.calls.map(|it| it.name), it.reasoning.is_some())).collect();
    assert_eq!(found, FAMILIES.map(|[name, ..]| (Some(name), true)));
    assert!(CALL_FORMATS.iter().all(|format| FAMILIES.iter().any(|[name, ..]| *name == format.name)));
}

#[test]
fn markers_in_a_templates_source_or_in_another_format_prove_nothing() {
    let mentions = "{# tools <tool_call> [TOOL_CALLS] ipython <think> </think> #}";
    for call in [
        "",
        "<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
        "<tool_calls>[{{ f | tojson }}]</tool_calls>",
        "<tool_call>{{ f.name }}({{ f.arguments | tojson }})</tool_call>",
        "<tool_call>{\"name\": \"{{ f.name }}\", \"arguments\": {}}</tool_call>",
    ] {
        let format = ChatFormat::of(&template(mentions, "{{ m.content }}", call));
        assert!(format.calls.is_none() && format.reasoning.is_none(), "{call}");
    }
}

#[test]
fn a_template_that_writes_no_reasoning_shows_its_marker_or_strips_it() {
    for (prelude, text, is_wrapped) in [
        ("{{ 'Use <think>.' if enable_thinking }}", "{{ m.content }}", false),
        ("{{ '<think></think>' if not enable_thinking }}", "{{ m.content }}", false),
        ("", "<think></think>{{ m.content }}", false),
        ("", "{{ m.content.split('</think>')[-1] }}", false),
        ("{{ '<think> <response> </response>' if thinking and not tools }}", "{{ m.content }}", true),
    ] {
        let format = ChatFormat::of(&template(prelude, text, "")).reasoning.unwrap();
        assert!(std::ptr::eq(format, reasoning_format("<think>", is_wrapped)), "{prelude}{text}");
    }
}

#[test]
fn a_template_that_asks_for_calls_and_drops_them_gets_them_as_content() {
    let template = template("{{ 'Say <|tool_call|> and JSON. ' if tools }}", "{{ m.content }}", "");
    let format = ChatFormat::of(&template);
    assert_eq!(
        written(&(template, format), vec![answer("So", "", &[json!({"a": 1}), json!({})])]),
        r#"assistant:So<|tool_call|>[{"name":"f","arguments":{"a":1}}, {"name":"f","arguments":{}}];"#
    );
}

#[test]
fn any_answer_can_be_sent_back() {
    let result = |id: &str| Message {
        role: "tool".into(),
        content: id.into(),
        tool_call_id: Some(id.into()),
        ..Message::default()
    };
    let chat =
        vec![answer("So", "hm", &[json!({"text": "first"}), json!({"text": "second"})]), result("a-1"), result("a-0")];
    for (family, [name, _, call]) in families().iter().zip(FAMILIES).filter(|(_, it)| !it[2].contains("is none")) {
        let prompt = written(family, chat.clone());
        let one_each = ["hm", "first", "a-0", "second", "a-1"];
        let order = if call.contains("one call") { one_each } else { ["hm", "first", "second", "a-1", "a-0"] };
        assert!(order.map(|word| prompt.find(word).unwrap()).is_sorted(), "{name}: {prompt}");
    }
}

fn config() -> ProptestConfig {
    ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// `text` in pieces that end at `cuts`.
fn cut<'a>(text: &'a str, cuts: &[Index]) -> Vec<&'a str> {
    let mut ends: Vec<_> = cuts.iter().map(|cut| text.floor_char_boundary(cut.index(text.len() + 1))).collect();
    ends.extend([0, text.len()]);
    ends.sort_unstable();
    ends.windows(2).map(|ends| &text[ends[0]..ends[1]]).collect()
}

/// What the model would have written, and the parser for it.
fn output(family: &(ChatTemplate, ChatFormat), reasoning: &str, arguments: &Value) -> (String, Splitter) {
    let turn = written(family, vec![answer("", reasoning, std::slice::from_ref(arguments))]);
    let calls = calls_in(family.1.calls.unwrap().name);
    (turn["assistant:".len()..turn.len() - 1].into(), Splitter::new(family.1.reasoning, Thinking::Perhaps, Some(calls)))
}

#[test]
fn any_arguments_come_back_wherever_the_output_is_cut() {
    let families = families();
    let pieces = [
        "a",
        "1",
        "null",
        " ",
        "\n",
        "\"",
        "\\",
        "{",
        "}",
        "[",
        ",",
        ":",
        "<",
        ">",
        "é🙂",
        "</parameter>x",
        "<tool_call>",
    ];
    let texts = || vec(select(pieces.to_vec()), 0..6).prop_map(|pieces| pieces.concat());
    proptest!(config(), |(text in texts(), inner in texts(), int: i64, flag: bool, cuts in vec(any::<Index>(), 0..20))| {
        let arguments = json!({"int": int, "text": text, "flag": flag, "list": [inner, {"a": null}, [1.5]]});
        for family in &families {
            let (output, splitter) = output(family, "a < b", &arguments);
            let whole = splitter.split_all(cut(&output, &cuts), FinishReason::Eos(0));
            prop_assert_eq!((&*whole.reasoning, &*whole.text, whole.calls.len()), ("a < b", "", 1), "{}", output);
            prop_assert_eq!(&whole.calls[0].arguments.parse::<Value>().unwrap(), &arguments, "{}", output);
        }
    });
}

#[test]
fn an_output_that_is_cut_off_loses_no_text() {
    for family in &families() {
        let (output, splitter) = output(family, "ж ж", &json!({"text": "жж", "list": ["ж"], "ж": "ж", "int": "ж"}));
        for end in (0..output.len()).filter(|&end| output.is_char_boundary(end)) {
            let kept = parts(splitter.clone(), &output[..end], FinishReason::Length).concat();
            assert_eq!(kept.matches('ж').count(), output[..end].matches('ж').count(), "{}", &output[..end]);
        }
    }
}

#[test]
fn malformed_output_is_split_alike_wherever_it_is_cut() {
    let arguments = json!({"a": "x", "b": [1, true]});
    let outputs: Vec<_> = families().iter().map(|family| output(family, "hm", &arguments).0).collect();
    proptest!(ProptestConfig { cases: 500, ..config() }, |(output in select(outputs), holes in vec(any::<Index>(), 0..7), cuts in vec(any::<Index>(), 0..20))| {
        let text: String = cut(&output, &holes).into_iter().step_by(2).collect();
        Splitter::assert_consistent(&text, &cut(&text, &cuts));
    });
}

/// Prints what each template in the folder `TEMPLATES` is recognized as.
#[test]
#[ignore = "needs a folder of chat templates in TEMPLATES"]
fn published_templates_take_back_the_calls_that_they_are_recognized_by() {
    const TOKENS: &str = "{% set bos_token, eos_token = '<s>', '</s>' %}";
    let mut files: Vec<_> = std::fs::read_dir(std::env::var("TEMPLATES").unwrap()).unwrap().flatten().collect();
    files.sort_by_key(|file| file.path());
    let plain = |role: &str| Message { role: role.into(), content: "Hi".into(), ..Message::default() };
    let result = |id: &str| Message { tool_call_id: Some(id.into()), ..plain("tool") };
    for file in files {
        let template = ChatTemplate::new(&(TOKENS.to_owned() + &std::fs::read_to_string(file.path()).unwrap()));
        let format = ChatFormat::of(&template);
        let (calls, reasoning) = (format.calls.map(|it| it.name), format.reasoning.map(|it| it.opening));
        println!(
            "{} | {} | {} | {:?}",
            file.file_name().display(),
            calls.unwrap_or("-"),
            reasoning.unwrap_or("-"),
            format.replay
        );
        if calls.is_some() {
            let calls = answer("", "hm", &[json!({"text": "Leith"}), json!({"text": "Oban"})]);
            let chat = format.replay(vec![plain("user"), calls, result("a-0"), result("a-1")]);
            let tools = &[
                json!({"type": "function", "function": {"name": "f", "description": "d", "parameters": {"properties": {}}}}),
            ];
            let prompt = template.render(&chat, &ChatOptions { tools, ..ChatOptions::default() }).unwrap();
            assert!(prompt.contains("Leith") && prompt.contains("Oban"), "{prompt}");
        }
    }
}
