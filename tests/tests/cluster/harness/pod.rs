//! A model's pod, as the node sees it: its sidecar's ports, and its containers' cgroups.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use plimsoll_tests::server::{Signal, signal};
use serde_json::{Value, json};

use super::{Api, Namespace, client, eventually, list, run, text, until, url_at};

pub struct Pod<'a> {
    pub namespace: &'a Namespace,
    pub name: String,
}

impl Pod<'_> {
    pub fn get(&self) -> Value {
        self.namespace.get("pod", &self.name)
    }

    /// The status of one of its containers.
    pub fn container(&self, name: &str) -> Value {
        status_of(&self.get(), name)
    }

    pub fn readiness(&self) -> Value {
        let pod = self.get();
        list(&pod["status"]["conditions"]).iter().find(|it| it["type"] == "Ready").cloned().unwrap_or_default()
    }

    pub fn url(&self, port: u16) -> String {
        url_at(text(&until(|| self.get()["status"]["podIP"].take(), Value::is_string)), port)
    }

    /// Its API, whether or not it is in the Service.
    pub fn api(&self, model: &str) -> Api {
        Api::new(self.url(8000), model)
    }

    /// What fetches its report, without going through kubectl each time.
    pub fn reporter(&self) -> impl Fn() -> Option<Value> + use<> {
        let (client, url) = (client(), format!("{}/report", self.url(9000)));
        move || client.get(&url).send().and_then(|response| response.json()).ok()
    }

    /// Waits for a report that `is_wanted`.
    #[track_caller]
    pub fn reports(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        until(self.reporter(), |report| report.as_ref().is_some_and(&is_wanted)).unwrap_or_default()
    }

    /// Asks as `kubectl drain` does.
    pub fn evict(&self) -> Result<String, String> {
        let route = format!("/api/v1/namespaces/{}/pods/{}/eviction", self.namespace.name, self.name);
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.name}});
        run("kubectl", &["create", "--raw", &route, "--filename=-"], &eviction.to_string())
    }

    /// No autoscaler is packaged here, so the test plays its part: it says what one would, in an event about the pod.
    pub fn hears_from_an_autoscaler(&self, source: &str, reason: &str, message: &str) {
        let (name, uid) = (format!("{}.{}", self.name, reason.to_lowercase()), self.get()["metadata"]["uid"].take());
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "namespace": self.namespace.name, "name": self.name, "uid": uid});
        self.namespace.apply(&json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"name": name}, "involvedObject": pod,
            "source": {"component": source}, "type": "Normal", "reason": reason, "message": message,
        }));
    }

    /// The memory cgroup of a container, once it runs.
    #[track_caller]
    pub fn cgroup(&self, container: &str) -> Cgroup {
        eventually(|| {
            let pod = self.get();
            let status = status_of(&pod, container);
            let id = text(&status["containerID"]).rsplit('/').next().unwrap_or_default();
            let path = format!("kubepods/burstable/pod{}/{id}", text(&pod["metadata"]["uid"]));
            let roots =
                ["/sys/fs/cgroup", "/sys/fs/cgroup/memory"].into_iter().flat_map(fs::read_dir).flatten().flatten();
            let found = roots.map(|root| Cgroup(root.path().join(&path))).find(|it| it.limit_file().is_some());
            found.filter(|_| status["state"]["running"].is_object()).ok_or_else(|| format!("it is {status:#}"))
        })
    }
}

fn status_of(pod: &Value, container: &str) -> Value {
    let mut all = list(&pod["status"]["initContainerStatuses"]).iter().chain(list(&pod["status"]["containerStatuses"]));
    all.find(|status| status["name"] == container).cloned().unwrap_or_default()
}

/// The cgroup of one container of the throwaway cluster, on v1 or v2.
pub struct Cgroup(PathBuf);

impl Cgroup {
    fn limit_file(&self) -> Option<PathBuf> {
        ["memory.limit_in_bytes", "memory.max"].into_iter().map(|name| self.0.join(name)).find(|file| file.exists())
    }

    /// That of its pod.
    pub fn parent(&self) -> Self {
        Self(self.0.with_file_name(""))
    }

    /// The limit that the kernel enforces, unless the container has gone.
    pub fn limit(&self) -> Option<u64> {
        fs::read_to_string(self.limit_file()?).ok()?.trim().parse().ok()
    }

    /// Its processes, each with whether it is the container's first.
    fn processes(&self) -> Vec<(u32, bool)> {
        let listed = fs::read_to_string(self.0.join("cgroup.procs")).expect("the container runs");
        let with_rank = listed.lines().filter_map(|pid| {
            let status = fs::read_to_string(Path::new("/proc").join(pid).join("status")).ok()?;
            Some((pid.parse().ok()?, status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))))
        });
        with_rank.collect()
    }

    /// Signals the worker, and not its keeper.
    pub fn signal_worker(&self, which: Signal) {
        self.processes().into_iter().filter(|&(_, is_first)| !is_first).for_each(|(pid, _)| signal(pid, which));
    }

    /// Signals the first process. If that dies, they all do at once, as in an OOM kill on cgroup v2.
    pub fn signal_first(&self, which: Signal) {
        self.processes().into_iter().filter(|&(_, is_first)| is_first).for_each(|(pid, _)| signal(pid, which));
    }

    /// Fills it from a process of the test's, until the kernel kills the container's own.
    pub fn run_out_of_memory(&self) {
        // The kernel kills by size plus this, in thousandths of the limit. So the test's process goes last.
        let victims = self.processes();
        for (pid, _) in &victims {
            fs::write(format!("/proc/{pid}/oom_score_adj"), "1000").expect("the tests run as root");
        }
        let _filler = self.hold(self.limit().expect("the container runs"));
        let is_gone = |&(pid, _): &(u32, bool)| fs::read_link(format!("/proc/{pid}/exe")).is_err();
        plimsoll_tests::eventually("the kernel kills a process", || victims.iter().any(is_gone).then_some(()));
    }

    /// Takes it to 97% of its limit, past the alarm and short of a kill.
    pub fn nearly_fill(&self) -> Filler {
        let limit = self.limit().expect("the container runs");
        // The kernel's own memory and the filler's take 1 MiB of what is left, and each CPU holds back some more.
        assert!(limit >= 256 << 20, "3% of {limit} bytes is too little to be sure of no kill");
        let stat = fs::read_to_string(self.0.join("memory.stat")).expect("the container runs");
        let held = stat
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(key, _)| ["rss", "anon", "shmem"].contains(key));
        let used: u64 = held.map(|(_, size)| size.parse::<u64>().expect("it is a size")).sum();
        self.hold(limit / 100 * 97 - used)
    }

    fn hold(&self, bytes: u64) -> Filler {
        // Nothing reads what it writes, so it keeps its buffer.
        let fill = format!(r#"echo $$ >"$0" && exec dd if=/dev/zero bs={bytes} count=1 status=none"#);
        let mut shell = Command::new("sh");
        Filler(
            shell.args(["-c", &fill]).arg(self.0.join("cgroup.procs")).stdout(Stdio::piped()).spawn().expect("it runs"),
        )
    }
}

/// A process of the test's in a container's cgroup. It would outlive the container, and count against the pod's limit.
pub struct Filler(Child);

impl Drop for Filler {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
