//! A checkpoint that says the same words after any prompt, since no small real model calls tools or thinks.

use std::fs;

use crate::models::{TIED, copy_of, patch};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const HIDDEN: usize = 32;

/// Each of `words` is a token, and those in `special` are special ones. No word may come twice, or end the prompt.
///
/// Its layer does nothing. Word `k` has the embedding `k + 1`, any other token has 0, and embedding `k` predicts
/// word `k`.
pub fn checkpoint(template: &str, words: &[&str], special: &[&str]) -> TempDir {
    saying(template, words, special, words.len())
}

/// The same, but it says only the first `count`. The rest are tokens for the template.
pub fn saying(template: &str, words: &[&str], special: &[&str], count: usize) -> TempDir {
    with_scripts(template, &[&words[..count], &words[count..]], special)
}

/// Given tools, it reasons and calls `tide`. Given the result, or no tools, it answers in JSON.
pub fn agent() -> TempDir {
    let template = "{% for m in messages %}{{ m.role }}:\
        {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
        {% for call in m.tool_calls %}[TOOL_CALLS][{{ call.function | tojson }}]{% endfor %};{% endfor %}\
        {% if add_generation_prompt %}assistant:{{ '<answer>' if not tools or messages[-1].role == 'tool' }}{% endif %}";
    let (name, arguments) = (r#"[{"name": "tide""#, r#", "arguments": {"port":"#);
    let calling = ["<think>", "Tides", " turn.", "</think>", "[TOOL_CALLS]", name, arguments, r#" "Hull"}}]"#];
    with_scripts(template, &[&calling, &["<answer>", r#"{"port": "Hull","#, r#" "metres": 4}"#]], &["[TOOL_CALLS]"])
}

/// It says the first script, unless the prompt ends with the first word of another: then it says the rest of that.
fn with_scripts(template: &str, scripts: &[&[&str]], special: &[&str]) -> TempDir {
    let words = scripts.concat();
    let folder = copy_of(TIED);
    let file = |name| folder.path().join(name);
    let tokenizer = plimsoll_text::Tokenizer::read(folder.path()).unwrap();
    let first = (0..).find(|&id| tokenizer.spelling(id).is_empty()).unwrap() as usize;
    let (vocab, eos) = (first + words.len(), tokenizer.id_of("</s>").unwrap() as usize);

    let added =
        |(id, word): (usize, &&str)| (id.to_string(), json!({"content": word, "special": special.contains(word)}));
    patch(
        &file("tokenizer_config.json"),
        &json!({"added_tokens_decoder": (first..).zip(&words).map(added).collect::<Map<_, _>>()}),
    );
    fs::write(file("chat_template.jinja"), template).unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": HIDDEN, "intermediate_size": HIDDEN,
        "num_attention_heads": 1, "vocab_size": vocab, "eos_token_id": eos, "max_position_embeddings": 8192,
    });
    fs::write(file("config.json"), config.to_string()).unwrap();

    let (mut embeddings, mut head) = (vec![0.0; vocab * HIDDEN], vec![0.0; vocab * HIDDEN]);
    (0..vocab).for_each(|id| embeddings[id * HIDDEN + (id + 1).saturating_sub(first)] = 1.0);
    let mut place = 0;
    for script in scripts {
        // A later script's first word is only ever in the prompt.
        (place + usize::from(place > 0)..place + script.len()).for_each(|at| head[(first + at) * HIDDEN + at] = 9.0);
        place += script.len();
        head[eos * HIDDEN + place] = 9.0;
    }
    let mut tensors = vec![("model.embed_tokens".to_owned(), embeddings), ("lm_head".into(), head)];
    let layer = |name| format!("model.layers.0.{name}");
    let norms = ["model.norm".into(), layer("input_layernorm"), layer("post_attention_layernorm")];
    tensors.extend(norms.map(|name| (name, vec![1.0; HIDDEN])));
    let projections = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
    tensors.extend(projections.map(|name| (layer(name) + "_proj", vec![0.0; HIDDEN * HIDDEN])));
    fs::write(file("model.safetensors"), safetensors(&tensors)).unwrap();
    folder
}

fn safetensors(tensors: &[(String, Vec<f32>)]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, values) in tensors {
        let shape = if values.len() == HIDDEN { json!([HIDDEN]) } else { json!([values.len() / HIDDEN, HIDDEN]) };
        let offsets = [data.len(), data.len() + size_of_val(&values[..])];
        header.insert(format!("{name}.weight"), json!({"dtype": "F32", "shape": shape, "data_offsets": offsets}));
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}
