//! Keeps the directory as the cluster is. While the API server is away, the last that was known stands.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use plimsoll_api::labels;
use serde::de::DeserializeOwned;

use super::read;
use crate::{Gateway, ModelId, Stage};

pub(super) async fn follow(gateway: &Gateway, client: &Client, namespace: Option<&str>) {
    let (all, directory) = (Config::default().page_size(100), &gateway.directory);
    let ours = all.clone().labels(&format!("{}={}", labels::MANAGED_BY, labels::MANAGER));
    let mut models = Mirror::new(read::listing, |id, _, listing| directory.set_model(id, listing));
    let mut pods = Mirror::new(read::endpoint, |id, pod, endpoint| directory.set_replica(id, pod, endpoint));
    let mut checkers = Mirror::new(read::checker, |id, pod, checker| directory.set_checker(id, pod, checker));
    let (mut model_events, mut pod_events) = (events(client, namespace, all), events(client, namespace, ours));
    loop {
        tokio::select! {
            Some(event) = model_events.next() => models.apply(&event),
            Some(event) = pod_events.next() => {
                pods.apply(&event);
                checkers.apply(&event);
            }
            else => return,
        }
        if models.is_filled && pods.is_filled && *gateway.stage.borrow() == Stage::Starting {
            tracing::info!(models = models.known.len(), replicas = pods.known.len(), "taking requests");
            gateway.stage.send_replace(Stage::Serving);
        }
    }
}

fn events<K>(client: &Client, namespace: Option<&str>, config: Config) -> futures::stream::BoxStream<'static, Event<K>>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let api = namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let warn = |error: &_| tracing::warn!(kind = %K::kind(&()), %error, "a watch failed, and will start again");
    watcher(api, config).default_backoff().inspect_err(warn).filter_map(async |event| event.ok()).boxed()
}

/// Passes on what each object of one kind says, and takes it back when the object no longer does.
struct Mirror<K, T, F> {
    read: fn(&K) -> Option<(ModelId, T)>,
    set: F,
    /// The model that each object is about, by the object's namespace and name.
    known: HashMap<(String, String), ModelId>,
    /// During a listing, those that it has yet to show. They were deleted while no watch ran, if it never does.
    unseen: HashSet<(String, String)>,
    is_filled: bool,
}

impl<K: Resource, T, F: Fn(&ModelId, &str, Option<T>)> Mirror<K, T, F> {
    fn new(read: fn(&K) -> Option<(ModelId, T)>, set: F) -> Self {
        Self { read, set, known: HashMap::new(), unseen: HashSet::new(), is_filled: false }
    }

    fn apply(&mut self, event: &Event<K>) {
        let key = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => self.unseen = self.known.keys().cloned().collect(),
            Event::InitApply(object) | Event::Apply(object) => self.update(key(object), (self.read)(object)),
            Event::Delete(object) => self.update(key(object), None),
            Event::InitDone => {
                std::mem::take(&mut self.unseen).into_iter().for_each(|key| self.update(key, None));
                self.is_filled = true;
            }
        }
    }

    fn update(&mut self, key: (String, String), says: Option<(ModelId, T)>) {
        self.unseen.remove(&key);
        if let Some(before) = self.known.remove(&key).filter(|before| says.as_ref().is_none_or(|(id, _)| id != before))
        {
            (self.set)(&before, &key.1, None);
        }
        if let Some((id, value)) = says {
            (self.set)(&id, &key.1, Some(value));
            self.known.insert(key, id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use k8s_openapi::api::core::v1::Pod;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_went_or_changed_its_model_between_two_listings_is_taken_back() {
        let pod = |name, model| json!({"metadata": {"name": name, "labels": {"model": model}}});
        let said = RefCell::new(Vec::new());
        let mut mirror = Mirror::new(
            |pod: &Pod| Some((ModelId::new("team", &pod.labels()["model"]), ())),
            |id, pod, value| said.borrow_mut().push(format!("{}{pod} {id}", if value.is_some() { '+' } else { '-' })),
        );
        for listing in [[pod("a", "x"), pod("b", "x")], [pod("b", "y"), pod("c", "x")]] {
            said.take();
            let pods = listing.map(|pod| Event::InitApply(serde_json::from_value(pod).unwrap()));
            [Event::Init].into_iter().chain(pods).chain([Event::InitDone]).for_each(|event| mirror.apply(&event));
        }
        assert_eq!(said.take(), ["-b team/x", "+b team/y", "+c team/x", "-a team/x"]);
    }
}
