//! What the environment asks for.

use std::{path::PathBuf, sync::LazyLock};

use crate::{
    blas::MAX_ALGORITHMS,
    card::Card,
    faults::{Fault, Neighbour},
};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::from_environment);

pub struct Settings {
    pub gpus: usize,
    pub memory: u64,
    pub card: &'static Card,
    /// The major version of the libraries beside the driver.
    pub cuda: u32,
    pub driver_version: u32,
    pub nccl_version: u32,
    /// How many the heuristic offers at most.
    pub blas_algorithms: u64,
    pub skip_arithmetic: bool,
    pub reverse: bool,
    pub count: bool,
    pub state: Option<PathBuf>,
    pub shared: Option<PathBuf>,
    pub fault: Option<Fault>,
    pub neighbour: Option<Neighbour>,
    pub context_charge: u64,
    pub kernel_charge: u64,
    pub blas_charge: u64,
    pub graph_node_charge: u64,
    pub nccl_charge: u64,
    pub nccl_connection_charge: u64,
}

impl Settings {
    fn from_environment() -> Self {
        let size = |name| read(name, "a size such as 23.68Gi", parse_size);
        let switch = |name| read(name, "0 or 1", |text| matches!(text, "0" | "1").then_some(text == "1"));
        let cuda = read("CUDA", "12 or 13", |text| text.parse().ok().filter(|n| matches!(n, 12 | 13))).unwrap_or(12);
        let settings = Self {
            gpus: read("GPUS", "a number up to 255", |text| text.parse::<u8>().ok()).map_or(1, usize::from),
            memory: size("MEMORY").unwrap_or(4096 * MIB),
            card: read("ARCH", "sm_70, 75, 80, 86, 89, 90, 100 or 120", Card::named).unwrap_or(Card::DEFAULT),
            cuda,
            driver_version: read("DRIVER_VERSION", "a number such as 12040", |text| text.parse().ok())
                .unwrap_or(if cuda == 12 { 12080 } else { 13000 }),
            nccl_version: read("NCCL_VERSION", "a number such as 22707", |text| text.parse().ok()).unwrap_or(22707),
            blas_algorithms: read("BLAS_ALGORITHMS", "a number up to 16", |text| {
                text.parse().ok().filter(|&count| count <= MAX_ALGORITHMS)
            })
            .unwrap_or(MAX_ALGORITHMS),
            skip_arithmetic: switch("SKIP_ARITHMETIC").unwrap_or(false),
            reverse: switch("REVERSE").unwrap_or(false),
            count: switch("COUNT").unwrap_or(false),
            state: read("STATE", "a folder", |text| Some(PathBuf::from(text)).filter(|path| path.is_dir())),
            shared: read("SHARED", "a folder", |text| Some(PathBuf::from(text)).filter(|path| path.is_dir())),
            fault: read("FAULT", Fault::FORM, Fault::parse),
            neighbour: read("NEIGHBOUR", Neighbour::FORM, Neighbour::parse),
            context_charge: size("CONTEXT_CHARGE").unwrap_or(300 * MIB),
            kernel_charge: size("KERNEL_CHARGE").unwrap_or(256 * KIB),
            blas_charge: size("BLAS_CHARGE").unwrap_or(32 * MIB),
            graph_node_charge: size("GRAPH_NODE_CHARGE").unwrap_or(8 * KIB),
            nccl_charge: size("NCCL_CHARGE").unwrap_or(96 * MIB),
            nccl_connection_charge: size("NCCL_CONNECTION_CHARGE").unwrap_or(48 * MIB),
        };
        if settings.count && (settings.state.is_none() || settings.skip_arithmetic) {
            refuse("SIMULATED_GPU_COUNT", "1", "0 when there is no state folder, or the arithmetic is skipped");
        }
        settings
    }
}

fn read<T>(name: &str, form: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let name = format!("SIMULATED_GPU_{name}");
    let text = std::env::var(&name).ok().filter(|text| !text.is_empty())?;
    Some(parse(&text).unwrap_or_else(|| refuse(&name, &text, form)))
}

/// Ends the process. An error code could pass for the very failure that a test expects.
pub fn refuse(what: &str, text: &str, form: &str) -> ! {
    eprintln!("simulated GPU: {what} is '{text}'; it must be {form}");
    std::process::exit(2)
}

pub fn parse_size(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u64 = match suffix {
        "" => 1,
        "k" => 1_000,
        "M" => 1_000_000,
        "G" => 1_000_000_000,
        "T" => 1_000_000_000_000,
        "Ki" => KIB,
        "Mi" => MIB,
        "Gi" => 1 << 30,
        "Ti" => 1 << 40,
        _ => return None,
    };
    let number: f64 = number.parse().ok().filter(|number| *number >= 0.0)?;
    Some((number * unit as f64).ceil() as u64)
}
