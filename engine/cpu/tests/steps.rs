//! Whole steps of tiny models: with awkward sizes, with a window and an 8-bit cache, and in 8 and 4 bits.
#![allow(clippy::unwrap_used, unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use plimsoll_cpu::{Kernels, Loader};
use plimsoll_plan::{Dtype, HostLimit, Planned, Quantization, Sizing, Tokens};
use plimsoll_protocol::{Event, Failure, Generation, Penalties, RequestId, Sampling, Scored};
use plimsoll_scheduler::{Backend, SampleOutput, Scheduler, Step};

const RAGGED: &str = "ragged-f32-sharded";

/// Counts the allocations of every thread.
struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Watched {
    backend: Box<dyn Backend>,
    allocations: usize,
}

impl Backend for Watched {
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        let before = ALLOCATIONS.load(SeqCst);
        self.backend.run(step, outputs)?;
        self.allocations += ALLOCATIONS.load(SeqCst) - before;
        Ok(())
    }
}

/// Runs three requests that use every kernel. Returns their tokens, and the allocations within steps.
fn serve(
    (name, kv_dtype, quantize): (&str, Dtype, Option<Quantization>),
    kernels: Kernels,
    threads: usize,
    max_sequences: usize,
    max_step_tokens: usize,
) -> (Vec<Scored>, usize) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/tiny").join(name);
    let (model, weights) = &plimsoll_checkpoint::open(&folder, &Default::default()).unwrap();
    let sizing = Sizing {
        max_sequences: Some(max_sequences),
        max_step_tokens: Some(Tokens(max_step_tokens)),
        kv_dtype: Some(kv_dtype),
        quantize,
        ..Sizing::default()
    };
    let Planned { plan, layout, .. } = plimsoll_plan::plan(model, &sizing, HostLimit::Unknown).unwrap();
    let backend = Loader { model, weights, layout: &layout, kernels, threads, kept: None, on_progress: &mut |_| {} }
        .load()
        .unwrap();

    let mut scheduler = Scheduler::new(plan.limits, plan.requests, model.vocab);
    let penalties = Penalties { repetition: 1.2, frequency: 0.1, presence: 0.1 };
    for (id, length) in [(1, 300), (2, 1), (3, 47)] {
        let generation = Generation {
            sampling: Sampling { penalties, temperature: 0.8, top_k: 50, top_p: 0.9, min_p: 0.01, seed: id },
            logit_bias: vec![(5, 1.0)],
            logprobs: Some(20),
            // Its rows are not sampled, so the last layer skips them.
            score_prompt: id != 3,
            ..Generation::greedy((0..length).map(|position| position * 7 % model.vocab as u32).collect(), Tokens(20))
        };
        scheduler.submit(RequestId(id), generation);
    }
    let mut watched = Watched { backend, allocations: 0 };
    while !scheduler.is_idle() {
        scheduler.step(&mut watched).unwrap();
    }
    let mut events = scheduler.take_events();
    events.sort_by_key(|(id, _)| *id);
    let tokens = events.into_iter().filter_map(|(_, event)| match event {
        Event::Prompt(scored) | Event::Output(scored) => Some(scored),
        _ => None,
    });
    (tokens.collect(), watched.allocations)
}

/// One test, because the runner's other threads would be counted too.
#[test]
fn steps_allocate_nothing_and_results_do_not_depend_on_the_batch_or_much_on_the_kernels() {
    let check = |model, kernels| {
        let (alone, allocations) = serve(model, kernels, 1, 1, 1);
        assert_eq!((alone.len(), allocations), (299 + 3 * 20, 0));
        for (threads, step) in [(2, 13), (5, 400)] {
            let (batched, allocations) = serve(model, kernels, threads, 3, step);
            assert!(batched == alone, "{model:?}, {threads} threads, steps of {step}");
            assert_eq!(allocations, 0);
        }
        alone
    };
    let models = [
        (RAGGED, Dtype::F16, None),
        (RAGGED, Dtype::F16, Some(Quantization::Int8)),
        // Its sizes let x86 multiply every matrix in integers.
        ("llama3-rope-bf16", Dtype::F16, None),
        ("awq", Dtype::F16, None),
    ];
    for model in models {
        let results: Vec<_> = Kernels::available().map(|kernels| check(model, kernels)).collect();
        let (exact, _) = serve((model.0, Dtype::F32, model.2), Kernels::PORTABLE, 1, 1, 1);
        for (exact, got) in results.iter().flat_map(|result| exact.iter().zip(result).take(299)) {
            assert!((exact.logprob.unwrap() - got.logprob.unwrap()).abs() < 0.01, "{model:?}: {got:?}, not {exact:?}");
        }
        let vectorised = &results[..results.len() - 1];
        // They all fuse the same operations in the same order, and Winograd's inner product is exact.
        assert!(vectorised.windows(2).all(|pair| pair[0] == pair[1]), "{model:?}");
    }
    check(("mistral-window", Dtype::Fp8, None), Kernels::best());
    for name in [
        "qwen3-moe",
        "gemma3-with-vision",
        "qwen3_5",
        "qwen3-next",
        "gpt-oss-mxfp4",
        "gemma4-e",
        "nemotron-latent",
        "deepseek-v3-fp8",
        "modelopt-mixed",
    ] {
        check((name, Dtype::F16, None), Kernels::best());
    }
}
