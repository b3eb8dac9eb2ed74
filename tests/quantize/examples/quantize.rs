//! `cargo run --example quantize -- MODEL_FOLDER NEW_FOLDER`

fn main() -> plimsoll_quantize::Result {
    let folders: Vec<std::path::PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let [from, to] = &folders[..] else { return Err("usage: quantize MODEL_FOLDER NEW_FOLDER".into()) };
    plimsoll_quantize::to_awq(from, to)
}
