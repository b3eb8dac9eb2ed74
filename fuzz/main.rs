//! What libFuzzer calls. It runs the target that `FUZZ_TARGET` names; `scripts/fuzz` builds and links it.
#![no_main]
#![allow(unsafe_code)]

use std::sync::LazyLock;

use plimsoll_sidecar::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.0 == name).expect("FUZZ_TARGET names a target").1
});

/// A panic cannot leave this function, and so aborts, which libFuzzer reports with the input.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn run(data: *const u8, size: usize) -> i32 {
    // SAFETY: libFuzzer passes `size` bytes of its own, at an address that is never null, and keeps them for the call.
    TARGET(unsafe { std::slice::from_raw_parts(data, size) });
    0
}
