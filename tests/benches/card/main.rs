//! Serves the Llama-3-8B shape on the machine's GPU, and sets speed and memory beside their targets.
//! `scripts/gpu-check benchmark` runs it. A missed target is only shown, but a fault is a panic.
//!
//! `card [--list] [SCENARIO...] [--json FILE] [--context-bytes N]`
#![allow(clippy::unwrap_used)]

mod figures;
mod memory;
mod roofline;
mod scenarios;
mod setup;

use figures::Figures;
use plimsoll_plan::Bytes;
use setup::{Setup, sized};

type Scenario = fn(&Setup, &mut Figures);

const SCENARIOS: [(&str, Scenario); 5] = [
    ("targets", scenarios::targets),
    ("quantized-weights", scenarios::quantized_weights),
    ("long-contexts", |setup, figures| scenarios::long_contexts(setup, figures, "auto")),
    ("fp8-cache", |setup, figures| scenarios::long_contexts(setup, figures, "fp8")),
    ("several-gpus", scenarios::several_gpus),
];

/// Each is a scenario too, of the model in that folder.
fn families() -> Vec<String> {
    let names = "qwen3-30b-a3b qwen3-32b-fp8 qwen3.5-35b-a3b gpt-oss-120b gemma-4-31b-nvfp4 nemotron-3-nano";
    sized(
        names.split(' ').map(|name| format!("tests/models/{name}")).collect(),
        vec!["tests/reference/tiny/qwen3-moe".into()],
    )
}

fn main() {
    let (mut arguments, mut chosen, mut file, mut context) = (std::env::args().skip(1), Vec::new(), None, None);
    let names: Vec<String> = SCENARIOS.iter().map(|(name, _)| name.to_string()).chain(families()).collect();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--list" => return names.iter().for_each(|name| println!("{name}: test")),
            roofline::MEASURE => return roofline::measure_here(),
            "--json" => file = Some(arguments.next().expect("--json takes a file").into()),
            "--context-bytes" => context = Some(Bytes(arguments.next().unwrap_or_default().parse().unwrap())),
            // Cargo's own.
            "--bench" => {}
            name => chosen.push(names.iter().find(|it| *it == name).cloned().expect("--list names the scenarios")),
        }
    }
    let Some(setup) = Setup::find(context) else {
        return plimsoll_tests::skip("the card has room for neither the 8B shape nor the 6B");
    };
    let mut figures = Figures::new(file);
    for name in if chosen.is_empty() { &names } else { &chosen } {
        match SCENARIOS.iter().find(|it| it.0 == name) {
            Some((_, scenario)) => {
                figures.note("model", setup.name.into());
                println!("{}, with random weights", setup.name);
                scenario(&setup, &mut figures);
            }
            None => scenarios::family(name, &mut figures),
        }
    }
}
