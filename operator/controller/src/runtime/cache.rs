//! The operator's view of the cluster: its resources, and the objects that carry its label.

use std::fmt::Debug;
use std::sync::Arc;

use futures::stream::{self, BoxStream, Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use plimsoll_api::{HeldRequests, labels};
use serde::de::DeserializeOwned;

use crate::resource::model::{ModelResource, owns};
use crate::runtime::options::Installation;
use crate::runtime::slim;
use crate::status::names::ServedNames;

/// A page of whole objects is many times the size of what is kept of them.
const PAGE: u32 = 25;

/// Each kind is kept without the parts that no step reads, so that a thousand models take little memory.
#[derive(Clone)]
pub(crate) struct Cache {
    pub models: Store<ModelResource>,
    pub deployments: Store<Deployment>,
    pub replica_sets: Store<ReplicaSet>,
    pub services: Store<Service>,
    pub budgets: Store<PodDisruptionBudget>,
    pub jobs: Store<Job>,
    pub pods: Store<Pod>,
    /// The gateways', if there are any.
    leases: Option<Store<Lease>>,
}

/// Which resources a change in the cluster bears on.
enum Concern {
    /// It has changed itself, which may bear on those that serve one of its names.
    Resource(ObjectRef<ModelResource>),
    ModelResource(ObjectRef<ModelResource>),
    Models(Vec<ObjectRef<ModelResource>>),
    /// Those in this namespace that wait for an inspection.
    Inspection(Option<String>),
    /// A watch has started again, and may have missed anything.
    All,
}

/// Starts the watches. They run for as long as the stream is polled, and it names the resources to reconcile.
pub(crate) fn watch(
    client: &Client,
    installation: &Installation,
) -> (Cache, impl Stream<Item = ObjectRef<ModelResource>> + Unpin + use<>) {
    let all = Watch { client, namespace: installation.watch_namespace.as_deref(), labels: String::new() };
    let ours = Watch { labels: format!("{}={}", labels::MANAGED_BY, labels::MANAGER), ..all };
    let gateways = Watch { namespace: Some(client.default_namespace()), labels: labels::DEMAND.into(), ..all };

    let (models, model_changes) = all.reflect(slim::model, |model| Some(Concern::Resource(model.into())));
    let (deployments, deployment_changes) = ours.reflect(slim::deployment, by_label);
    let (replica_sets, replica_set_changes) = ours.reflect(slim::replica_set, by_label);
    let (services, service_changes) = ours.reflect(|service: &mut Service| service.spec = None, by_label);
    let (budgets, budget_changes) =
        ours.reflect(|budget: &mut PodDisruptionBudget| (budget.spec, budget.status) = (None, None), by_label);
    let (jobs, job_changes) = ours.reflect(|job: &mut Job| job.spec = None, by_label);
    let (pods, pod_changes) = ours.reflect(slim::pod, by_label);
    let (leases, lease_changes) =
        installation.gateway_url.as_ref().map(|_| gateways.reflect(|_| {}, by_request)).unzip();

    let cache = Cache { models: models.clone(), deployments, replica_sets, services, budgets, jobs, pods, leases };
    let changes = [
        model_changes,
        deployment_changes,
        replica_set_changes,
        service_changes,
        budget_changes,
        job_changes,
        pod_changes,
    ];
    let changes = stream::select_all(changes.into_iter().chain(lease_changes));
    let mut served = ServedNames::default();
    let to_reconcile = changes.flat_map(move |concern| {
        stream::iter(match concern {
            Concern::Resource(model) => [named(served.note(&models, &model)), vec![model]].concat(),
            Concern::ModelResource(model) => vec![model],
            Concern::Models(models) => models,
            Concern::Inspection(namespace) => {
                named(models.state_filter(|model| model.metadata.namespace == namespace && model.awaits_inspection()))
            }
            Concern::All => named(models.state()),
        })
    });
    (cache, to_reconcile)
}

pub(crate) fn named(models: Vec<Arc<ModelResource>>) -> Vec<ObjectRef<ModelResource>> {
    models.iter().map(|model| ObjectRef::from_obj(&**model)).collect()
}

fn by_request(lease: &Lease) -> Option<Concern> {
    let HeldRequests { counts, key_checks } = HeldRequests::of_lease(lease, Timestamp::now());
    let paths = counts.keys().chain(key_checks.keys()).filter_map(|path| path.split_once('/'));
    Some(Concern::Models(paths.map(|(namespace, name)| ObjectRef::new(name).within(namespace)).collect()))
}

/// The resource that a child, or a pod of one, is for.
pub(crate) fn model_of(object: &impl Resource) -> Option<ObjectRef<ModelResource>> {
    Some(ObjectRef::new(object.labels().get(labels::MODEL)?).within(&object.namespace()?))
}

fn by_label(object: &impl Resource) -> Option<Concern> {
    if object.labels().contains_key(labels::INSPECTION) {
        return Some(Concern::Inspection(object.namespace()));
    }
    if let Some(name) = object.labels().get(labels::KEY_OF) {
        return Some(Concern::ModelResource(ObjectRef::new(name).within(&object.namespace()?)));
    }
    model_of(object).map(Concern::ModelResource)
}

/// Which objects of a kind to watch.
struct Watch<'a> {
    client: &'a Client,
    namespace: Option<&'a str>,
    labels: String,
}

