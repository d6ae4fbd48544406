//! One tool call: its claim, its run on the server, and its outcome.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{mem, thread};

use model::api::{ActionOutcome, Approval, ApprovalDecision, State, ToolCall};
use model::limits::MCP_CALLS;
use serde_json::{Value, json};

use super::relay::Relay;
use super::{Message, version_of};
use crate::claim::{Asker, claim, is_transient};
use crate::{Refusal, workspace};

/// Between reports of progress, and so the longest that a cancellation waits.
const WAITING_POLL: Duration = Duration::from_secs(1);
const STOP_POLL: Duration = Duration::from_millis(250);
const LISTING_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_PAGES: usize = 1000;
/// How long a server may wait for the input that it asked for.
const CONTINUATION_TIME: Duration = Duration::from_secs(15 * 60);

pub(super) enum Signal {
    /// With the id of its request.
    Answer(String, Message),
    /// By the client.
    Cancelled,
    /// The control plane said so just now.
    MayGoOn,
    Stopped(String),
}

/// A call that its server answered with `input_required`. One retry goes on under its claim.
pub(super) struct Continuation {
    /// The action and the `requestState`.
    retry: Value,
    claim: Approval,
    since: Instant,
}

pub(super) struct Call<'a> {
    relay: &'a Relay,
    id: Value,
    params: Value,
    /// As it was last read.
    action: ToolCall,
    sender: Sender<Signal>,
    signals: Receiver<Signal>,
    is_cancelled: bool,
    /// The request that waits for a person, or did.
    asked: Option<String>,
    /// When it is cut short, unless the control plane answers first.
    trusted_until: Instant,
    /// Dropped with the call, which ends its watch for a stop.
    running: Arc<()>,
}

/// Why the server's answer is no longer awaited.
struct Cut(String);

impl<'a> Call<'a> {
    pub(super) fn new(
        relay: &'a Relay,
        id: Value,
        params: Value,
        (sender, signals): (Sender<Signal>, Receiver<Signal>),
    ) -> Self {
        let action = ToolCall { call_id: relay.new_id(), ..ToolCall::default() };
        Self {
            relay,
            id,
            params,
            action,
            sender,
            signals,
            is_cancelled: false,
            asked: None,
            trusted_until: Instant::now(),
            running: Arc::default(),
        }
    }

    pub(super) fn run(mut self) {
        let claimed = self
            .continued()
            .transpose()
            .unwrap_or_else(|| claim(&self.relay.client, &mut self, false));
        match claimed {
            Ok(claim) if self.notice_cancellation() => {
                self.record(&claim, false, Some("the client cancelled it before it was sent"));
            }
            Ok(claim) => self.forward(claim),
            Err(refusal) => {
                self.fail(&refusal.to_string());
                if let Some(id) = &self.asked {
                    // Nobody could claim it now. If this fails, it has ended already, or will expire.
                    let reason = Some("its MCP call has ended".to_owned());
                    let _ = self.relay.client.withdraw(id, &ApprovalDecision { reason });
                }
            }
        }
    }

    /// The claim under which this call was begun, if it is a retry. It is used up.
    fn continued(&mut self) -> Result<Option<Approval>, Refusal> {
        if ["requestState", "inputResponses"].iter().all(|it| self.params[it].is_null()) {
            return Ok(None);
        }
        let retry = retry_of(self.action()?, &self.params["requestState"]);
        let mut waiting = self.relay.continuations.lock();
        waiting.retain(|it| it.since.elapsed() < CONTINUATION_TIME);
        let Some(place) = waiting.iter().position(|it| it.retry == retry) else { return Ok(None) };
        let Continuation { claim, .. } = waiting.remove(place);
        drop(waiting);
        match stop_of(self.relay.client.grant(&claim.grant)?.state) {
            Some(stop) => Err(Refusal::Failed(stop)),
            None => Ok(Some(claim)),
        }
    }

