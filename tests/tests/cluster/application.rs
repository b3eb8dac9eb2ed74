//! A whole application on one stack, as docs/guides/retrieval.md builds it.

use std::path::Path;

use plimsoll_tests::adapters::write_random;
use plimsoll_tests::retrieval::{EMBEDDINGS, RERANK, cosine, vectors};
use serde_json::{Value, json};

use crate::gateway::url_of;
use crate::harness::{Model, Namespace, SMOLLM2, assert_says, client, list, model_folder, run, text, until};

const QUESTION: &str = "What colour is the harbour master's notebook?";
const DOCUMENTS: [&str; 4] = [
    "Bread needs flour, water and time.",
    "The harbour master walks the quay at six each morning.",
    "The harbour master writes each ship's depth in a green notebook.",
    "The night train to the city has red seats.",
];

fn write_adapter(folder: &Path, seed: u64) {
    write_random(&model_folder(), folder, 8, seed);
    run("chmod", &["-R", "a+rX", &folder.parent().expect("it is there").to_string_lossy()], "").expect("it is there");
}

#[track_caller]
fn await_states(model: &Model, wanted: &[&str]) -> Value {
    let adapters = || model.status()["adapters"].take();
    until(adapters, |all| list(all).iter().map(|it| text(&it["state"])).eq(wanted.iter().copied()))
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn an_embedder_a_reranker_and_two_adapters_answer_from_documents_behind_one_address() {
    let (namespace, tuned) = (Namespace::with_smollm2("retrieval"), tempfile::tempdir().unwrap());
    ["support", "sales"].into_iter().zip(1..).for_each(|(name, seed)| write_adapter(&tuned.path().join(name), seed));
    namespace.claim("tuned", tuned.path(), "ReadWriteOnce");
    let adapter = |name: &str, claim: &str| json!({"name": name, "uri": format!("pvc://{claim}/{name}")});
    let limits = json!({"threads": 1, "maxContext": 256, "kvTokens": 1024, "adapterSlots": 1});
    let chat = namespace.deploy(
        "chat",
        json!({"model": {"uri": SMOLLM2}, "limits": limits, "adapters": [adapter("support", "tuned")]}),
    );
    let others = ["embedder", "reranker"].map(|name| {
        namespace.deploy(name, json!({"model": {"uri": format!("pvc://models/{name}")}, "limits": {"threads": 1}}))
    });
    others.iter().chain([&chat]).for_each(Model::serves);
    assert_says(&others[0].reaches("Fits=True Planned"), &["a context of 256 tokens", "steps of 512 tokens"]);
    await_states(&chat, &["Ready"]);

    let strategy = namespace.get("deployment", "chat")["spec"]["strategy"].take();
    assert_eq!(strategy["rollingUpdate"]["maxUnavailable"], "100%", "nodes cannot share the claim");

    let pods = chat.pod_names();
    chat.edit(json!({"adapters": [adapter("support", "tuned"), adapter("sales", "tuned"), adapter("absent", "tuned"), adapter("lost", "other")]}));
    let adapters = await_states(&chat, &["Ready", "Ready", "Failed", "Failed"]);
    assert_eq!([&adapters[2]["reason"], &adapters[3]["reason"]], ["ModelNotFound", "ClaimNotFound"]);
    assert_says(&chat.events("Warning AdapterFailed").concat(), &["The adapter lost", "claim other"]);

    let address = url_of(&chat).strip_suffix("/chat").unwrap().to_owned();
    let post = |route: &str, body: Value| client().post(format!("{address}{route}")).json(&body).send().unwrap();
    let ask = |route, body| post(route, body).error_for_status().unwrap().json::<Value>().unwrap();
    let embed = |input: Value| vectors(&ask(EMBEDDINGS, json!({"model": "embedder", "input": input})));
    let (question, documents) = (embed(json!(QUESTION)).remove(0), embed(json!(DOCUMENTS)));
    let near = Vec::from_iter(
        DOCUMENTS.iter().zip(documents).filter(|(_, it)| cosine(it, &question) > 0.3).map(|(text, _)| text),
    );
    assert_eq!(near.len(), 2, "{near:?}");
    let ranked = ask(RERANK, json!({"model": "reranker", "query": QUESTION, "documents": near, "top_n": 1}));
    let best = near[ranked["results"][0]["index"].as_u64().unwrap() as usize];

    let messages = json!([{"role": "user", "content": format!("{best}\n\n{QUESTION}")}]);
    let request =
        |model| json!({"model": model, "messages": messages, "max_tokens": 24, "temperature": 0, "logprobs": true});
    let answers =
        ["chat", "support", "sales"].map(|model| ask("/v1/chat/completions", request(model))["choices"][0].take());
    answers.iter().for_each(|answer| assert_says(text(&answer["message"]["content"]), &["green"]));
    assert!(answers[0] != answers[1] && answers[1] != answers[2], "each has log probabilities of its own");
    assert_eq!(post("/v1/chat/completions", request("absent")).status(), 424);

    chat.edit(json!({"adapters": null}));
    until(|| post("/v1/chat/completions", request("sales")).status(), |status| *status == 404);
    chat.serves();
    assert_eq!(chat.pod_names(), pods);
}
