//! Leader election by a Lease, with the timings of Kubernetes's own controllers.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::PostParams;
use kube::{Api, Client};
use plimsoll_api::labels::MANAGER;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::status::cause::in_words;

/// A Lease that has not changed for this long is free. Each operator times that itself, so clocks need not agree.
const LASTS: Duration = Duration::from_secs(15);
/// A leader that has not renewed for this long stops, well before another can start.
const RENEW_WITHIN: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
}

/// The version of the Lease that was last read, and since when it has been that.
type Seen = Option<(Option<String>, Instant)>;

impl Election {
    /// Operators that watch different namespaces do not compete.
    pub fn new(client: &Client, watched: Option<&str>, identity: &str) -> Self {
        let name = watched.map_or(MANAGER.into(), |namespace| format!("{MANAGER}-{namespace}"));
        Self { leases: Api::default_namespaced(client.clone()), name, identity: identity.into() }
    }

    /// Returns once this operator leads, with the time from which its term counts.
    pub async fn win(&self) -> Instant {
        let mut seen = None;
        loop {
            let began = Instant::now();
            if timeout(RENEW_WITHIN, self.try_to_hold(&mut seen)).await == Ok(true) {
                return began;
            }
            sleep(PAUSE).await;
        }
    }

    /// Returns once it leads no longer.
    pub async fn keep(&self, mut renewed: Instant) {
        let renew = async || {
            sleep(PAUSE).await;
            self.win().await
        };
        while let Ok(began) = timeout_at(renewed + RENEW_WITHIN, renew()).await {
            renewed = began;
        }
    }

    /// Lets the next operator start at once. If that fails, it starts when the Lease runs out.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.name).await.ok()?;
            lease.spec.as_mut()?.holder_identity.take_if(|holder| *holder == self.identity)?;
            self.leases.replace(&self.name, &PostParams::default(), &lease).await.ok()
        };
        _ = timeout(PAUSE, release).await;
    }

    async fn try_to_hold(&self, seen: &mut Seen) -> bool {
        let attempt = async {
            let params = PostParams::default();
            let stored = self.leases.get_opt(&self.name).await?;
            let Some(lease) = stored else {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
                let spec = claim(LeaseSpec::default(), &self.identity, Duration::ZERO);
                return self.leases.create(&params, &Lease { metadata, spec }).await.map(|_| true);
            };
            seen.take_if(|(version, _)| *version != lease.metadata.resource_version);
            let (_, since) = seen.get_or_insert_with(|| (lease.metadata.resource_version.clone(), Instant::now()));
            match claim(lease.spec.unwrap_or_default(), &self.identity, since.elapsed()) {
                // The version in the metadata lets only one of several claims through.
                spec @ Some(_) => {
                    self.leases.replace(&self.name, &params, &Lease { spec, ..lease }).await.map(|_| true)
                }
                None => Ok(false),
            }
        };
        attempt.await.unwrap_or_else(|error| {
            if !matches!(&error, kube::Error::Api(status) if status.code == 409) {
                tracing::warn!(lease = self.name, error = in_words(&error), "cannot claim the Lease");
            }
            false
        })
    }
}

/// The Lease as held by `identity`, unless another has it.
fn claim(last: LeaseSpec, identity: &str, unchanged_for: Duration) -> Option<LeaseSpec> {
    let now = Some(MicroTime(Timestamp::now()));
    match last.holder_identity.as_deref().unwrap_or_default() {
        holder if holder == identity => Some(LeaseSpec { renew_time: now, ..last }),
        holder if holder.is_empty() || unchanged_for >= LASTS => Some(LeaseSpec {
            holder_identity: Some(identity.into()),
            lease_duration_seconds: LASTS.as_secs().try_into().ok(),
            lease_transitions: Some(last.lease_transitions.map_or(0, |count| count.saturating_add(1))),
            acquire_time: now.clone(),
            renew_time: now,
            ..last
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anothers_lease_is_taken_only_once_it_has_run_out() {
        let first = claim(LeaseSpec::default(), "a", Duration::ZERO).unwrap();
        let after = |identity, seconds| {
            let claimed = claim(first.clone(), identity, Duration::from_secs(seconds))?;
            claimed.holder_identity.zip(claimed.lease_transitions)
        };
        assert_eq!(
            [after("a", 0), after("b", 14), after("b", 15)],
            [Some(("a".into(), 0)), None, Some(("b".into(), 1))]
        );
    }
}
