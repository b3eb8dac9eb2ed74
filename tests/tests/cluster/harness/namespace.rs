//! A test's own part of the cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Once;

use plimsoll_tests::models::{LLAMA3_ROPE, tiny};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Model, kubectl, list, model_folder, repository, run, text, until};

/// The uri of the real model, once [`Namespace::with_smollm2`] has made its claim.
pub const SMOLLM2: &str = "pvc://models/smollm2";

/// The uri of a tiny random model, once [`Namespace::with_tiny`] has made its claim. Its context is 512 tokens.
pub const TINY: &str = "pvc://models/tiny";

/// A namespace that enforces the `restricted` level. It is deleted unless the test fails.
pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub fn new(purpose: &str) -> Self {
        let namespace = Self { name: format!("{purpose}-{:04x}", fastrand::u16(..)) };
        let metadata = json!({"name": namespace.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
        namespace.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        // Pods are refused until it has its ServiceAccount.
        until(|| namespace.names("serviceaccounts"), |accounts| !accounts.is_empty());
        namespace
    }

    pub fn with_smollm2(purpose: &str) -> Self {
        let namespace = Self::new(purpose);
        namespace.claim_smollm2("ReadOnlyMany");
        namespace
    }

    pub fn with_tiny(purpose: &str) -> Self {
        static COPIED: Once = Once::new();
        COPIED.call_once(|| {
            let (from, to) = (tiny(LLAMA3_ROPE).join("."), model_folder().with_file_name("tiny"));
            let (from, to) = (from.to_string_lossy(), to.to_string_lossy());
            run("cp", &["--recursive", &from, &to], "")
                .and_then(|_| run("chmod", &["-R", "a+rX", &to], ""))
                .expect("it is copied");
        });
        // The two models share a folder, and so a claim.
        Self::with_smollm2(purpose)
    }

    pub fn claim_smollm2(&self, mode: &str) {
        self.claim("models", model_folder().parent().expect("the model is in a folder"), mode);
    }

    /// Makes the claim `shapes`, with a folder for each of `models` that holds its config.json and nothing else.
    pub fn claim_shapes(&self, models: &[&str]) -> TempDir {
        let folder = TempDir::new().expect("a temporary folder");
        let share = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o755)).expect("it is ours");
        share(folder.path());
        for model in models {
            let copy = folder.path().join(model);
            fs::create_dir(&copy).expect("the folder is empty");
            let config = repository().join("tests/models").join(model).join("config.json");
            fs::copy(config, copy.join("config.json")).expect("the shape is in tests/models");
            share(&copy);
            share(&copy.join("config.json"));
        }
        self.claim("shapes", folder.path(), "ReadOnlyMany");
        folder
    }

    pub fn claim(&self, name: &str, folder: &Path, mode: &str) {
        let (volume, size) = (format!("{}-{name}", self.name), json!({"storage": "1Gi"}));
        self.apply(&json!({
            "apiVersion": "v1", "kind": "PersistentVolume",
            "metadata": {"name": volume, "labels": {"test": self.name}},
            "spec": {
                "accessModes": [mode], "capacity": size, "hostPath": {"path": folder},
                "claimRef": {"namespace": self.name, "name": name},
            },
        }));
        self.apply(&json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": {
                "accessModes": [mode], "resources": {"requests": size},
                "storageClassName": "", "volumeName": volume,
            },
        }));
        until(|| self.get("pvc", name)["status"]["phase"].take(), |phase| phase == "Bound");
    }

    pub fn try_apply(&self, object: &Value, flags: &[&str]) -> Result<String, String> {
        run("kubectl", &[&["apply", "--namespace", &self.name, "--filename=-"], flags].concat(), &object.to_string())
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_apply(object, &[]).unwrap_or_else(|complaint| panic!("{complaint}"));
    }

    /// Applies a ModelDeployment. It asks for next to no CPU, so that the node holds several tests' pods.
    pub fn deploy(&self, name: &str, mut spec: Value) -> Model<'_> {
        spec["resources"]["requests"]["cpu"] = "10m".into();
        self.apply(&Model::manifest(name, spec));
        Model { namespace: self, name: name.into() }
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        kubectl(&[&["--namespace", &self.name], args].concat())
    }

    /// What `kubectl get KIND WHICH` gives, where WHICH is a name or a flag.
    #[track_caller]
    pub fn get(&self, kind: &str, which: &str) -> Value {
        serde_json::from_str(&self.kubectl(&["get", kind, which, "--output=json"])).expect("kubectl writes JSON")
    }

    pub fn all(&self, kinds: &str) -> Vec<Value> {
        list(&self.get(kinds, "--selector=")["items"]).to_vec()
    }

    pub fn names(&self, kinds: &str) -> Vec<String> {
        self.all(kinds).iter().map(|it| format!("{}/{}", text(&it["kind"]), text(&it["metadata"]["name"]))).collect()
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            kubectl(&["delete", "namespace", &self.name, "--wait=false"]);
            kubectl(&["delete", "persistentvolumes", &format!("--selector=test={}", self.name), "--wait=false"]);
        }
    }
}
