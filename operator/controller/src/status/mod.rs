//! Tells the user: the status when it changes, and an event for each change that matters.

pub(crate) mod cause;
mod conditions;
mod events;
pub(crate) mod figures;
mod memory;
pub(crate) mod messages;
pub(crate) mod names;
mod summary;
pub(crate) mod warnings;

use jiff::Timestamp;
use kube::api::PostParams;
use kube::runtime::events::{Recorder, Reporter};
use kube::{Api, Client, Resource};
use plimsoll_api::labels::MANAGER;
use serde_json::json;

pub(crate) use self::summary::{Findings, Summary};
use crate::resource::model::ModelResource;
use crate::status::cause::{in_words, namespace_is_ending};

pub(crate) async fn publish(client: &Client, model: &ModelResource, summary: &Summary) -> Result<(), kube::Error> {
    if summary.status == model.status {
        return Ok(());
    }
    let update = json!({
        "apiVersion": ModelResource::api_version(&()),
        "kind": ModelResource::kind(&()),
        "metadata": {"name": model.name(), "resourceVersion": model.metadata.resource_version},
        "status": summary.status,
    });
    let params = PostParams { field_manager: Some(MANAGER.into()), dry_run: false };
    let models = Api::<ModelResource>::namespaced(client.clone(), model.namespace());
    match models.replace_subresource("status", model.name(), &params, &update).await {
        // The resource has changed since it was read. That brings another pass, so no event is given twice.
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => return Ok(()),
        written => written?,
    };

    for event in events::between(model, summary) {
        tracing::info!(reason = event.reason, "{}", event.note.as_deref().unwrap_or_default());
        // A recorder that was kept would fold this into any recent event of the same reason, and lose its message.
        let recorder = Recorder::new(client.clone(), Reporter::from(MANAGER));
        if let Err(error) = recorder.publish(&event, &model.object_ref(&())).await
            && !namespace_is_ending(&error)
        {
            tracing::warn!(error = in_words(&error), "cannot record an event");
        }
    }
    Ok(())
}

/// The API server stores no finer, and a time must compare equal with its stored self.
pub(crate) fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

/// At most `most` bytes of `text`.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    match text.len() <= most {
        true => text.into(),
        false => format!("{}...", &text[..text.floor_char_boundary(most - 3)]),
    }
}

#[cfg(test)]
mod tests;
