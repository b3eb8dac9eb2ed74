//! A ModelDeployment that a test has applied.

use serde_json::{Value, json};

use super::{Api, Namespace, Pod, client, eventually, list, text, until, url_at};

pub struct Model<'a> {
    pub namespace: &'a Namespace,
    pub name: String,
}

impl<'a> Model<'a> {
    pub fn manifest(name: &str, spec: Value) -> Value {
        let metadata = json!({"name": name});
        json!({"apiVersion": "plimsoll.dev/v1alpha1", "kind": "ModelDeployment", "metadata": metadata, "spec": spec})
    }

    pub fn status(&self) -> Value {
        self.namespace.get("md", &self.name)["status"].take()
    }

    /// Merges `spec` into the resource's.
    pub fn edit(&self, spec: Value) {
        self.namespace.kubectl(&[
            "patch",
            "md",
            &self.name,
            "--type=merge",
            "--patch",
            &json!({"spec": spec}).to_string(),
        ]);
    }

    pub fn scale(&self, replicas: u32) {
        self.namespace.kubectl(&["scale", "md", &self.name, &format!("--replicas={replicas}")]);
    }

    /// Waits until the latest spec has a condition, written as `Ready=True Serving`, and returns its message.
    #[track_caller]
    pub fn reaches(&self, wanted: &str) -> String {
        eventually(|| {
            let object = self.namespace.get("md", &self.name);
            let conditions = list(&object["status"]["conditions"]);
            let holds = |type_: &str| conditions.iter().any(|it| it["type"] == type_ && it["status"] == "True");
            assert!(!(holds("Reconciling") && holds("Stalled")), "it is both Reconciling and Stalled: {object:#}");

            let brief = |it: &Value| format!("{}={} {}", text(&it["type"]), text(&it["status"]), text(&it["reason"]));
            let is_current = object["status"]["observedGeneration"] == object["metadata"]["generation"];
            let found = conditions.iter().find(|condition| is_current && brief(condition) == wanted);
            let message = found.map(|condition| text(&condition["message"]).into());
            message.ok_or_else(|| format!("{} is not {wanted}: {:#}", self.name, object["status"]))
        })
    }

    /// Waits until every replica is of the latest spec, and ready.
    #[track_caller]
    pub fn serves(&self) {
        self.reaches("Reconciling=False Serving");
    }

    /// Its pods that are not ending.
    pub fn pods(&self) -> Vec<Value> {
        let pods = self.namespace.get("pods", &format!("--selector=plimsoll.dev/model={}", self.name));
        list(&pods["items"]).iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).cloned().collect()
    }

    pub fn pod_names(&self) -> Vec<String> {
        self.pods().iter().map(|pod| text(&pod["metadata"]["name"]).into()).collect()
    }

    /// Its only pod, once it has just one.
    #[track_caller]
    pub fn pod(&self) -> Pod<'a> {
        Pod { namespace: self.namespace, name: until(|| self.pod_names(), |names| names.len() == 1).remove(0) }
    }

    /// The URL of its Service, once that answers. The node's proxy learns of a ready pod a moment after the operator.
    #[track_caller]
    fn url(&self) -> String {
        // The cluster has no DNS.
        let url = url_at(text(&self.namespace.get("service", &self.name)["spec"]["clusterIP"]), 80);
        let health = || client().get(format!("{url}/health")).send()?.error_for_status();
        eventually(|| health().map_err(|error| format!("{error:?}")));
        url
    }

    /// Its API, through the Service.
    #[track_caller]
    pub fn api(&self) -> Api {
        Api::new(self.url(), &self.name)
    }

    /// Waits for an event, written as `Warning DoesNotFit`, and returns the message of each such.
    #[track_caller]
    pub fn events(&self, wanted: &str) -> Vec<String> {
        let (type_, reason) = wanted.split_once(' ').expect("a type and a reason");
        let about = format!("involvedObject.kind=ModelDeployment,involvedObject.name={}", self.name);
        let events = || self.namespace.get("events", &format!("--field-selector={about},type={type_},reason={reason}"));
        let events = until(events, |events| !list(&events["items"]).is_empty());
        list(&events["items"]).iter().map(|event| text(&event["message"]).into()).collect()
    }

    /// Asks a question through the Service, under `served_name`, and checks the answer.
    #[track_caller]
    pub fn answers_as(&self, served_name: &str) {
        let url = format!("{}/v1/chat/completions", self.url());
        let question = json!({"role": "user", "content": "What is the capital of France?"});
        let request = json!({"model": served_name, "messages": [question], "max_tokens": 16, "temperature": 0});
        let response = eventually(|| client().post(&url).json(&request).send().map_err(|error| format!("{error:?}")));
        let reply: Value = response.json().expect("the reply is JSON");
        assert!(text(&reply["choices"][0]["message"]["content"]).contains("Paris"), "{reply}");
    }
}