    fn forward(&mut self, claim: Approval) {
        self.watch_for_a_stop(claim.grant.clone());
        let answer = match self.exchange("tools/call", &self.params.clone()) {
            Ok(answer) => answer,
            // The server may have done the work, so its outcome stays unknown.
            Err(Cut(cause)) => {
                return self.fail(&format!(
                    "Haltgate: this call was cancelled while it ran, because {cause}. It may have \
                     had its effect."
                ));
            }
        };
        let result = |path: &[&str]| answer.at(&[&["result"], path].concat());
        if result(&["resultType"]) == "input_required" {
            self.await_retry(claim, &result(&["requestState"]));
            return self.relay.send_to_client(answer.with_id(&self.id));
        }
        let task =
            [result(&["task", "taskId"]), result(&["taskId"])].into_iter().find(Value::is_string);
        let is_success = answer.has(&["result"]) && result(&["isError"]) != true;
        self.relay.send_to_client(answer.with_id(&self.id));
        let succeeded = task.map_or(Some(is_success), |task| self.follow_task(&task));
        succeeded.into_iter().for_each(|succeeded| self.record(&claim, succeeded, None));
    }

    fn await_retry(&mut self, claim: Approval, state: &Value) {
        let retry = retry_of(mem::take(&mut self.action), state);
        let mut waiting = self.relay.continuations.lock();
        waiting.insert(0, Continuation { retry, claim, since: Instant::now() });
        waiting.truncate(MCP_CALLS.count());
    }

    /// The server goes on with the call after its answer. Returns whether it succeeded, if known.
    fn follow_task(&mut self, task: &Value) -> Option<bool> {
        let params = json!({ "taskId": task, "_meta": self.meta() });
        while let Ok(answer) = self.exchange("tasks/get", &params) {
            match answer.at(&["result", "status"]).as_str()? {
                "completed" => return Some(answer.at(&["result", "result", "isError"]) != true),
                "failed" | "cancelled" => return Some(false),
                _ => thread::sleep(STOP_POLL),
            }
        }
        self.relay.forget(&self.relay.request("tasks/cancel", &params, &self.sender));
        None
    }

    /// On a thread of its own, since the control plane may hang. It ends after the call does.
    fn watch_for_a_stop(&mut self, grant: String) {
        self.trusted_until = Instant::now() + self.trust();
        let (client, call) = (self.relay.client.clone(), self.sender.clone());
        let is_running = Arc::downgrade(&self.running);
        // If it cannot start, the call is cut short as in an outage.
        let _ = thread::Builder::new().spawn(move || {
            loop {
                thread::sleep(STOP_POLL);
                if is_running.strong_count() == 0 {
                    return;
                }
                let _ = match client.grant(&grant) {
                    Ok(it) => call.send(stop_of(it.state).map_or(Signal::MayGoOn, Signal::Stopped)),
                    Err(error) if is_transient(&error) => continue,
                    Err(error) => call.send(Signal::Stopped(error.to_string())),
                };
            }
        });
    }

