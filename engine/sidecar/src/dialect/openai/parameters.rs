//! The parameters that completions and chat have in common.

use plimsoll_plan::Tokens;

use crate::dialect::common::{Fields, Form, Unsupported, at_most_one};
use crate::error::ApiError;
use crate::request::cache_scope::CacheSalt;
use crate::request::{Delivery, Settings, Structure, Truncation};
use crate::text::TextModel;

const UNSUPPORTED: &Unsupported = &[
    ("use_beam_search", &["false"]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("logits_processors", &["[]"]),
    ("prompt_embeds", &[]),
    ("structural_tag", &[]),
    ("guided_whitespace_pattern", &[]),
    ("return_tokens_as_token_ids", &["false"]),
    ("ebnf", &[]),
    ("stop_regex", &["[]"]),
    ("thinking_token_budget", &[]),
    ("repetition_detection", &[]),
    ("logprob_token_ids", &["[]"]),
    ("vllm_xargs", &["{}"]),
    ("custom_logit_processor", &[]),
    ("custom_params", &["{}"]),
    ("session_params", &[]),
    ("return_hidden_states", &["false"]),
];
const UNSUPPORTED_STRUCTURES: &Unsupported = &[
    ("structural_tag", &[]),
    ("whitespace_pattern", &[]),
    ("disable_any_whitespace", &["false"]),
    ("disable_additional_properties", &["false"]),
];

/// vLLM's older names, and SGLang's.
const CONSTRAINTS: [(&str, Form); 6] = [
    ("guided_json", Form::Schema),
    ("guided_regex", Form::Regex),
    ("guided_choice", Form::Choice),
    ("guided_grammar", Form::Grammar),
    ("json_schema", Form::Schema),
    ("regex", Form::Regex),
];
/// The fields of `structured_outputs`.
const STRUCTURED_OUTPUTS: [(&str, Form); 5] = [
    ("json", Form::Schema),
    ("json_object", Form::AnyObject),
    ("regex", Form::Regex),
    ("choice", Form::Choice),
    ("grammar", Form::Grammar),
];

/// All but the length, the echo and the log probabilities of the output.
pub(super) fn settings(fields: &Fields, model: &TextModel) -> Result<Settings, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    let samples = fields.positive("n")?.unwrap_or(1);
    if fields.count("best_of")?.is_some_and(|best_of| best_of != samples && best_of != 1) {
        return Err(ApiError::invalid("best_of", "best_of is not supported: leave it out, or set it to n"));
    }
    let prompt_logprobs = fields.count("prompt_logprobs")?;
    if prompt_logprobs.is_some() && fields.delivery()? != Delivery::Whole {
        return Err(ApiError::invalid("prompt_logprobs", "prompt_logprobs cannot be streamed"));
    }
    Ok(Settings {
        samples,
        truncation: truncation(fields)?,
        sampling: fields.sampling(model.defaults.sampling)?,
        seed: fields.seed("seed")?,
        logit_bias: fields.logit_bias()?,
        min_tokens: Tokens(fields.count("min_tokens")?.unwrap_or(0)),
        structure: structure(fields)?,
        stop_strings: fields.stop_strings("stop")?,
        stop_tokens: fields.get("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: fields.flag("ignore_eos", false)?,
        keep_stop: fields.flag("include_stop_str_in_output", false)? | fields.flag("no_stop_trim", false)?,
        skip_special_tokens: fields.flag("skip_special_tokens", true)?,
        list_prompt: fields.flag("return_token_ids", false)?,
        prompt_logprobs,
        cache_salt: fields.cache_salt(CacheSalt::default())?,
        ..Settings::default()
    })
}

fn truncation(fields: &Fields) -> Result<Option<Truncation>, ApiError> {
    fields.refuse(&[("truncation_side", &["\"left\""])])?;
    if fields.get("truncate_prompt_tokens")? == Some(-1.0) {
        return Ok(Some(Truncation::ToFit));
    }
    Ok(fields.positive("truncate_prompt_tokens")?.map(|tokens| Truncation::To(Tokens(tokens))))
}

pub(super) fn structure(fields: &Fields) -> Result<Option<Structure>, ApiError> {
    let outputs = fields.object("structured_outputs")?;
    outputs.refuse(UNSUPPORTED_STRUCTURES)?;
    let mut given = vec![fields.typed_structure("response_format")?];
    for (name, form) in STRUCTURED_OUTPUTS {
        given.push(outputs.structure(name, form, &format!("structured_outputs.{name}"))?);
    }
    for (name, form) in CONSTRAINTS {
        given.push(fields.structure(name, form, name)?);
    }
    at_most_one(given)
}
