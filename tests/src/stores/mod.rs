//! A real S3 server and a real registry, each behind a link that a test can break.

mod bucket;
mod link;
mod registry;

use std::fs;
use std::net::{IpAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use self::bucket::Bucket;
pub use self::link::Link;
pub use self::registry::{Layer, Registry};
use crate::program::{root, run};

fn tool(name: &str) -> Command {
    static FOLDER: LazyLock<PathBuf> =
        LazyLock::new(|| run(Command::new(root().join("scripts/setup")).arg("stores")).success().trim().into());
    Command::new(FOLDER.join(name))
}

/// Neither server can choose its own. They are below those that the kernel gives to other tests meanwhile.
fn free_ports<const N: usize>() -> [u16; N] {
    let held = [(); N].map(|()| {
        let mut ports = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
        ports.find_map(|port| TcpListener::bind((LOOPBACK, port)).ok()).unwrap()
    });
    held.map(|listener| listener.local_addr().unwrap().port())
}

/// Where the servers themselves listen.
pub const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

/// The paths and contents of the files in `folder` and below it, in order.
pub fn files_of(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let found = run(Command::new("find").arg("-L").arg(folder).args(["-type", "f", "-printf", "%P\n"])).success();
    let mut files = Vec::from_iter(found.lines().map(|name| (name.into(), fs::read(folder.join(name)).unwrap())));
    files.sort();
    files
}
