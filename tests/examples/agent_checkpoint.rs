//! Writes the checkpoint that the real clients' tool loops run against, and prints its folder.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the rest is for the tests")]
#[path = "../tests/dialects/scripted.rs"]
mod scripted;

fn main() {
    println!("{}", scripted::agent().keep().display());
}
