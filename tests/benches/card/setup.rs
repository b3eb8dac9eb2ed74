//! The model that is measured, and its servers.

use std::ops::Deref;
use std::time::Instant;

use plimsoll_checkpoint::read_model;
use plimsoll_model::Model;
use plimsoll_plan::{Bytes, Plan};
use plimsoll_protocol::{KernelReport, Report};
use plimsoll_tests::gpu::is_small;
use plimsoll_tests::models::{LLAMA_8B, config_of, folder_with, small_config};
use plimsoll_tests::program::{plimsoll, run};
use plimsoll_tests::server::Server;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::figures::{Figure, Figures};

/// The second is for cards that cannot hold the first.
const SHAPES: [&str; 2] = [LLAMA_8B, "tests/models/yi-6b-200k"];

pub struct Setup {
    pub name: &'static str,
    pub config: Value,
    /// What a bare CUDA context takes of the card, if the caller has measured it.
    pub context: Option<Bytes>,
}

/// A server of random weights. Stopping it asserts that it met no fault.
pub struct Served {
    server: Server,
    pub plan: Plan,
    pub kernels: KernelReport,
    _model: TempDir,
}

impl Setup {
    /// The first shape that fits the card with a useful context.
    pub fn find(context: Option<Bytes>) -> Option<Self> {
        if is_small() {
            return Some(Self { name: "a tiny shape", config: small_config(), context });
        }
        let name = SHAPES.into_iter().find(|shape| plan(&config_of(shape), "--max-context 8192").fits)?;
        Some(Self { name, config: config_of(name), context })
    }

    pub fn model(&self) -> Model {
        read_model(folder_with(&self.config).path()).unwrap()
    }
}

/// `full` on a card, and on the simulated GPU a size that shows only that the code runs.
pub fn sized<T>(full: T, small: T) -> T {
    if is_small() { small } else { full }
}

fn sizing(flags: &str) -> String {
    // Random weights soon repeat themselves, and drafts would then hide what a step takes.
    format!("--device cuda --draft-tokens 0 {} {flags}", sized("", "--max-sequences 4 --max-step-tokens 32"))
}

/// The plan for this card, before anything is measured.
pub fn plan(config: &Value, flags: &str) -> Plan {
    let outcome = run(plimsoll(&format!("plan --json {}", sizing(flags))).arg(folder_with(config).path()));
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{}", outcome.stderr))
}

impl Served {
    /// Records under `name` how it started, and the kernels that it chose.
    pub fn start(name: &str, config: &Value, flags: &str, figures: &mut Figures) -> Self {
        let (model, start) = (folder_with(config), Instant::now());
        let mut command = plimsoll(&format!("serve --random-weights {}", sizing(flags)));
        let server = Server::start(command.arg(model.path())).ready();
        figures.add(Figure::new(format!("{name}: start to ready"), start.elapsed().as_secs_f64(), "s"));

        let report = server.report();
        figures.note(name, json!({"kernels": report["kernels"], "plan": report["plan"]}));
        let Report { plan, kernels, .. } = serde_json::from_value(report).unwrap();
        let (plan, kernels) = (plan.unwrap(), kernels.expect("the worker reports its kernels"));
        let is_skipping_arithmetic = std::env::var_os("SIMULATED_GPU_SKIP_ARITHMETIC").is_some();
        assert!(kernels.self_test.passed > 0 || is_skipping_arithmetic, "the self-test checked no kernel");
        figures
            .add(Figure::new(format!("{name}: self-test"), kernels.self_test.milliseconds as f64, "ms").at_most(2e3));
        figures.add(Figure::new(format!("{name}: tuning"), kernels.tuning.milliseconds as f64, "ms").at_most(20e3));
        Self { server, plan, kernels, _model: model }
    }

    /// As many of `wanted` streams as can hold `tokens` each, beside `others` tokens.
    pub fn streams(&self, wanted: usize, tokens: usize, others: usize) -> usize {
        let limits = self.plan.limits;
        wanted.min(limits.max_sequences).min((limits.kv_tokens.0 - others) / tokens).max(1)
    }

    pub fn stop(mut self) {
        self.server.stop();
    }
}

impl Deref for Served {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}
