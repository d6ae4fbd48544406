//! An inference server, as one of its clients sees it.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ureq::http::{Request, Response};
use ureq::{Agent, Body};

use super::Finding;

const CHAT: &str = "/v1/chat/completions";
const PROMPT: &str = "Count from one to ten thousand, in words.";
/// For a busy server to begin, or to go on.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
const MOST_BYTES: u64 = 64 << 20;
const QUEUED_EVENTS: usize = 1 << 16;

#[derive(Clone)]
pub(super) struct Server {
    pub(super) agent: Agent,
    pub(super) url: String,
}

pub(super) struct Answer {
    pub(super) status: u16,
    /// What a gate said, if one refused it.
    pub(super) reason: Option<String>,
    pub(super) body: Value,
}

/// A reply that is read in the background, so that each piece is timed as it arrives.
pub(super) struct Stream {
    events: Receiver<Event>,
    /// When each piece of text came. A piece has at least one token.
    pub(super) pieces: Vec<Instant>,
    pub(super) ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// With an error's code.
    Refused(String),
    Finished,
    Broken(String),
}

enum Event {
    Piece(Instant),
    End(Ending),
}

impl Server {
    pub(super) fn ask(
        &self,
        path: &str,
        key: Option<&str>,
        body: Option<&Value>,
    ) -> Result<Answer, Finding> {
        let mut response = self.send(path, key, body, PATIENCE).map_err(|error| {
            Finding::Unproven(format!("{}{path} did not answer: {error}", self.url))
        })?;
        let reason = response.headers().get("x-haltgate-reason");
        let reason = reason.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
        let body = response.body_mut().read_json().unwrap_or_default();
        Ok(Answer { status: response.status().as_u16(), reason, body })
    }

    pub(super) fn chat(&self, key: Option<&str>, model: &str) -> Result<Answer, Finding> {
        self.ask(CHAT, key, Some(&chat(model, 1)))
    }

    pub(super) fn stream(&self, key: &str, model: &str, max_tokens: u32) -> Stream {
        let (server, key, mut body) = (self.clone(), key.to_owned(), chat(model, max_tokens));
        (body["stream"], body["ignore_eos"]) = (true.into(), true.into());
        let (sender, events) = sync_channel(QUEUED_EVENTS);
        thread::spawn(move || {
            let ending = match server.send(CHAT, Some(&key), Some(&body), 5 * PATIENCE) {
                Ok(response) => {
                    read_events(response, || sender.send(Event::Piece(Instant::now())).is_ok())
                }
                Err(error) => Ending::Broken(error.to_string()),
            };
            _ = sender.send(Event::End(ending));
        });
        Stream { events, pieces: Vec::new(), ending: None }
    }

    fn send(
        &self,
        path: &str,
        key: Option<&str>,
        body: Option<&Value>,
        timeout: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = Request::builder().uri(format!("{}{path}", self.url));
        if let Some(key) = key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        if body.is_some() {
            request = request.method("POST").header("content-type", "application/json");
        }
        let request = request.body(body.map(Value::to_string).unwrap_or_default())?;
        self.agent.run(self.agent.configure_request(request).timeout_global(Some(timeout)).build())
    }
}

impl Stream {
    pub(super) fn count(&self) -> u64 {
        self.pieces.len() as u64
    }

    /// Reads until it has that many pieces, it has ended, or that time has passed.
    pub(super) fn read(&mut self, pieces: u64, time: Duration) {
        let end = Instant::now() + time;
        while self.count() < pieces && self.ending.is_none() {
            match self.events.recv_timeout(end.saturating_duration_since(Instant::now())) {
                Ok(Event::Piece(at)) => self.pieces.push(at),
                Ok(Event::End(ending)) => self.ending = Some(ending),
                Err(_) => return,
            }
        }
    }
}

fn chat(model: &str, max_tokens: u32) -> Value {
    let messages = [json!({ "role": "user", "content": PROMPT })];
    json!({ "model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0 })
}

/// `on_piece` returns whether to go on.
fn read_events(response: Response<Body>, mut on_piece: impl FnMut() -> bool) -> Ending {
    let status = response.status();
    for line in BufReader::new(response.into_body().into_reader().take(MOST_BYTES)).lines() {
        let line = match line {
            Ok(line) => line,
            Err(error) => return Ending::Broken(error.to_string()),
        };
        let data = line.strip_prefix("data:").unwrap_or(&line).trim();
        let event: Value = serde_json::from_str(data).unwrap_or_default();
        let delta = &event["choices"][0]["delta"];
        let has_text = |field: &&str| delta[*field].as_str().is_some_and(|it| !it.is_empty());
        if let Some(code) = event["error"]["code"].as_str() {
            return Ending::Refused(code.to_owned());
        } else if data == "[DONE]" {
            return Ending::Finished;
        } else if ["content", "reasoning", "reasoning_content"].iter().any(has_text) && !on_piece()
        {
            break;
        }
    }
    Ending::Broken(format!("status {}, and no error event", status.as_u16()))
}
