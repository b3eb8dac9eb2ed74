//! Fills a kernel cache, so that the models can be served where there is no NVRTC. It needs NVRTC, but no GPU.
//!
//! `cargo run -p plimsoll-cuda --example precompile -- CACHE MODEL_FOLDER...`

use std::error::Error;
use std::path::PathBuf;

use plimsoll_checkpoint::read_model;

fn main() -> Result<(), Box<dyn Error>> {
    let mut folders = std::env::args_os().skip(1).map(PathBuf::from);
    let cache = folders.next().ok_or("usage: precompile CACHE MODEL_FOLDER...")?;
    let models = folders.map(|folder| read_model(&folder)).collect::<Result<Vec<_>, _>>()?;
    Ok(plimsoll_cuda::precompile(&cache, &models, &plimsoll_cuda::capabilities_to_precompile()?)?)
}
