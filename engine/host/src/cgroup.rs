//! The memory cgroup of this process, on v1 and v2.

use std::fs;
use std::path::{Path, PathBuf};

use plimsoll_plan::Bytes;

/// Version 1 has no word for it, and gives a figure above this.
const NO_LIMIT: Bytes = Bytes(1 << 62);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    V1,
    V2,
}

/// A cgroup with the memory controller.
#[derive(Debug)]
pub struct MemoryCgroup {
    version: Version,
    mount: PathBuf,
    folder: PathBuf,
}

/// How near a cgroup is to an OOM kill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fill {
    /// The tightest limit.
    pub limit: Bytes,
    /// What counts against it and cannot be dropped. The page cache can, so it is left out.
    pub unreclaimable: Bytes,
}

impl MemoryCgroup {
    /// The one that this process is in.
    pub fn own() -> Option<Self> {
        let read = |path| fs::read_to_string(path).ok();
        Self::locate(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
    }

    /// The one that a process's `cgroup` and `mountinfo` files name. A hybrid system has both versions, and the memory
    /// controller is then in v1.
    pub fn locate(memberships: &str, mounts: &str) -> Option<Self> {
        [Version::V1, Version::V2].into_iter().find_map(|version| {
            let path = memberships.lines().find_map(|line| version.path_in(line))?;
            let (root, mount) = mounts.lines().find_map(|line| version.mount_in(line))?;
            // A container without a cgroup namespace sees its whole path, but has only its own folder mounted.
            let below = Path::new(path).strip_prefix(root).unwrap_or(Path::new(""));
            Some(Self { version, mount: mount.into(), folder: Path::new(mount).join(below) })
        })
    }

    /// The tightest limit of this cgroup and those above it.
    pub fn limit(&self) -> Option<Bytes> {
        self.tightest().map(|(limit, _)| limit)
    }

    /// The tightest limit, and the cgroup that has it. Of several, the highest holds the most.
    fn tightest(&self) -> Option<(Bytes, &Path)> {
        let visible = self.folder.ancestors().take_while(|folder| folder.starts_with(&self.mount));
        let limits = visible.flat_map(|folder| {
            let limits = match self.version {
                // The second figure includes the cgroups above the mount.
                Version::V1 => [
                    number(folder, "memory.limit_in_bytes", ""),
                    number(folder, "memory.stat", "hierarchical_memory_limit "),
                ],
                // Past `memory.high` the kernel throttles, and with nothing to reclaim that is a hang.
                Version::V2 => [number(folder, "memory.max", ""), number(folder, "memory.high", "")],
            };
            limits.into_iter().flatten().map(move |limit| (Bytes(limit), folder))
        });
        limits.min()
    }

    /// How full it is, if it has a limit.
    pub fn fill(&self) -> Option<Fill> {
        let (limit, folder) = self.tightest().filter(|&(limit, _)| limit < NO_LIMIT)?;
        // Shared memory and tmpfs are on the lists of anonymous pages.
        let unreclaimable: &[&str] = match self.version {
            Version::V1 => &["total_active_anon", "total_inactive_anon", "total_unevictable"],
            Version::V2 => &[
                "active_anon",
                "inactive_anon",
                "unevictable",
                "slab_unreclaimable",
                "kernel_stack",
                "pagetables",
                "sock",
            ],
        };
        let statistics = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let lines = statistics.lines().filter_map(|line| line.split_once(' '));
        let sizes = lines.filter(|(key, _)| unreclaimable.contains(key)).filter_map(|(_, size)| size.parse().ok());
        Some(Fill { limit, unreclaimable: sizes.map(Bytes).sum() })
    }

    /// How many processes of this cgroup the kernel has killed for want of memory.
    pub fn oom_kills(&self) -> Option<u64> {
        let file = match self.version {
            Version::V1 => "memory.oom_control",
            Version::V2 => "memory.events",
        };
        number(&self.folder, file, "oom_kill ")
    }
}

/// The number after `key`, on the first line of `file` that starts with it.
fn number(folder: &Path, file: &str, key: &str) -> Option<u64> {
    fs::read_to_string(folder.join(file)).ok()?.lines().find_map(|line| line.strip_prefix(key))?.parse().ok()
}

impl Version {
    /// Reads a line of /proc/self/cgroup: `id:controllers:path`.
    fn path_in(self, line: &str) -> Option<&str> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_ours = match self {
            Self::V1 => controllers.split(',').any(|name| name == "memory"),
            Self::V2 => controllers.is_empty(),
        };
        is_ours.then_some(path)
    }

    /// Reads a line of /proc/self/mountinfo: `id parent device root mount ... - type source options`.
    fn mount_in(self, line: &str) -> Option<(&str, &str)> {
        let (place, filesystem) = line.split_once(" - ")?;
        let is_ours = match self {
            Self::V1 => filesystem.starts_with("cgroup ") && filesystem.split([' ', ',']).any(|name| name == "memory"),
            Self::V2 => filesystem.starts_with("cgroup2 "),
        };
        let mut fields = place.split(' ').skip(3);
        is_ours.then_some((fields.next()?, fields.next()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn on_v2_the_tightest_ancestor_decides() {
        let root = tree(&[
            ("a/memory.max", "1000\n"),
            ("a/memory.stat", "anon 1\nfile 500\nactive_file 500\ninactive_anon 300\nactive_anon 40\npagetables 2\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/memory.high", "2000\n"),
            ("a/b/memory.events", "oom 9\noom_kill 2\n"),
            ("free/memory.max", "max\n"),
        ]);
        let mounts = format!("30 23 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate", root.path().display());
        let cgroup = MemoryCgroup::locate("0::/a/b\n", &mounts).unwrap();
        assert_eq!((cgroup.limit(), cgroup.oom_kills()), (Some(Bytes(1000)), Some(2)));
        assert_eq!(cgroup.fill(), Some(Fill { limit: Bytes(1000), unreclaimable: Bytes(342) }));
        assert_eq!(MemoryCgroup::locate("0::/free\n", &mounts).unwrap().limit(), None);
    }

    #[test]
    fn on_v1_a_container_finds_its_folder_at_the_mount() {
        let root = tree(&[
            ("memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory.stat", "hierarchical_memory_limit 4096\ntotal_active_file 900\ntotal_inactive_anon 70\n"),
            ("memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n"),
        ]);
        let mounts = format!(
            "1 0 0:1 / /unified rw - cgroup2 cgroup2 rw\n2 0 0:2 /pods/x /cpu rw - cgroup cgroup rw,cpu\n\
             3 0 0:3 /pods/x {} ro - cgroup cgroup rw,memory",
            root.path().display()
        );
        let cgroup = MemoryCgroup::locate("5:cpu:/pods/x\n4:memory:/pods/x\n0::/\n", &mounts).unwrap();
        assert_eq!((cgroup.limit(), cgroup.oom_kills()), (Some(Bytes(4096)), Some(3)));
        assert_eq!(cgroup.fill(), Some(Fill { limit: Bytes(4096), unreclaimable: Bytes(70) }));
    }
}
