//! Writes the checkpoint that the real clients' tool loops run against, and prints its folder.

use plimsoll_tests::scripted;

fn main() {
    println!("{}", scripted::agent().keep().display());
}
