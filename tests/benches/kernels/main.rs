//! Each variant of each kernel by itself, at a model's widths. On a card, its time stands beside its roofline.
//! Under `scripts/with-simulated-gpu --count`, what it moves stands beside the least possible.
//!
//! `kernels MODEL_FOLDER [--quick] [--json FILE]`. The folder needs only a config.
#![allow(clippy::unwrap_used)]

mod cases;
mod counts;

use std::path::PathBuf;

use plimsoll_checkpoint::read_model;
use plimsoll_cuda::{Benchmark, Gpu, Measurement, Settings, Speed};
use serde_json::{Value, json};

fn main() {
    let (mut arguments, mut folder, mut file, mut is_quick) = (std::env::args().skip(1), None, None, false);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--quick" => is_quick = true,
            "--json" => file = Some(PathBuf::from(arguments.next().expect("--json takes a file"))),
            // Cargo's own.
            "--bench" => {}
            _ => folder = Some(PathBuf::from(argument)),
        }
    }
    let Some(folder) = folder else { return plimsoll_tests::skip("give the folder of a model's config") };
    let (model, settings) = (read_model(&folder).unwrap(), &Settings::from_env().unwrap());
    let (gpu, counts) = (&Gpu::open().unwrap(), counts::file());
    // The simulated GPU would take minutes over the large GEMM that this times.
    let speed = (counts.is_none() && !gpu.to_string().starts_with("Simulated")).then(|| Speed::measure(gpu).unwrap());
    println!("{gpu}{}", speed.map(|speed| format!(": {speed}")).unwrap_or_default());
    let heading =
        if counts.is_some() { counts::heading() } else { format!("{:>10}{:>10}{:>7}", "µs", "roofline", "share") };
    println!("{:<9}{:<8}{:<20}{:<32}{heading}", "", "weights", "step", "variant (* by default)");

    let mut results = Vec::new();
    for suite in cases::suites(&model, is_quick, counts.is_some()) {
        let cases::Suite { model, quantize, has_fp8_cache, label, cases } = &suite;
        let benchmark = Benchmark { gpu, model, quantize: *quantize, has_fp8_cache: *has_fp8_cache, settings };
        let measure = |measurement: Measurement| {
            let (operation, step) = (measurement.case.operation, cases::describe(measurement.case));
            let (line, mut result) = match &counts {
                Some(_) if !measurement.is_default => return Ok(()),
                Some(file) => counts::count(&measurement, file),
                None => time(&measurement, speed),
            };
            let variant = format!("{}{}", measurement.variant, if measurement.is_default { " *" } else { "" });
            println!("{operation:<9}{label:<8}{step:<20}{variant:<32}{line}");
            let what = json!({
                "operation": operation.to_string(), "weights": label, "rows": measurement.case.rows(), "step": step,
                "variant": measurement.variant, "isDefault": measurement.is_default,
            });
            result.as_object_mut().unwrap().extend(what.as_object().unwrap().clone());
            results.push(result);
            // So that a crash or a time limit loses only what comes after it.
            file.iter().for_each(|file| std::fs::write(file, json!(results).to_string()).unwrap());
            Ok(())
        };
        benchmark.each(cases, measure).unwrap();
    }
    // cuBLASLt may offer an algorithm that does not run. Any other must.
    let is_ours = |row: &&Value| row["isDefault"] == true || !row["variant"].to_string().contains("cublaslt");
    let refused = results.iter().filter(is_ours).find(|row| row["error"].is_string());
    assert!(refused.is_none(), "{}", json!(refused));
}

/// The roofline is the longer of the times that the card's memory and its tensor cores need.
fn time(measurement: &Measurement, speed: Option<Speed>) -> (String, Value) {
    let microseconds = match measurement.seconds() {
        Ok(seconds) => 1e6 * seconds,
        Err(failure) => {
            return (
                format!("  {failure}"),
                json!({ "microseconds": null, "rooflineMicroseconds": null, "error": failure.message }),
            );
        }
    };
    let least = speed.map(|it| {
        1e6 * (measurement.least_bytes as f64 / it.bytes_per_second).max(measurement.flops as f64 / it.flops)
    });
    let roofline = least.map(|least| format!("{least:>10.1}{:>6.0}%", 100.0 * least / microseconds));
    let line = format!("{microseconds:>10.1}{}", roofline.unwrap_or_default());
    (line, json!({ "microseconds": microseconds, "rooflineMicroseconds": least }))
}
