//! What is measured. Each scenario starts its own servers.

use plimsoll_cuda::Probed;
use plimsoll_tests::bench::{MOST_DECODED, Spread, decode_rate, seconds};
use plimsoll_tests::models::{config_of, in_awq, merged};
use plimsoll_tests::skip;
use serde_json::{Value, json};

use crate::figures::{Figure, Figures, Workload};
use crate::roofline::{MANY_STREAMS, ONE_STREAM, PREFILL};
use crate::setup::{Served, Setup, plan, sized};
use crate::{memory, roofline};

const RATE: &str = "tokens/s";
/// So short that a step's time is that of its GEMMs and its sampler.
const SHORT_PROMPT: usize = 8;
/// What a stream may generate while the others begin, and while it is timed.
const HEADROOM: usize = 640;
/// Up to this many rows, 4-bit weights are to be faster than 16-bit ones.
const ROWS_THAT_4_BITS_WIN: usize = 128;

/// `wanted`, as far as `served` can hold it.
fn fitted(served: &Served, wanted: Workload) -> Workload {
    let wanted = sized(wanted, Workload { prompt: wanted.prompt.min(40), output: wanted.output.min(8), ..wanted });
    let prompt = wanted.prompt.min(served.plan.limits.max_context.0 - wanted.output);
    // An H100 holds nearly all of 256 streams. It preempts a few near their end, which is part of the figure.
    let nearly_all = served.streams(wanted.streams, (prompt + wanted.output) * 9 / 10, 0) == wanted.streams;
    let streams = if nearly_all { wanted.streams } else { served.streams(wanted.streams, prompt + wanted.output, 0) };
    Workload { streams, prompt, ..wanted }
}

/// The median rate over whole requests, as `plimsoll bench` times them.
fn rate(name: &str, served: &Served, workload: Workload, runs: usize) -> Figure {
    let Workload { streams, prompt, output } = workload;
    let rates = (0..runs).map(|_| workload.tokens() / seconds(&served.api, streams, prompt, output));
    let what =
        if output == 1 { format!("prefill of {prompt}") } else { format!("{streams} x {prompt} in, {output} out") };
    Figure::new(format!("{name}: {what}"), Spread::from_iter(rates).median, RATE)
}

fn decode(served: &Served, prompts: &[usize], settings: &Value) -> f64 {
    decode_rate(served, prompts, settings, sized(256, 4))
}

/// The three headline rates, sampling, the plan, and a restart.
pub fn targets(setup: &Setup, figures: &mut Figures) {
    let card = roofline::measure();
    figures.add(Figure::new("the card's memory bandwidth", card.bytes_per_second / 1e9, "GB/s"));
    figures.add(Figure::new("the card's GEMM rate", card.flops / 1e12, "TFLOP/s"));
    figures.note("config", setup.config.clone());

    let planned = plan(&setup.config, "");
    let served = Served::start("16 bits", &setup.config, "", figures);
    for (key, target, runs) in [("oneStream", ONE_STREAM, 3), ("prefill", PREFILL, 5), ("manyStreams", MANY_STREAMS, 1)]
    {
        let workload = fitted(&served, target.workload());
        let figure = rate("16 bits", &served, workload, runs).headline(key, workload);
        figures.add(figure.at_least(target.scaled(&setup.model(), workload, card)));
    }
    for streams in [1, served.streams(256, HEADROOM, 0)] {
        for (name, settings) in [("greedy", json!({})), ("top-p 0.9", json!({"temperature": 1, "top_p": 0.9}))] {
            let rate = decode(&served, &vec![SHORT_PROMPT; streams], &settings);
            figures.add(Figure::new(format!("{name}: decode of {streams}"), rate, RATE));
        }
    }
    memory::record(&planned, &served, setup.context, figures);
    served.stop();

    let again = Served::start("restarted", &setup.config, "", figures);
    figures.add(Figure::new("restarted: tuned again", again.kernels.tuning.timed as f64, "shapes").at_most(0.0));
    again.stop();
}

