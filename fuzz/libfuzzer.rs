//! Empty: all that is wanted is the `libfuzzer.a` that its dependency builds.
