//! Finds a model by its resource's name, or by its name in the API.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::error::Error;
use crate::lock;
use crate::model::{Listing, Model, ModelId, View};
use crate::replica::{Endpoint, Replica};

/// The models, and their ready replicas.
#[derive(Default)]
pub struct Directory(Mutex<BTreeMap<ModelId, Arc<Model>>>);

impl Directory {
    /// Records what a resource says, or that it is gone.
    pub fn set_model(&self, id: &ModelId, listing: Option<Listing>) {
        self.change(id, |view| view.listing = listing.map(Arc::new));
    }

    /// Records where the pod `name` takes requests, or that it takes none. Those that it has go on.
    pub fn set_replica(&self, id: &ModelId, name: &str, endpoint: Option<Endpoint>) {
        self.change(id, |view| {
            view.replicas.retain(|replica| replica.name != name || Some(replica.endpoint) == endpoint);
            if view.replicas.iter().all(|replica| replica.name != name) {
                view.replicas.extend(endpoint.map(|endpoint| Replica::new(id, name, endpoint)));
            }
        });
    }

    fn change(&self, id: &ModelId, change: impl FnOnce(&mut View)) {
        let mut models = lock(&self.0);
        let model = models.entry(id.clone()).or_insert_with(|| Arc::new(Model { id: id.clone(), ..Model::default() }));
        model.view.send_modify(change);
        if matches!(&*model.view.borrow(), View { listing: None, replicas } if replicas.is_empty()) {
            models.remove(id);
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<Model>> {
        lock(&self.0).values().cloned().collect()
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Result<Arc<Model>, Error> {
        let model = lock(&self.0).get(&ModelId::new(namespace, name)).cloned();
        model.filter(|model| model.listing().is_ok()).ok_or_else(|| Error::unknown_model(namespace, name))
    }

    /// The models of one namespace, oldest first.
    pub(crate) fn within(&self, namespace: &str) -> Vec<(Arc<Model>, Arc<Listing>)> {
        let models = lock(&self.0);
        let within = models.range(ModelId::new(namespace, "")..).take_while(|(id, _)| id.namespace == namespace);
        let mut listed: Vec<_> = within.filter_map(|(_, it)| Some((it.clone(), it.listing().ok()?))).collect();
        listed.sort_by_key(|(_, listing)| listing.created);
        listed
    }

    /// The model that `name` means in `namespace`, and a name that its replicas answer to.
    ///
    /// If several serve the name, it means the resource that is called so, or else the oldest.
    pub(crate) fn named(&self, namespace: &str, name: &str) -> Result<(Arc<Model>, String), Error> {
        let serves = |listing: &Listing| listing.served_names.iter().any(|served| served == name);
        let namesake = self.get(namespace, name).and_then(|model| Ok((model.listing()?, model)));
        if let Ok((listing, model)) = &namesake
            && serves(listing)
        {
            return Ok((model.clone(), name.into()));
        }
        match self.within(namespace).into_iter().find(|(_, listing)| serves(listing)) {
            Some((model, _)) => Ok((model, name.into())),
            None => namesake.map(|(listing, model)| (model, listing.served_names.first().map_or(name, |it| it).into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_its_namesake_or_the_oldest_that_serves_it_and_never_a_neighbours() {
        let directory = Directory::default();
        for (created, namespace, name, served) in [
            (1, "team", "old", &["old", "org/id", "new"][..]),
            (2, "team", "new", &["new", "org/id"]),
            (3, "team", "renamed", &["alias"]),
            (0, "team-b", "other", &["other", "org/id"]),
        ] {
            let served_names = served.iter().map(|&name| name.into()).collect();
            let listing = Listing { served_names, created, ..Listing::default() };
            directory.set_model(&ModelId::new(namespace, name), Some(listing));
        }
        let find = |name| directory.named("team", name).map(|(model, served)| format!("{} as {served}", model.id));
        assert_eq!(find("new").unwrap(), "team/new as new");
        assert_eq!(find("org/id").unwrap(), "team/old as org/id");
        assert_eq!(find("renamed").unwrap(), "team/renamed as alias");
        assert!(find("other").is_err() && find("team-b/other").is_err());

        directory.set_model(&ModelId::new("team", "old"), None);
        assert_eq!(find("org/id").unwrap(), "team/new as org/id");
        assert_eq!(directory.all().len(), 3);
    }
}
