//! Finds a model by its resource's name, or by its name in the API.

pub(crate) mod model;
pub(crate) mod replica;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use plimsoll_api::name_rank;

use self::model::{Listing, ModelId, ModelState, View};
use crate::balance::{prefix, split};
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

    /// The models that `name` means in `namespace`, by rank.
    pub(crate) fn named(&self, namespace: &str, name: &str) -> Result<Named, Error> {
        let mut serving = self.within(namespace);
        serving.retain(|(_, listing)| listing.served_names.iter().any(|served| served == name));
        serving.sort_by(|one, other| rank(&one.0, &one.1, name).cmp(&rank(&other.0, &other.1, name)));
        if let Some(is_pending) = serving.first().map(|(_, listing)| listing.is_pending) {
            serving.retain(|(_, listing)| listing.is_pending == is_pending);
            return Ok(Named { serving, name: name.into() });
        }
        let namesake = self.get(namespace, name)?;
        let listing = namesake.listing()?;
        Ok(Named {
            name: listing.served_names.first().map_or(name, |it| it).into(),
            serving: vec![(namesake, listing)],
        })
    }
}

/// What a name means.
pub(crate) struct Named {
    /// At least one.
    pub serving: Vec<(Arc<ModelState>, Arc<Listing>)>,
    /// A name that their replicas answer to.
    pub name: String,
}

impl Named {
    /// Those that may have a request of `conversation`, best first.
    pub fn sides(self, conversation: impl FnOnce() -> u64) -> Vec<Arc<ModelState>> {
        let side = |(model, listing): (Arc<ModelState>, Arc<Listing>)| {
            let seed = prefix::hash(&model.id);
            (model, seed, listing.traffic_weight)
        };
        split::order(self.serving.into_iter().map(side).collect(), conversation)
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
        let find = |name| directory.named("team", name).map(|it| format!("{} as {}", it.serving[0].0.id, it.name));
        assert_eq!(find("new").unwrap(), "team/new as new");
        assert_eq!(find("org/id").unwrap(), "team/first as org/id");
        assert_eq!(find("renamed").unwrap(), "team/renamed as alias");
        assert!(find("other").is_err() && find("team-b/other").is_err());

        directory.set_model(&ModelId::new("team", "first"), None);
        assert_eq!(find("org/id").unwrap(), "team/new as org/id");
        assert_eq!(directory.all().len(), 3);
    }
}
