#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| plimsoll_sidecar::fuzz::stop(input));
