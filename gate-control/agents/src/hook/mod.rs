//! The hook that Claude Code and Codex run before and after each tool.
//!
//! It only ever objects. A call that it lets through still meets the host's own rules.

mod claude;
mod codex;
mod settings;

use std::io::Read;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use client::Client;
use gate_core::Config;
use model::api::{ActionOutcome, Approval, ApprovalQuery, ApprovalState, ToolCall};
use model::ids::Digest;
use model::json;
use model::limits::AGENT_MESSAGE_BYTES;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::settings::{HookCommand, check, install};
use crate::claim::{Asker, claim};
use crate::{Refusal, workspace};

/// How long after its wait the hook answers, whatever is still under way.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Claude,
    Codex,
}

/// What the host is told.
#[derive(Debug)]
pub enum Answer {
    NoObjection,
    Block(Refusal),
    /// The tool has run, so there is nothing left to block.
    OutcomeLost(String),
}

#[derive(Deserialize)]
struct Event {
    hook_event_name: EventName,
    session_id: String,
    cwd: PathBuf,
    tool_name: String,
    tool_input: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum EventName {
    PreToolUse,
    PostToolUse,
    PostToolUseFailure,
}

struct Call {
    event: Event,
    id: String,
    give_up_at: Instant,
}

/// Answers one event, within `wait` and a few seconds, even if its own work hangs or panics.
pub fn answer(
    host: Host,
    event: impl Read + Send + 'static,
    config: impl FnOnce() -> Result<Config, String> + Send + 'static,
    wait: Duration,
) -> Answer {
    let ((send, answer), started) = (mpsc::channel(), Instant::now());
    let work = move || {
        let event = read(event);
        let has_run = event.as_ref().is_ok_and(|it| it.hook_event_name != EventName::PreToolUse);
        let handled = event.and_then(|event| {
            let config = config().map_err(Refusal::Failed)?;
            let id = call_id(host, &event, &config);
            Call { event, id, give_up_at: started + wait }.handle(&Client::new(&config)?)
        });
        send.send(match handled {
            Ok(()) => Answer::NoObjection,
            Err(Refusal::Failed(cause)) if has_run => Answer::OutcomeLost(cause),
            Err(refusal) if has_run => Answer::OutcomeLost(refusal.to_string()),
            Err(refusal) => Answer::Block(refusal),
        })
    };
    // If it cannot start, `send` is dropped as after a panic.
    let _ = thread::Builder::new().spawn(work);
    answer.recv_timeout(wait + GRACE).unwrap_or_else(|_| {
        Answer::Block(Refusal::Failed("the check did not finish in time".to_owned()))
    })
}

fn read(input: impl Read) -> Result<Event, Refusal> {
    let malformed = |cause: &dyn fmt::Display| {
        Refusal::Failed(format!("the hook's event is malformed ({cause})"))
    };
    let mut text = Vec::new();
    input.take(AGENT_MESSAGE_BYTES.max + 1).read_to_end(&mut text).map_err(|it| malformed(&it))?;
    AGENT_MESSAGE_BYTES.check("it", text.len()).map_err(|it| malformed(&it))?;
    let event: Event = serde_json::from_slice(&text).map_err(|it| malformed(&it))?;
    if event.hook_event_name == EventName::PreToolUse {
        json::check(&text).map_err(|it| malformed(&it))?;
    }
    match event.cwd.is_absolute() {
        true => Ok(event),
        false => Err(malformed(&"`cwd` is not an absolute path")),
    }
}

/// The host gives a repeated call a new id, so this one comes from what the call does. It is keyed,
/// so that it confirms no guess at a redacted value.
fn call_id(host: Host, event: &Event, config: &Config) -> String {
    let mut input = event.tool_input.clone();
    if let ("Bash", Value::Object(fields)) = (&*event.tool_name, &mut input) {
        fields.retain(|name, _| !matches!(name.as_str(), "description" | "timeout"));
    }
    let call = json!([config.token, event.session_id, event.tool_name, input]);
    format!("{host}-{}", hex::encode(&Digest::of(call.to_string()).0[..12]))
}

impl Call {
    fn handle(&mut self, client: &Client) -> Result<(), Refusal> {
        let succeeded = match self.event.hook_event_name {
            EventName::PreToolUse => return claim(client, self, true).map(drop),
            EventName::PostToolUse => true,
            EventName::PostToolUseFailure => false,
        };
        let (state, call_id) = (Some(ApprovalState::Unknown), Some(self.id.clone()));
        let query = ApprovalQuery { state, call_id, limit: Some(1), ..ApprovalQuery::default() };
        let unclaimed = || Refusal::Failed("no claim matches this call".to_owned());
        let claimed = client.approvals(&query)?.approvals.pop().ok_or_else(unclaimed)?;
        client.record_outcome(&claimed.id, &ActionOutcome { succeeded, detail: None })?;
        Ok(())
    }
}

impl Asker for Call {
    fn action(&mut self) -> Result<ToolCall, Refusal> {
        Ok(ToolCall {
            tool: self.event.tool_name.clone(),
            arguments: self.event.tool_input.clone(),
            call_id: self.id.clone(),
            // So a rejection is final for the conversation.
            plan_version: Some(self.event.session_id.clone()),
            effect: None,
            environment: workspace::environment(&self.event.cwd)?,
        })
    }

    fn keep_waiting(&mut self, _: Option<&Approval>) -> Option<Duration> {
        self.give_up_at.checked_duration_since(Instant::now())
    }
}

impl Host {
    pub const ALL: [Self; 2] = [Self::Claude, Self::Codex];

    fn events(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &["PreToolUse", "PostToolUse", "PostToolUseFailure"],
            Self::Codex => &["PreToolUse", "PostToolUse"],
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
        })
    }
}
