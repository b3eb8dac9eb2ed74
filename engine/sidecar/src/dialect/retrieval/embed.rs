//! `/v1/embeddings`, and TEI's `/embed`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use plimsoll_http::Dialect;
use plimsoll_plan::RequestBudget;
use serde::Serialize;
use serde_json::{Value, json};

use super::{options, pooler, request};
use crate::dialect::common::json::{self, Array};
use crate::dialect::common::{Fields, Parsed, Unsupported};
use crate::error::ApiError;
use crate::text::{Delta, InputOptions, PoolerText, Prompt, TextModel};

const UNSUPPORTED: &Unsupported = &[
    ("messages", &[]),
    ("add_special_tokens", &["true"]),
    ("embed_dtype", &["\"float32\""]),
    ("endianness", &["\"native\"", "\"little\""]),
    ("input_type", &[]),
];

/// What is done to a vector on its way out.
#[derive(Clone, Copy)]
struct Finish {
    dimensions: usize,
    normalizes: bool,
}

impl Finish {
    fn new(
        fields: &Fields,
        PoolerText { width, settings, .. }: &PoolerText,
        normalizes: bool,
    ) -> Result<Self, ApiError> {
        let given = fields.positive("dimensions")?.or(fields.positive("output_dimension")?);
        let dimensions = given.unwrap_or(settings.dimensions.unwrap_or(*width).min(*width));
        if dimensions > *width {
            let problem = format!("dimensions is {dimensions}, but the model's embeddings have {width}");
            return Err(ApiError::invalid("dimensions", problem));
        }
        Ok(Self { dimensions, normalizes: fields.flag("normalize", normalizes)? })
    }

    fn apply(self, delta: &Delta) -> impl Iterator<Item = f32> + Clone {
        let kept = delta.vector[..self.dimensions].iter().map(|&value| f64::from(value));
        let length =
            if self.normalizes { kept.clone().map(|value| value * value).sum::<f64>().sqrt().max(1e-12) } else { 1.0 };
        kept.map(move |value| (value / length) as f32)
    }
}

fn inputs(
    fields: &Fields,
    pooler: &PoolerText,
    field: &'static str,
    dialect: Dialect,
) -> Result<(Vec<Prompt>, InputOptions), ApiError> {
    fields.refuse(UNSUPPORTED)?;
    Ok((fields.prompts_up_to(RequestBudget::MAX_INPUTS, field, true)?.0, options(fields, pooler, field, dialect)?))
}

pub(crate) fn tei(fields: &Fields, model: &TextModel) -> Parsed {
    let pooler = pooler(model)?;
    let finish = Finish::new(fields, pooler, true)?;
    request(fields, inputs(fields, pooler, "inputs", Dialect::Tgi)?, (Dialect::Tgi, 0), move |_, vectors| {
        json::write(&Array(vectors.iter().map(|delta| Array(finish.apply(delta)))))
    })
}

pub(crate) fn openai(fields: &Fields, model: &TextModel) -> Parsed {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Encoded<F> {
        Floats(F),
        Base64(String),
    }
    #[derive(Serialize)]
    struct Item<F> {
        object: &'static str,
        index: usize,
        embedding: Encoded<F>,
    }
    #[derive(Serialize)]
    struct List<'a, D> {
        id: String,
        object: &'static str,
        model: &'a str,
        data: D,
        usage: Value,
    }

    let is_base64 = match fields.get::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be \"float\" or \"base64\"")),
    };
    let pooler = pooler(model)?;
    let finish = Finish::new(fields, pooler, pooler.normalizes)?;
    request(fields, inputs(fields, pooler, "input", Dialect::OpenAi)?, (Dialect::OpenAi, 0), move |answer, vectors| {
        let data = Array(vectors.iter().enumerate().map(|(index, delta)| {
            let embedding = match finish.apply(delta) {
                values if is_base64 => {
                    Encoded::Base64(STANDARD.encode(Vec::from_iter(values.flat_map(f32::to_le_bytes))))
                }
                values => Encoded::Floats(Array(values)),
            };
            Item { object: "embedding", index, embedding }
        }));
        let usage = json!({"prompt_tokens": answer.usage.prompt, "total_tokens": answer.usage.prompt});
        json::write(&List { id: answer.nonce.id("embd-"), object: "list", model: &answer.model_name, data, usage })
    })
}
