//! The part of OpenAI's chat request that this server understands. It refuses the rest.

use std::num::NonZeroUsize;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::problem::Problem;

pub const MAX_BODY_BYTES: usize = 64 * 1024;

/// Clients send these unasked. Decoding is always greedy, so they change nothing.
const IGNORED: [&str; 6] =
    ["temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "user"];

#[derive(Debug, Deserialize)]
#[serde(expecting = "an object with `model` and `messages`")]
pub struct ChatRequest {
    pub model: String,
    messages: Vec<Message>,
    max_tokens: Option<NonZeroUsize>,
    max_completion_tokens: Option<NonZeroUsize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// As in vLLM: keeps going where the model would end its reply.
    #[serde(default)]
    pub ignore_eos: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Deserialize)]
struct Message {
    role: Role,
    content: Content,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of text parts")]
enum Content {
    Text(String),
    Parts(Vec<TextPart>),
}

#[derive(Debug, Deserialize)]
struct TextPart {
    text: String,
}

#[derive(Debug, Deserialize)]
struct StreamOptions {
    #[serde(default)]
    include_usage: bool,
}

impl ChatRequest {
    /// Reads JSON whatever the `Content-Type`, which `curl -d` gets wrong.
    pub fn parse(body: Result<Bytes, BytesRejection>) -> Result<Self, Problem> {
        let body = body.map_err(|rejection| match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                let message = format!("The body is over the limit of {MAX_BODY_BYTES} bytes.");
                Problem::new(status, "body_too_large", message)
            }
            _ => Problem::invalid("invalid_body", rejection.body_text()),
        })?;
        let Json(request) = Json::<Self>::from_bytes(&body)
            .map_err(|rejection| Problem::invalid("invalid_body", rejection.body_text()))?;
        if request.messages.is_empty() {
            return Err(Problem::invalid("invalid_body", "`messages` is empty."));
        }
        if let Some((name, _)) = request.others.iter().find(|(k, v)| !is_harmless(k, v)) {
            let message = format!("This server does not support {name:?}. Leave it out.");
            return Err(Problem::invalid("unsupported_parameter", message));
        }
        Ok(request)
    }

    /// Each message's role and text.
    pub fn chat(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.messages.iter().map(|Message { role, content }| {
            let role = match role {
                Role::System => "system",
                Role::User => "user",
                Role::Assistant => "assistant",
            };
            let text = match content {
                Content::Text(text) => text.clone(),
                Content::Parts(parts) => parts.iter().map(|part| part.text.as_str()).collect(),
            };
            (role, text)
        })
    }

    /// How long the reply may be, where the context has `room` for so many more tokens.
    pub fn max_tokens(&self, room: usize) -> Result<usize, Problem> {
        match self.max_completion_tokens.or(self.max_tokens).map_or(room, usize::from) {
            asked if asked <= room => Ok(asked),
            asked => Err(Problem::invalid(
                "context_length_exceeded",
                format!("The context has room for a reply of {room} tokens, not {asked}."),
            )),
        }
    }

    pub fn is_streamed(&self) -> bool {
        self.stream == Some(true)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage)
    }
}

fn is_harmless(name: &str, value: &Value) -> bool {
    value.is_null() || IGNORED.contains(&name) || (name == "n" && value == 1)
}
