//! The model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use plimsoll_protocol::Failure;
use serde::{Deserialize, Serialize};

use crate::chat::{Mask, Masked};
use crate::jinja;
use plimsoll_checkpoint::files::{
    CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG, TOOL_TEMPLATE, read_json, read_text,
};

/// Marks where a message that is to be continued ends, whatever the template makes of it.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// One turn of a conversation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Message {
    /// Who speaks. Templates make special tokens from it, so it must be one of the known roles.
    pub role: String,
    /// What they say. It is data to the template, and never a template itself.
    pub content: String,
    /// Their name, which some templates show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The tools that the assistant called, with their arguments as objects.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<serde_json::Value>,
    /// The call that a tool answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// What the assistant thought first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    /// Fields for a template that wants another form. They replace any of the same name.
    #[serde(skip)]
    pub overrides: serde_json::Map<String, serde_json::Value>,
    /// What follows the content: pairs of the server's own markup, which may have special tokens, and a client's text.
    #[serde(skip)]
    pub appended: Vec<(&'static str, String)>,
}

/// How a prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// At the start of the assistant's next turn.
    #[default]
    New,
    /// After the last message.
    Unopened,
    /// Inside the last message.
    Continued,
}

/// What a template is given besides the messages.
#[derive(Default)]
pub struct ChatOptions<'a> {
    /// How the prompt ends.
    pub turn: Turn,
    /// The tools on offer, as OpenAI describes them.
    pub tools: &'a [serde_json::Value],
    /// Any other variables, such as `enable_thinking`.
    pub variables: serde_json::Map<String, serde_json::Value>,
}

/// Turns a conversation into a prompt.
pub struct ChatTemplate {
    default: Option<Compiled>,
    /// Some models have another for conversations with tools.
    tool_use: Option<Compiled>,
    special_tokens: BTreeMap<&'static str, String>,
}

struct Compiled {
    source: String,
    /// A model with no usable template still serves completions, so this is an error only when it is used.
    environment: Result<Environment<'static>, String>,
}

#[derive(Default, Deserialize)]
struct TemplateConfig {
    chat_template: Option<Templates>,
    bos_token: Option<SpecialToken>,
    eos_token: Option<SpecialToken>,
    unk_token: Option<SpecialToken>,
    pad_token: Option<SpecialToken>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a template, or a list of named ones")]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or an object with its content")]
enum SpecialToken {
    Text(String),
    Added { content: String },
}

impl ChatTemplate {
    /// Reads the template of the checkpoint in `folder`.
    pub fn read(folder: &Path) -> Result<Self, Failure> {
        let mut special_tokens = BTreeMap::new();
        let (mut default, mut tool_use) =
            (read_text(&folder.join(CHAT_TEMPLATE))?, read_text(&folder.join(TOOL_TEMPLATE))?);
        for file in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            let config: TemplateConfig = read_json(&folder.join(file))?.unwrap_or_default();
            for (name, token) in [
                ("bos_token", config.bos_token),
                ("eos_token", config.eos_token),
                ("unk_token", config.unk_token),
                ("pad_token", config.pad_token),
            ] {
                if let Some(SpecialToken::Text(text) | SpecialToken::Added { content: text }) = token {
                    special_tokens.insert(name, text);
                }
            }
            // Files of their own replace all that the config has.
            if let (Some(templates), None) = (config.chat_template, &default) {
                (default, tool_use) = (templates.named("default"), tool_use.or(templates.named("tool_use")));
            }
        }
        Ok(Self { default: default.map(Compiled::new), tool_use: tool_use.map(Compiled::new), special_tokens })
    }

    /// The template `source`, with no special tokens.
    pub fn new(source: &str) -> Self {
        Self { default: Some(Compiled::new(source.into())), tool_use: None, special_tokens: BTreeMap::new() }
    }

    /// For a model with none of its own: a line for each message.
    pub fn stand_in() -> Self {
        Self::new("{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:")
    }

    /// The token that the tokenizer's config names as the start of a text.
    pub fn bos_token(&self) -> Option<&str> {
        self.special_tokens.get("bos_token").map(String::as_str)
    }

    /// The token that the tokenizer's config names as the end of a text.
    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token").map(String::as_str)
    }

    fn choose(&self, has_tools: bool) -> Option<&Compiled> {
        self.tool_use.as_ref().filter(|_| has_tools).or(self.default.as_ref())
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = &str> {
        self.default.iter().chain(&self.tool_use).map(|compiled| &*compiled.source)
    }

    /// The text that transformers makes of `messages`. What is to be tokenized must be a [`crate::ChatPrompt`].
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String, String> {
        self.render_masked(messages, options, Mask::NONE, Timestamp::now())
    }

    /// Every string of the client's passes through `mask`.
    pub(crate) fn render_masked(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        mask: Mask,
        now: Timestamp,
    ) -> Result<String, String> {
        let tools = Some(options.tools).filter(|tools| !tools.is_empty());
        let compiled = self.choose(tools.is_some()).ok_or("the model has no chat template: use /v1/completions")?;
        let continued = messages.last().filter(|_| options.turn == Turn::Continued);
        let marked = continued.map(|last| {
            let mut marked = Message { content: last.content.clone() + END_MARK, ..last.clone() };
            marked.overrides.remove("content");
            marked
        });
        let messages = messages[..messages.len() - marked.iter().len()].iter().chain(&marked);
        let messages: Vec<_> = messages.map(|message| Masked(message, mask)).collect();

        let mut context = BTreeMap::from([
            ("add_generation_prompt", Value::from(options.turn == Turn::New)),
            ("tools", Serde(tools.map(|tools| Masked(tools, mask.without_markers()))).into()),
            ("documents", Value::from(())),
            ("strftime_now", jinja::strftime_at(now)),
        ]);
        context.extend(self.special_tokens.iter().map(|(name, token)| (*name, token.as_str().into())));
        for (name, value) in &options.variables {
            let mask = if matches!(&**name, "documents" | "tools") { mask.without_markers() } else { mask };
            context.insert(name, Serde(Masked(value, mask)).into());
        }
        context.insert("messages", Serde(messages).into());

        let template = compiled.environment.as_ref()?.get_template(jinja::NAME);
        let prompt = template.and_then(|template| template.render(Serde(&context)));
        let mut prompt =
            prompt.map_err(|error| format!("the model's chat template refused these messages: {error}"))?;
        if marked.is_none() {
            // It may be held while the chat is rendered again.
            prompt.shrink_to_fit();
            return Ok(prompt);
        }
        let lost = "the model's chat template leaves out the last message, so it cannot be continued";
        let (before, after) = prompt.rsplit_once(END_MARK.trim_end()).ok_or(lost)?;
        // A template that trims the mark would have trimmed the message.
        Ok(if after.starts_with(' ') { before } else { before.trim_end() }.into())
    }
}

impl Compiled {
    fn new(source: String) -> Self {
        let broken = |error| format!("the model's chat template is broken: {error}");
        Self { environment: jinja::compile(&source).map_err(broken), source }
    }
}

impl Templates {
    fn named(&self, name: &str) -> Option<String> {
        match self {
            Self::One(template) => (name == "default").then(|| template.clone()),
            Self::Named(all) => all.iter().find(|named| named.name == name).map(|named| named.template.clone()),
        }
    }
}
