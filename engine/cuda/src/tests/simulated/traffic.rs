//! What the kernels move and launch, as the simulated GPU counts it, at the widths of Llama-3-8B on an H100.

use std::fs;

use plimsoll_model::{Model, ModelShape, Projection};
use plimsoll_packed::float::Float;
use serde_json::Value;

use super::state;
use crate::tests::kernels::Bench;
use crate::tests::{RAGGED, deepseek, gemma4, in_floats, nemotron, qwen3_5, settings, simulate, with_experts};
use crate::tuning::variants::{Choices, Operation, Variant};
use crate::{Benchmark, Case, Gpu};

const LLAMA: ModelShape =
    ModelShape { layers: 1, hidden: 4096, intermediate: 128, heads: 32, kv_heads: 8, head_dim: 128, ..RAGGED };

fn launches_of(run: impl FnOnce()) -> Vec<Value> {
    _ = fs::remove_file(state("launches.jsonl"));
    run();
    fs::read_to_string(state("launches.jsonl")).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

/// The only launch of the default variant.
fn launch_of(model: &Model, case: Case) -> impl Fn(&str) -> f64 + use<> {
    let (gpu, settings, mut launches) = (&Gpu::open().unwrap(), &settings(), Vec::new());
    let benchmark = Benchmark { gpu, model, quantize: None, has_fp8_cache: false, settings };
    let count = |measurement: crate::Measurement| {
        launches
            .extend(measurement.is_default.then(|| launches_of(|| measurement.run().unwrap())).into_iter().flatten());
        Ok(())
    };
    benchmark.each(&[case], count).unwrap();
    let [launch] = <[Value; 1]>::try_from(launches).unwrap();
    move |name| match &launch[name] {
        Value::Array(sizes) => sizes.iter().filter_map(Value::as_f64).product(),
        count => count.as_f64().unwrap(),
    }
}

/// The output projection is the smallest, so its splits and its output weigh the most.
#[test]
fn at_128_rows_the_4_bit_gemm_moves_at_most_5_times_its_weights_with_no_bank_conflict() {
    simulate("--arch sm_90 --count", || {
        let shape = ModelShape { quantization_group: Some(128), ..LLAMA };
        let count = launch_of(
            &shape.model(),
            Case { operation: Operation::Gemm(Projection::Out.into()), spans: vec![(0, 128)] },
        );
        let weights = (4096 * 4 * plimsoll_packed::vectors(4096, 128)) as f64;
        let moved = [count("bytesRead") + count("bytesWritten"), 32.0 * count("sectors")].map(|bytes| bytes / weights);
        assert!(moved.iter().all(|times| (1.0..=5.0).contains(times)), "{moved:?}");
        assert_eq!(["bankConflicts", "mma"].map(count), [0.0, f64::from(128 / 8 * (4096 / 16) * (4096 / 16))]);
    });
}

#[test]
fn one_long_sequence_gives_no_block_of_decode_attention_twice_the_mean_work() {
    simulate("--arch sm_90 --count", || {
        // Every KV head has the same blocks.
        let shape = ModelShape { heads: 4, kv_heads: 1, hidden: 64, ..LLAMA };
        let spans = [vec![(99_999, 1)], vec![(999, 1); 255]].concat();
        let count = launch_of(&shape.model(), Case { operation: Operation::Decode, spans });
        // The idle blocks count towards the mean too.
        let times = count("mostBlockBytes") / (count("bytesRead") / count("grid"));
        assert!(count("bytesRead") > 355_000.0 * 512.0 && times <= 2.0, "{times}");
    });
}

/// Each is against what it must move of its operands, its state and its cache.
#[test]
fn at_one_row_the_kernels_of_the_newer_families_move_at_most_30_percent_more_than_they_must() {
    use Operation::*;
    simulate("--arch sm_90 --count", || {
        let (gpu, settings, down) = (&Gpu::open().unwrap(), &settings(), Gemm(Projection::Down.into()));
        let mut only_wide = gemma4();
        only_wide.layers.remove(0);
        let floats = Float::ALL.map(|float| (in_floats(float), vec![down]));
        let others = [
            (qwen3_5(128, 128), vec![RecurStep, Gate]),
            (nemotron(), vec![RecurStep, GroupNorm]),
            (only_wide, vec![Decode, EmbedLayers, CapLogits]),
            (deepseek(16), vec![Decode, ProjectHeads]),
        ];
        for (model, operations) in others.iter().chain(&floats) {
            let cases: Vec<_> =
                operations.iter().map(|&operation| Case { operation, spans: vec![(4000, 1)] }).collect();
            let count = |it: crate::Measurement| {
                if it.is_default {
                    let launches = launches_of(|| it.run().unwrap());
                    let moved = launches
                        .iter()
                        .flat_map(|it| ["bytesRead", "bytesWritten"].map(|name| it[name].as_f64().unwrap()));
                    let times = moved.sum::<f64>() / it.least_bytes as f64;
                    eprintln!("{} by {} moved {times:.3} times the least", it.case.operation, it.variant);
                    assert!((0.99..=1.3).contains(&times));
                }
                Ok(())
            };
            Benchmark { gpu, model, quantize: None, has_fp8_cache: false, settings }.each(&cases, count).unwrap();
        }
    });
}

/// A layer of Qwen3-30B-A3B, but with only 16 experts to choose its 8 from. A graph's idle rows must read none.
#[test]
fn a_decode_step_moves_at_most_15_percent_more_than_its_active_weights_and_cache() {
    simulate("--arch sm_90 --count", || {
        let (model, keys) =
            (with_experts(ModelShape { hidden: 2048, intermediate: 768, kv_heads: 4, ..LLAMA }, 16, 8), 1000);
        let bench = Bench::new(&Gpu::open().unwrap(), &model, model.dtype, &[(keys - 1, 1)], 4);
        let (rig, choices) = (bench.rig(), Choices::new(&bench.decoder, |candidates| candidates[0]));
        let staged = rig.stage(&choices, Operation::Launch, Variant::Programmatic, &[(keys - 1, 1); 4]).unwrap();
        let launches = launches_of(|| staged.run().unwrap());
        let moved: f64 =
            launches.iter().flat_map(|it| ["bytesRead", "bytesWritten"].map(|name| it[name].as_f64().unwrap())).sum();
        let (program, tables) = (model.program(), 2 * model.vocab * model.hidden);
        let least = 2 * (program.weight_counts().active() - tables + keys * 2 * program.cache.heads[0].kv_width());
        eprintln!("{} launches moved {:.3} times the least", launches.len(), moved / least as f64);
        assert!(launches.len() == 10 && (1.0..=1.15).contains(&(moved / least as f64)));
    });
}

#[test]
fn a_decode_step_has_7_launches_a_layer() {
    simulate("--arch sm_90 --count", || {
        let (gpu, packed) = (
            Gpu::open().unwrap(),
            ModelShape { hidden: 128, intermediate: 128, quantization_group: Some(128), ..RAGGED },
        );
        for (shape, rows) in [(RAGGED, 1), (RAGGED, 128), (packed, 1), (packed, 512)] {
            let bench = Bench::new(&gpu, &shape.model(), shape.dtype, &vec![(0, 1); rows], rows);
            let (rig, choices) = (bench.rig(), Choices::new(&bench.decoder, |candidates| candidates[0]));
            let staged = rig.stage(&choices, Operation::Launch, Variant::Programmatic, &vec![(0, 1); rows]).unwrap();
            // The embedding stands in for the first layer's norm.
            assert_eq!(launches_of(|| staged.run().unwrap()).len(), 2 * 7, "{rows} rows");
        }
    });
}