/// Weights in 4 bits and in int8 beside those in 16, at each count of rows.
pub fn quantized_weights(setup: &Setup, figures: &mut Figures) {
    let plain = &setup.config;
    let formats = [("16 bits", plain, ""), ("4 bits", &in_awq(plain.clone()), ""), ("int8", plain, "--quantize int8")];
    let (mut counts, mut in_16_bits) = (sized(vec![1, 8, 16, 32, 64, 128, 256], vec![1, 4]), Vec::new());
    for (name, config, flags) in formats {
        let served = Served::start(name, config, flags, figures);
        counts.retain(|&rows| served.streams(rows, HEADROOM, 0) == rows);
        for (index, &rows) in counts.iter().enumerate() {
            let rate = decode(&served, &vec![SHORT_PROMPT; rows], &json!({}));
            in_16_bits.extend((name == "16 bits").then_some(rate));
            let figure = Figure::new(format!("{name}: decode of {rows}"), rate, RATE);
            let must_win = name == "4 bits" && rows <= ROWS_THAT_4_BITS_WIN;
            figures.add(if must_win { figure.at_least(in_16_bits[index]) } else { figure });
        }
        figures.add(rate(name, &served, fitted(&served, PREFILL.workload()), 3));
        served.stop();
    }
    if let Some(most @ ..ROWS_THAT_4_BITS_WIN) = sized(counts.last(), None) {
        skip(&format!("the KV cache has room for only {most} streams"));
    }
}

/// A prompt of 32k, many streams of 1k, and those beside one of 100k.
pub fn long_contexts(setup: &Setup, figures: &mut Figures, kv_dtype: &str) {
    let (usual, long, longest) = sized((1000, 32_768, 100_000), (20, 80, 100));
    let config = merged(setup.config.clone(), &json!({"max_position_embeddings": sized(131_072, 8192)}));
    let name = if kv_dtype == "fp8" { "fp8 cache" } else { "16-bit cache" };
    let served = Served::start(name, &config, &format!("--kv-dtype {kv_dtype}"), figures);
    let limits = served.plan.limits;
    let mut measure = |what: String, prompts: &[usize]| {
        figures.add(Figure::new(format!("{name}: decode of {what}"), decode(&served, prompts, &json!({})), RATE));
    };

    let longest = longest.min(limits.max_context.0 - MOST_DECODED).min(limits.kv_tokens.0 / 4);
    let streams = served.streams(256, usual + HEADROOM / 2, longest);
    let mut prompts = vec![usual; streams];
    measure(format!("{streams} after {usual}"), &prompts);
    prompts[0] = longest;
    measure(format!("the same, one after {longest}"), &prompts);

    if long + MOST_DECODED <= limits.max_context.0 {
        measure(format!("1 after {long}"), &[long]);
        figures.add(rate(name, &served, Workload { streams: 1, prompt: long, output: 1 }, 1));
    } else {
        skip(&format!("the context is {} tokens, too few for a prompt of {long}", limits.max_context));
    }
    served.stop();
}

/// Another model than the Llama, with its default settings.
pub fn family(folder: &str, figures: &mut Figures) {
    let config = merged(config_of(folder), &sized(json!({}), json!({"max_position_embeddings": 8192})));
    let name = folder.rsplit('/').next().unwrap();
    if !plan(&config, "").fits {
        return skip(&format!("the card has no room for {name}"));
    }
    let served = Served::start(name, &config, "", figures);
    for streams in [1, served.streams(64, HEADROOM, 0)] {
        // Streams that all repeated one token would all go to the same experts.
        let rate = decode(&served, &vec![SHORT_PROMPT; streams], &json!({"temperature": 1}));
        figures.add(Figure::new(format!("{name}: decode of {streams}"), rate, RATE));
    }
    figures.add(rate(name, &served, fitted(&served, PREFILL.workload()), 3));
    served.stop();
}

/// On the most cards that can share the model.
pub fn several_gpus(setup: &Setup, figures: &mut Figures) {
    let divides = |gpus| plimsoll_model::Shard::new(&setup.model(), 0, gpus).is_ok();
    let Some(gpus) = [8, 4, 2].into_iter().find(|&gpus| Probed::find_several(gpus).is_ok() && divides(gpus)) else {
        return skip("there are not 2 cards of one architecture");
    };
    let (name, flags) = (format!("{gpus} GPUs"), format!("--gpus {gpus}"));
    let planned = plan(&setup.config, &flags);
    let served = Served::start(&name, &setup.config, &flags, figures);
    for target in [ONE_STREAM, PREFILL] {
        figures.add(rate(&name, &served, fitted(&served, target.workload()), 3));
    }
    memory::record(&planned, &served, setup.context, figures);
    served.stop();
}
