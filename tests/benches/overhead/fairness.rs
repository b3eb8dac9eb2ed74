//! How long a short chat waits for its first token, while other clients keep the server full.

use plimsoll_tests::bench::Spread;
use plimsoll_tests::clients::{Answered, Client, KEYS, chat, chats_in_a_mixed_load, serve_with_keys};
use plimsoll_tests::models::smollm2;
use plimsoll_tests::server::CHAT;
use serde_json::json;

use crate::{Target, print};

const CHATS: usize = 15;

pub fn measure() {
    println!("A short chat's first token from the real SmolLM2 on 2 threads, among batches, slow readers and schemas");
    let (server, _keys) = serve_with_keys(smollm2(), "--device cpu --threads 2");
    let alone = KEYS.map(|key| Client { server: &server, key }.ask(CHAT, &chat(&json!({}))));
    let crowded = chats_in_a_mixed_load(&server, 1, CHATS);

    let milliseconds = |chat: &Answered| chat.time.as_secs_f64() * 1e3;
    let longest = |measure: &dyn Fn(&Answered) -> f64| crowded.iter().map(measure).fold(0.0, f64::max);
    print("on an idle server", Spread::from_iter(alone.iter().map(milliseconds)).median, "ms", Target::None);
    print("in the load, the median", Spread::from_iter(crowded.iter().map(milliseconds)).median, "ms", Target::None);
    print("in the load, the longest", longest(&milliseconds), "ms", Target::None);
    print("the same, in steps", longest(&|chat| chat.steps as f64), "steps", Target::AtMost(4.0));
}
