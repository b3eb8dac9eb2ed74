//! Takes a request from its first byte to the worker, drawing on the budget at each stage.

use std::sync::Arc;

use axum::body::Body;
use plimsoll_plan::{Bytes, Tokens};
use plimsoll_protocol::Generation;

use crate::allowance::Allowance;
use crate::answer::{Answer, Echo, Writer};
use crate::error::{ApiError, offload};
use crate::http::body;
use crate::replica::Replica;
use crate::request::{Length, Prompt, Request};
use crate::text::prompt;
use crate::worker::Link;

/// Reads a body in one dialect. `Format` is what the dialect needs to remember for its reply.
pub(crate) type Parser<Format> = fn(&[u8]) -> Result<(Request, Format), ApiError>;

/// Returns once the worker has the request. Dropping the future or the answer cancels it.
pub(crate) async fn admit<Format: Send + 'static>(
    replica: &Arc<Replica>,
    body: Body,
    parse: Parser<Format>,
) -> Result<(Answer, Format), ApiError> {
    let (link, ticket) = match replica.open_request() {
        Ok(opened) => opened,
        Err(error) => return Err(body::refuse(body, error).await),
    };
    let body = body::read(body, link.plan().requests.max_body_bytes, &link.budget.queue).await?;

    let working = link.budget.text.wait_for(prompt::worst_cost(body.bytes.len())).await?;
    let (owner, model) = (Arc::clone(replica), Arc::clone(&link));
    let prepared = offload(move || {
        // The work goes on if the client leaves, so it holds the reservations itself.
        let (_working, body) = (working, body);
        let (request, format) = parse(&body.bytes)?;
        let name = owner.resolve_name(request.model.as_deref())?;
        prepare(request, &model).map(|prepared| (prepared, name, format))
    });
    let ((generation, allowance, writer), name, format) = prepared.await??;

    let queued = link.budget.queue.take(Bytes(size_of_val(&generation.prompt[..]) as u64) + writer.size())?;
    let ticket = ticket.holding(allowance.hold(link.budget.output.wait_for(allowance.deposit + writer.size()).await?));
    drop(queued);
    Ok((Answer::start(link, generation, allowance, writer, name, ticket)?, format))
}

fn prepare(request: Request, link: &Link) -> Result<(Generation, Allowance, Writer), ApiError> {
    let (model, limits) = (&link.model, &link.plan().limits);
    let prompt = prompt::tokenize(&request.prompt, model, limits, link.budget.text.size())?;
    let room = limits.max_context.0.saturating_sub(prompt.len());
    let eos = model.eos_tokens.iter().filter(|_| !request.ignore_eos);
    let generation = Generation {
        prompt,
        resumed: Vec::new(),
        max_tokens: match request.length {
            Length::Given(tokens) => tokens,
            Length::UpTo(tokens) => Tokens(tokens.0.min(room).max(1)),
        },
        sampling: request.sampling,
        stop_tokens: request.stop_tokens.iter().chain(eos).copied().collect(),
        logprobs: request.logprobs,
        score_prompt: request.echo && request.logprobs.is_some(),
        logit_bias: Vec::new(),
        min_tokens: Tokens(0),
        constraint: None,
    };
    generation.check(limits, model.vocab)?;
    let allowance = Allowance::new(&generation, matches!(request.length, Length::UpTo(_)), link.budget.output.size())?;

    let text = match &request.prompt {
        Prompt::Text { text, .. } => Some(text.as_str()),
        _ => None,
    };
    let echo = request.echo.then(|| Echo::new(&model.tokenizer, &generation.prompt, text));
    let writer = Writer::new(&model.tokenizer, request, &generation, echo);
    Ok((generation, allowance, writer))
}
