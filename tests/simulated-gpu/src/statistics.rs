//! What the process has asked of the driver, published for other processes to read.

use std::{fs, io, path::Path};

use rustix::fs::{CWD, RenameFlags, renameat_with};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub peak: u64,
    /// How many of the bytes are in allocations that can be exported.
    pub exportable: u64,
}

#[derive(Default)]
pub struct Traffic {
    pub copies: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Statistics {
    pub allocations: u64,
    pub frees: u64,
    pub pinned_bytes: u64,
    pub kernel_launches: u64,
    pub matmuls: u64,
    pub collectives: u64,
    pub graph_launches: u64,
    pub memsets: u64,
    pub synchronisations: u64,
    pub to_device: Traffic,
    pub to_host: Traffic,
    pub on_device: Traffic,
    pub devices: Vec<Usage>,
}

impl Statistics {
    pub fn publish(&self, folder: &Path) -> io::Result<()> {
        let draft = folder.join(format!(".statistics-{}", std::process::id()));
        let path = folder.join("statistics.json");
        fs::write(&draft, self.to_json())?;
        // Renaming over a file makes ext4 write it to disk, which takes longer than a step. Exchanging does not.
        match renameat_with(CWD, &draft, CWD, &path, RenameFlags::EXCHANGE) {
            Ok(()) => fs::remove_file(&draft),
            Err(_) => fs::rename(&draft, &path),
        }
    }

    fn to_json(&self) -> String {
        let fullest = |of: fn(&Usage) -> u64| self.devices.iter().map(of).max().unwrap_or(0);
        let counts = [
            ("pid", std::process::id().into()),
            ("allocations", self.allocations),
            ("frees", self.frees),
            ("bytes", fullest(|usage| usage.bytes)),
            ("peakBytes", fullest(|usage| usage.peak)),
            ("pinnedBytes", self.pinned_bytes),
            ("kernelLaunches", self.kernel_launches),
            ("matmuls", self.matmuls),
            ("collectives", self.collectives),
            ("graphLaunches", self.graph_launches),
            ("memsets", self.memsets),
            ("synchronisations", self.synchronisations),
            ("copiesToDevice", self.to_device.copies),
            ("bytesToDevice", self.to_device.bytes),
            ("copiesToHost", self.to_host.copies),
            ("bytesToHost", self.to_host.bytes),
            ("copiesOnDevice", self.on_device.copies),
            ("bytesOnDevice", self.on_device.bytes),
        ]
        .map(|(name, count)| format!(r#""{name}": {count}"#));
        let device = |Usage { bytes, peak, .. }: &Usage| format!(r#"{{"bytes": {bytes}, "peakBytes": {peak}}}"#);
        let devices: Vec<_> = self.devices.iter().map(device).collect();
        format!("{{{}, \"devices\": [{}]}}\n", counts.join(", "), devices.join(", "))
    }
}