    /// Makes one request of the server, and cancels it if it is cut short.
    fn exchange(&mut self, method: &str, params: &Value) -> Result<Message, Cut> {
        let id = self.relay.request(method, params, &self.sender);
        let cause = loop {
            let time = self.trusted_until.saturating_duration_since(Instant::now());
            match self.signals.recv_timeout(time) {
                Ok(Signal::Answer(to, answer)) if to == id => return Ok(answer),
                Ok(Signal::Answer(..)) => {}
                Ok(Signal::MayGoOn) => self.trusted_until = Instant::now() + self.trust(),
                Ok(Signal::Stopped(cause)) => break cause,
                Ok(Signal::Cancelled) | Err(RecvTimeoutError::Disconnected) => {
                    self.is_cancelled = true;
                    break "the client cancelled it".to_owned();
                }
                Err(RecvTimeoutError::Timeout) if method == "tools/list" => {
                    break "the server does not list its tools".to_owned();
                }
                Err(RecvTimeoutError::Timeout) => {
                    break "the control plane does not answer".to_owned();
                }
            }
        };
        self.relay.forget(&id);
        let params = json!({ "requestId": id, "reason": cause });
        self.relay.send_to_server(
            json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params }),
        );
        Err(Cut(cause))
    }

    /// As the server describes the tool now, whatever the client was told.
    fn definition(&mut self) -> Result<Value, Refusal> {
        self.trusted_until = Instant::now() + LISTING_TIMEOUT;
        let mut params = json!({ "_meta": self.meta() });
        for _ in 0..MOST_PAGES {
            let answer =
                self.exchange("tools/list", &params).map_err(|it| Refusal::Failed(it.0))?.at(&[]);
            let mut tools = answer["result"]["tools"].as_array().into_iter().flatten();
            if let Some(tool) = tools.find(|tool| tool["name"] == self.params["name"]) {
                return Ok(tool.clone());
            }
            match &answer["result"]["nextCursor"] {
                Value::Null => break,
                cursor => params["cursor"] = cursor.clone(),
            }
        }
        Err(Refusal::Failed("the server lists no such tool".to_owned()))
    }

    /// The call's own, since from MCP 2026-07-28 on every request states its version there.
    fn meta(&self) -> Value {
        let mut meta = self.params["_meta"].as_object().cloned().unwrap_or_default();
        meta.remove("progressToken");
        meta.into()
    }

    fn trust(&self) -> Duration {
        2 * STOP_POLL + self.relay.options.outage_grace
    }

    fn notice_cancellation(&mut self) -> bool {
        self.is_cancelled |= self.signals.try_iter().any(|it| matches!(it, Signal::Cancelled));
        self.is_cancelled
    }

    /// As an error of the tool, which the model gets to read.
    fn fail(&self, text: &str) {
        let content = json!([{ "type": "text", "text": text }]);
        let result = json!({ "resultType": "complete", "content": content, "isError": true });
        if !self.is_cancelled {
            self.relay.send_to_client(json!({ "jsonrpc": "2.0", "id": self.id, "result": result }));
        }
    }

    fn record(&self, claim: &Approval, succeeded: bool, detail: Option<&str>) {
        let outcome = ActionOutcome { succeeded, detail: detail.map(str::to_owned) };
        // If this fails it shows as unknown, which is all that anyone else can know.
        let _ = self.relay.client.record_outcome(&claim.id, &outcome);
    }
}

impl Asker for Call<'_> {
    fn action(&mut self) -> Result<ToolCall, Refusal> {
        let (options, definition) = (&self.relay.options, self.definition()?);
        let mut environment = workspace::environment(&self.relay.directory)?;
        environment.insert("server".into(), options.server.describe().into());
        environment.insert("tool_schema_version".into(), version_of(&definition).into());
        // They steer a call that continues none, so its approver must see them.
        for (name, field) in [("retry_state", "requestState"), ("retry_input", "inputResponses")] {
            environment.extend(self.params.get(field).map(|it| (name.into(), it.clone())));
        }
        let tool = self.params["name"].as_str().unwrap_or_default();
        self.action = ToolCall {
            tool: options.name.as_ref().map_or(tool.into(), |name| format!("mcp__{name}__{tool}")),
            arguments: self.params.get("arguments").cloned().unwrap_or_else(|| json!({})),
            environment,
            ..mem::take(&mut self.action)
        };
        Ok(self.action.clone())
    }

    fn keep_waiting(&mut self, request: Option<&Approval>) -> Option<Duration> {
        self.asked = request.map(|it| it.id.clone()).or(self.asked.take());
        if let Some(token) = self.params["_meta"].get("progressToken") {
            let message = request
                .map_or("Waiting for Haltgate to let the agent go on".into(), |it| {
                    format!("Waiting for a person to decide Haltgate's request {}", it.id)
                });
            self.relay.report_progress(token, &message);
        }
        (!self.notice_cancellation()).then_some(WAITING_POLL)
    }
}

fn retry_of(ToolCall { tool, arguments, mut environment, .. }: ToolCall, state: &Value) -> Value {
    environment.retain(|name, _| !name.starts_with("retry_"));
    json!([tool, arguments, environment, state])
}

/// Limits on tokens, and a hold for another approval, are no stop.
fn stop_of(state: State) -> Option<String> {
    let may_act = matches!(
        state,
        State::Active | State::Throttled | State::Exhausted | State::AwaitingApproval
    );
    (!may_act).then(|| format!("its grant is {}", state.as_str()))
}