impl Watch<'_> {
    fn reflect<K>(
        &self,
        slim: fn(&mut K),
        concern: fn(&K) -> Option<Concern>,
    ) -> (Store<K>, BoxStream<'static, Concern>)
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + DeserializeOwned
            + Send
            + Sync
            + 'static,
    {
        let writer = Writer::default();
        let store = writer.as_reader();
        let client = self.client.clone();
        let api = match self.namespace {
            Some(namespace) => Api::<K>::namespaced(client, namespace),
            None => Api::all(client),
        };
        let events = watcher(api, watcher::Config::default().page_size(PAGE).labels(&self.labels))
            .default_backoff()
            .modify(move |object| {
                object.meta_mut().managed_fields = None;
                slim(object);
            });
        let concerns = events.reflect(writer).filter_map(move |event| {
            std::future::ready(match event {
                Ok(Event::Apply(object) | Event::Delete(object)) => concern(&object),
                // The store shows a listing only once it is whole.
                Ok(Event::Init | Event::InitApply(_)) => None,
                Ok(Event::InitDone) => Some(Concern::All),
                Err(error) => {
                    tracing::warn!(kind = %K::kind(&()), %error, "a watch failed, and will start again");
                    None
                }
            })
        });
        (store, concerns.boxed())
    }
}

impl Cache {
    /// Returns once every kind has been listed. Before that, an object that exists would seem to be missing.
    pub async fn filled(&self) {
        // Waiting fails only if the watches were dropped, and then nothing is reconciled.
        let _ = futures::try_join!(
            self.models.wait_until_ready(),
            self.deployments.wait_until_ready(),
            self.replica_sets.wait_until_ready(),
            self.services.wait_until_ready(),
            self.budgets.wait_until_ready(),
            self.jobs.wait_until_ready(),
            self.pods.wait_until_ready(),
        );
        if let Some(leases) = &self.leases {
            let _ = leases.wait_until_ready().await;
        }
    }

    /// What each gateway says that it holds.
    pub fn held(&self, now: Timestamp) -> impl Iterator<Item = HeldRequests> {
        self.leases.iter().flat_map(Store::state).map(move |lease| HeldRequests::of_lease(&lease, now))
    }

    /// The pods of `model`, oldest first.
    pub fn pods_of(&self, model: &ModelResource) -> Vec<Arc<Pod>> {
        let mut pods = self.pods.state_filter(|pod| {
            model.is_beside(pod) && pod.labels().get(labels::MODEL) == model.metadata.name.as_ref()
        });
        pods.sort_by_key(|pod| (pod.creation_timestamp(), pod.name_any()));
        pods
    }
}

/// The object in `store` that has the name of `model`, if `model` owns it.
pub(crate) fn child<K: Resource<DynamicType = ()> + Clone>(store: &Store<K>, model: &ModelResource) -> Option<Arc<K>> {
    child_named(store, model, model.name())
}

pub(crate) fn child_named<K: Resource<DynamicType = ()> + Clone>(
    store: &Store<K>,
    model: &ModelResource,
    name: &str,
) -> Option<Arc<K>> {
    store.get(&ObjectRef::new(name).within(model.namespace())).filter(|object| owns(model, &**object))
}
