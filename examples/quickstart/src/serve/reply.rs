//! Steps, in the shapes of OpenAI's chat completions.

use std::pin::pin;
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use gate_core::Denied;
use serde_json::{Value, json};

use super::problem::Problem;
use super::steps::Step;

pub struct Reply {
    id: u64,
    created: u64,
    model: String,
    prompt_tokens: usize,
}

impl Reply {
    pub fn new(id: u64, model: &str, prompt_tokens: usize) -> Self {
        Self { id, created: unix_time(), model: model.to_owned(), prompt_tokens }
    }

    pub fn name(id: u64) -> String {
        format!("chatcmpl-{id}")
    }

    pub async fn whole(
        self,
        steps: impl Stream<Item = Result<Result<Step>, Denied>>,
    ) -> Result<Response, Problem> {
        let (mut steps, mut content) = (pin!(steps), String::new());
        while let Some(step) = steps.next().await {
            match step?? {
                Step::Prefill => {}
                Step::Token(text) => content += &text,
                Step::End { finish_reason, tokens } => {
                    let message = json!({"role": "assistant", "content": content});
                    let choice =
                        json!({"index": 0, "message": message, "finish_reason": finish_reason});
                    let mut completion = self.envelope("chat.completion", &[choice]);
                    completion["usage"] = self.usage(tokens);
                    return Ok(Json(completion).into_response());
                }
            }
        }
        Err(anyhow!("the reply has no end").into())
    }

    /// One chunk for each token. The layer turns a denial into the last event.
    pub fn streamed(
        self,
        steps: impl Stream<Item = Result<Result<Step>, Denied>> + Send + 'static,
        with_usage: bool,
    ) -> Response {
        let opening = self.chunk(json!({"role": "assistant"}), None);
        let data = move |step| match step {
            Step::Prefill => Vec::new(),
            Step::Token(text) => vec![self.chunk(json!({"content": text}), None)],
            Step::End { finish_reason, tokens } => {
                let mut data = vec![self.chunk(json!({}), Some(finish_reason))];
                if with_usage {
                    let mut chunk = self.envelope("chat.completion.chunk", &[]);
                    chunk["usage"] = self.usage(tokens);
                    data.push(chunk.to_string());
                }
                data.push("[DONE]".to_owned());
                data
            }
        };
        let rest = steps
            .map(|step| step?.inspect_err(|error| eprintln!("error: the model failed: {error:#}")))
            .map_ok(move |step| stream::iter(data(step)).map(anyhow::Ok))
            .try_flatten();
        let events = stream::iter([Ok(opening)]).chain(rest);
        Sse::new(events.map_ok(|data| Event::default().data(data))).into_response()
    }

    fn chunk(&self, delta: Value, finish_reason: Option<&str>) -> String {
        let choice = json!({"index": 0, "delta": delta, "finish_reason": finish_reason});
        self.envelope("chat.completion.chunk", &[choice]).to_string()
    }

    fn envelope(&self, object: &str, choices: &[Value]) -> Value {
        let Self { id, created, model, .. } = self;
        let id = Self::name(*id);
        json!({"id": id, "object": object, "created": created, "model": model, "choices": choices})
    }

    fn usage(&self, completion_tokens: usize) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
        })
    }
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
