//! Finds a model by its resource's name, or by its name in the API.

pub(crate) mod model;
pub(crate) mod replica;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use plimsoll_api::name_rank;

use self::model::{Listing, ModelId, ModelState, View};
use crate::directory::replica::{Endpoint, Replica};
use crate::error::Error;
use crate::hold::key::KeyChecker;
use crate::lock;

/// The models, and their ready replicas.
#[derive(Default)]
pub struct Directory(Mutex<BTreeMap<ModelId, Arc<ModelState>>>);

impl Directory {
    /// Records what a resource says, or that it is gone.
    pub fn set_model(&self, id: &ModelId, listing: Option<Listing>) {
        self.change(id, |view| view.listing = listing.map(Arc::new));
    }

    /// Records where the pod `name` takes requests, or that it takes none. Those that it has go on.
    pub fn set_replica(&self, id: &ModelId, name: &str, endpoint: Option<Endpoint>) {
        self.change(id, |view| {
            view.replicas.retain(|replica| replica.name != name || Some(&replica.endpoint) == endpoint.as_ref());
            if view.replicas.iter().all(|replica| replica.name != name) {
                view.replicas.extend(endpoint.map(|endpoint| Replica::new(id, name, endpoint)));
            }
        });
    }

    /// Records where the pod `name` checks API keys, or that it does not.
    pub fn set_checker(&self, id: &ModelId, name: &str, checker: Option<KeyChecker>) {
        self.change(id, |view| {
            view.checkers.remove(name);
            view.checkers.extend(checker.map(|checker| (name.into(), checker)));
        });
    }

    fn change(&self, id: &ModelId, change: impl FnOnce(&mut View)) {
        let mut models = lock(&self.0);
        let model = models
            .entry(id.clone())
            .or_insert_with(|| Arc::new(ModelState { id: id.clone(), ..ModelState::default() }));
        model.view.send_modify(change);
        if matches!(&*model.view.borrow(), View { listing: None, replicas, checkers } if replicas.is_empty() && checkers.is_empty())
        {
            models.remove(id);
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<ModelState>> {
        lock(&self.0).values().cloned().collect()
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Result<Arc<ModelState>, Error> {
        let model = lock(&self.0).get(&ModelId::new(namespace, name)).cloned();
        model.filter(|model| model.listing().is_ok()).ok_or_else(|| Error::unknown_model(namespace, name))
    }

    /// The models of one namespace, in the order of their names.
    pub(crate) fn within(&self, namespace: &str) -> Vec<(Arc<ModelState>, Arc<Listing>)> {
        let models = lock(&self.0);
        let within = models.range(ModelId::new(namespace, "")..).take_while(|(id, _)| id.namespace == namespace);
        within.filter_map(|(_, it)| Some((it.clone(), it.listing().ok()?))).collect()
    }

    /// The model that `name` means in `namespace`, and a name that its replicas answer to.
    pub(crate) fn named(&self, namespace: &str, name: &str) -> Result<(Arc<ModelState>, String), Error> {
        let serves = |listing: &Listing| listing.served_names.iter().any(|served| served == name);
        let namesake = self.get(namespace, name).and_then(|model| Ok((model.listing()?, model)));
        if let Ok((listing, model)) = &namesake
            && serves(listing)
            && !listing.is_pending
        {
            return Ok((model.clone(), name.into()));
        }
        let listed = self.within(namespace);
        let serving = listed.iter().filter(|(_, listing)| serves(listing));
        match serving.min_by_key(|(model, listing)| rank(model, listing, name)) {
            Some((model, _)) => Ok((model.clone(), name.into())),
            None => namesake.map(|(listing, model)| (model, listing.served_names.first().map_or(name, |it| it).into())),
        }
    }
}

/// A name means the model of least rank. One that is pending may never serve, so it takes no name from one that does.
pub(crate) fn rank<'a>(model: &'a ModelState, listing: &Listing, name: &str) -> impl Ord + use<'a> {
    (listing.is_pending, name_rank(&model.id.name, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_its_namesake_or_the_first_by_name_whatever_their_ages_and_never_a_neighbours() {
        let directory = Directory::default();
        for (created, namespace, name, served) in [
            (2, "team", "first", &["first", "org/id", "new"][..]),
            (1, "team", "new", &["new", "org/id"]),
            (3, "team", "renamed", &["alias"]),
            (0, "team-b", "other", &["other", "org/id"]),
        ] {
            let served_names = served.iter().map(|&name| name.into()).collect();
            let listing = Listing { served_names, created, ..Listing::default() };
            directory.set_model(&ModelId::new(namespace, name), Some(listing));
        }
        let find = |name| directory.named("team", name).map(|(model, served)| format!("{} as {served}", model.id));
        assert_eq!(find("new").unwrap(), "team/new as new");
        assert_eq!(find("org/id").unwrap(), "team/first as org/id");
        assert_eq!(find("renamed").unwrap(), "team/renamed as alias");
        assert!(find("other").is_err() && find("team-b/other").is_err());

        directory.set_model(&ModelId::new("team", "first"), None);
        assert_eq!(find("org/id").unwrap(), "team/new as org/id");
        assert_eq!(directory.all().len(), 3);
    }
}
