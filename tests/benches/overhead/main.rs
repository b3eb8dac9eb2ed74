//! Times all that the host does round the back end, and prints each figure beside its target.
//!
//! The worker's loop and the sidecar are the real ones. This program is also their worker, with a back end that takes
//! no time. A word on the command line picks one part: `steps`, `groups`, `streams`, `stalls` or `fairness`.
#![allow(clippy::unwrap_used)]

mod fairness;
mod stalls;
mod stand_in;
mod steps;
mod streams;
mod usage;

use plimsoll_tests::bench::Spread;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["worker"] => stand_in::work(),
        ["worker", "--socket", socket] => stand_in::keep(socket),
        ["steps"] => steps::measure(),
        ["groups"] => steps::measure_groups(),
        ["streams"] => streams::measure(),
        ["stalls"] => stalls::measure(),
        ["fairness"] => fairness::measure(),
        [] => [steps::measure, steps::measure_groups, streams::measure, stalls::measure, fairness::measure]
            .iter()
            .for_each(|measure| measure()),
        _ => panic!("give steps, groups, streams, stalls, fairness or nothing, not {arguments:?}"),
    }
}

/// What a figure should be.
#[derive(Clone, Copy)]
enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
}

fn print(what: &str, figure: f64, unit: &str, target: Target) {
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let target = match target {
        Target::None => String::new(),
        Target::AtMost(most) => format!("at most {most:.0}: {}", verdict(figure <= most)),
        Target::AtLeast(least) => format!("at least {least:.0}: {}", verdict(figure >= least)),
    };
    let digits = usize::from(figure < 100.0);
    println!("{}", format!("  {what:<58}{figure:>8.digits$} {unit:<10}{target}").trim_end());
}

/// The median of each figure, over three runs.
fn medians<const N: usize>(mut run: impl FnMut() -> [f64; N]) -> [f64; N] {
    let runs = [run(), run(), run()];
    std::array::from_fn(|figure| Spread::from_iter(runs.map(|run| run[figure])).median)
}
