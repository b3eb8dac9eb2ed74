//! The body of SGLang's `/generate`.

use std::sync::Arc;

use plimsoll_plan::Tokens;

use super::reply::{PromptOptions, Results};
use crate::dialect::common::{Fields, Form, Parsed, Unsupported, at_most_one, decode};
use crate::error::ApiError;
use crate::request::{Delivery, Length, Request, Settings};

const DEFAULT_MAX_TOKENS: Tokens = Tokens(128);
const MAX_ID: usize = 128;
const MAX_SAMPLING_BYTES: usize = 1 << 20;

const UNSUPPORTED: &Unsupported = &[
    ("input_embeds", &[]),
    ("image_data", &["[]"]),
    ("video_data", &["[]"]),
    ("audio_data", &["[]"]),
    ("token_ids_logprob", &["[]"]),
    ("session_params", &[]),
    ("custom_logit_processor", &[]),
    ("return_hidden_states", &["false"]),
];
const UNSUPPORTED_SAMPLING: &Unsupported =
    &[("ebnf", &[]), ("structural_tag", &[]), ("stop_regex", &["[]"]), ("custom_params", &["{}"])];

/// These have one value for all of the prompts, or a list with one for each.
const FOR_EACH: [&str; 6] =
    ["sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num", "cache_salt", "extra_key"];

pub(crate) fn parse(fields: &Fields) -> Parsed {
    fields.refuse(UNSUPPORTED)?;
    let input = match (fields.raw("text"), fields.raw("input_ids")) {
        (Some(_), None) => "text",
        (None, Some(_)) => "input_ids",
        _ => return Err(ApiError::invalid("text", "give one of text and input_ids, or TGI's inputs")),
    };
    let (prompts, is_list) = fields.prompts(input, true)?;
    let each = fields.for_each(&FOR_EACH, prompts.len())?;
    // One large `sampling_params` beside a list of something else is copied for each prompt.
    let size: usize = each.iter().filter_map(|fields| fields.raw("sampling_params")).map(str::len).sum();
    if size > MAX_SAMPLING_BYTES {
        let problem =
            format!("sampling_params for each prompt make {size} bytes, but the limit is {MAX_SAMPLING_BYTES}");
        return Err(ApiError::invalid("sampling_params", problem));
    }
    let each = each.iter().map(settings).collect::<Result<Vec<_>, _>>()?;
    let ids = fields.for_each(&["rid"], prompts.len())?.iter().map(id).collect::<Result<Vec<_>, _>>()?;

    let (mut paired, mut options, mut choices) = (Vec::new(), Vec::new(), 0);
    for ((prompt, (settings, scored_from)), id) in prompts.into_iter().zip(each.iter().cycle()).zip(ids.iter().cycle())
    {
        options.push(PromptOptions {
            first_choice: choices,
            id: id.clone(),
            logprobs: settings.logprobs,
            scored_from: *scored_from,
        });
        choices = settings.samples.saturating_add(choices);
        paired.push((prompt, Arc::clone(settings)));
    }
    let reply = Results::new(
        options,
        is_list || choices > 1,
        fields.flag("return_text_in_logprobs", false)?,
        fields.nonce.bits,
    );
    let delivery = if fields.flag("stream", false)? { Delivery::Cumulative } else { Delivery::Whole };
    Ok((Request { model: None, prompts: paired, delivery }, Box::new(reply)))
}

fn id(fields: &Fields) -> Result<Option<String>, ApiError> {
    match fields.raw("rid").map(|json| decode::<String>("rid", json)).transpose()? {
        Some(id) if id.len() > MAX_ID => Err(ApiError::invalid("rid", format!("rid is over {MAX_ID} bytes"))),
        id => Ok(id),
    }
}

/// One prompt's settings, and the position from which its tokens are to be listed with their scores.
fn settings(fields: &Fields) -> Result<(Arc<Settings>, Option<usize>), ApiError> {
    let given = fields.object("sampling_params")?;
    given.refuse(UNSUPPORTED_SAMPLING)?;
    let (max_tokens, min_tokens) =
        (given.count("max_new_tokens")?, Tokens(given.count("min_new_tokens")?.unwrap_or(0)));
    let default_length = if given.is_null("max_new_tokens") { Length::REST_OF_CONTEXT } else { DEFAULT_MAX_TOKENS };

    let alternatives = fields.count("top_logprobs_num")?.unwrap_or(0);
    let logprobs = fields.flag("return_logprob", false)?.then_some(alternatives);
    let is_unscored = fields.get("logprob_start_len")? == Some(-1.0);
    let scored_from = if is_unscored { None } else { fields.count("logprob_start_len")? };
    let defaults = Settings::default();
    let settings = Settings {
        samples: given.positive("n")?.unwrap_or(1),
        length: Length::given_or(max_tokens, default_length.max(min_tokens)),
        sampling: given.sampling(defaults.sampling)?,
        seed: given.seed("sampling_seed")?.or(given.seed("seed")?),
        logit_bias: given.logit_bias()?,
        structure: at_most_one([
            given.structure("regex", Form::Regex, "regex")?,
            given.structure("json_schema", Form::Schema, "json_schema")?,
        ])?,
        min_tokens,
        stop_strings: given.stop_strings("stop")?,
        stop_tokens: given.get("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: given.flag("ignore_eos", false)?,
        keep_stop: given.flag("no_stop_trim", false)?,
        skip_special_tokens: given.flag("skip_special_tokens", true)?,
        logprobs,
        prompt_logprobs: scored_from.and(logprobs),
        cache_salt: fields.cache_salt(defaults.cache_salt)?,
        ..defaults
    };
    Ok((Arc::new(settings), scored_from))
}
