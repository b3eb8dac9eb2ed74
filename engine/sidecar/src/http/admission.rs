//! Takes a request from its first byte until it is known to be valid, drawing on the budget at each stage.

use std::sync::Arc;

use plimsoll_model::Task;
use plimsoll_plan::Bytes;
use plimsoll_protocol::KeyId;
use plimsoll_telemetry::User;

use super::body::Incoming;
use crate::answer::{Answer, Journal, ValidatedRequest};
use crate::budget::Ask;
use crate::dialect::common::{Fields, Parser, Reply, json};
use crate::error::ApiError;
use crate::keys::KeyName;
use crate::replica::{Permit, Replica, ServedModel, Serving};
use crate::request::Nonce;
use crate::text::prompt;

/// What clients of TGI and SGLang send, since those servers do not read the name. The last is `huggingface_hub`'s.
const ANY_MODEL: [&str; 3] = ["tgi", "default", "dummy"];

/// A journal may be this many times the limit on a body: 32 bytes for each token of the context, where one takes about 8.
const JOURNAL_TO_BODY: usize = 2;

/// Opens a request, reads its body, and gives that to `task` on the text threads.
pub(super) async fn receive<T: Send + 'static>(
    replica: &Arc<Replica>,
    key: KeyId,
    body: &mut Incoming,
    task: impl FnOnce(&Fields, Option<Journal>, &Replica, &Serving) -> Result<T, ApiError> + Send + 'static,
) -> Result<(T, Arc<Serving>, Permit), ApiError> {
    let (serving, permit) = match Permit::open(replica, key) {
        Ok(opened) => opened,
        Err(error) => return Err(body.refuse(error).await),
    };
    let (limit, journal) = (serving.plan().requests.max_body_bytes, body.journal);
    let of_journal = Bytes(journal.unwrap_or(0) as u64).min(limit * JOURNAL_TO_BODY);
    let body = body.read(limit + of_journal, &serving.budget, key).await?;
    let length = body.bytes.len().saturating_sub(journal.unwrap_or(0));
    // Its text and its tokens, as they grow.
    let parsed = (of_journal > Bytes(0)).then(|| serving.budget.enqueue(key, of_journal * 4)).transpose()?;

    let working = serving.budget.text.wait_for(Ask::bytes(key, prompt::worst_cost(length))).await;
    let (replica, shared) = (Arc::clone(replica), Arc::clone(&serving));
    let outcome = serving.budget.offload(key, body.bytes.len(), move || {
        // The work goes on if the client leaves, so it holds the reservations itself.
        let (_working, mut body) = (working, body);
        let (own, rest) = body.bytes.split_at_mut(length);
        let journal = journal.map(|_| Journal::parse(rest)).transpose()?;
        json::mend_surrogates(own);
        let mut fields = Fields::of_body(own)?;
        fields.nonce = journal.as_ref().map_or_else(Nonce::new, |journal| journal.nonce);
        drop(parsed);
        task(&fields, journal, &replica, &shared)
    });
    let outcome = outcome.await??;
    Ok((outcome, serving, permit))
}

/// Returns an answer that has yet to wait for its room. Dropping the future or the answer cancels the request.
pub(super) async fn admit(
    replica: &Arc<Replica>,
    key: KeyName,
    body: &mut Incoming,
    (task, parse): (Task, Parser),
) -> Result<(Answer, Box<dyn Reply>), ApiError> {
    let id = key.id();
    let prepare = move |fields: &Fields, journal, replica: &Replica, serving: &Serving| {
        if serving.model.task() != task {
            return Err(wrong_task(serving.model.task(), task));
        }
        let (request, reply) = parse(fields, &serving.model)?;
        // SGLang's and TGI's words for an adapter count on every route, or the base would answer in its place.
        let adapter = fields.get::<String>("lora_path")?.or(fields.get("adapter_id")?);
        let served = Arc::new(served_model(replica, adapter.as_deref().or(request.model.as_deref()))?);
        let validated = ValidatedRequest::prepare(request, (fields.nonce, journal), &key, &served, serving)?;
        let adapter = served.adapter.as_ref().map(|_| served.name.clone()).unwrap_or_default();
        Ok((validated, (served.name.clone(), User { key: key.as_str().into(), adapter }), reply))
    };
    let ((mut validated, names, reply), serving, permit) = receive(replica, id, body, prepare).await?;
    validated.check_constraints(&serving).await?;
    Ok((Answer::new(validated, names, serving, permit), reply))
}

fn wrong_task(own: Task, asked: Task) -> ApiError {
    let routes = match own {
        Task::Generate => "/v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /generate",
        Task::Embed => "/v1/embeddings and /embed",
        Task::Rerank => "/v1/rerank, /v2/rerank and /rerank",
    };
    ApiError::invalid(
        "model",
        format!("this route is for the task {asked}, but the model's task is {own}: it serves {routes}"),
    )
}

pub(super) fn served_model(replica: &Replica, asked: Option<&str>) -> Result<ServedModel, ApiError> {
    let is_any = asked.is_some_and(|name| ANY_MODEL.contains(&name));
    match replica.resolve_name(asked) {
        Err(ApiError::UnknownModel { .. }) if is_any => replica.resolve_name(None),
        outcome => outcome,
    }
}
