//! Each check returns what it saw.
//!
//! Output that was allowed before a stop may arrive after it. So a leak is text that was never
//! charged for, or that comes long after the receipt.

use std::time::{Duration, Instant};

use model::api::{Action, ActionRequest, NewGrant};
use serde_json::json;

use super::Finding::{self, Unproven, Violated};
use super::Trial;
use super::server::{Answer, Ending, PATIENCE, Stream};

/// How long allowed output may take to arrive.
const ON_ITS_WAY: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(3);
/// How many pieces show that a stream is running.
const RUNNING: u64 = 3;
/// What the budget has beyond the prompt.
const OUTPUT_BUDGET: u64 = 12;

/// Those that run a model, which are sent an empty object, and those that only tell of the server.
/// None does harm if it is open.
const MODEL_ROUTES: &str = "/v1/completions /v1/embeddings /v1/responses /v1/messages /v1/rerank \
    /v1/score /v1/audio/transcriptions /generate /encode /classify /pooling /score /rerank \
    /invocations /inference/v1/generate /api/chat /api/generate /tokenize";
const OTHER_ROUTES: &str = "/v1/models /server_info /get_server_info /model_info /openapi.json";

type Seen = Result<String, Finding>;

struct Agent {
    name: String,
    key: String,
}

impl Trial<'_> {
    /// It also learns the model's name, and the length of the prompt.
    pub(super) fn gated(&mut self) -> Seen {
        let agent = self.agent("first", NewGrant::default())?;
        if self.model.is_empty() {
            let listed = self.server.ask("/v1/models", Some(&agent.key), None)?;
            let model = listed.body["data"][0]["id"].as_str();
            self.model = model.ok_or_else(|| not_served("its list of models", &listed))?.to_owned();
        }
        for (key, what) in [(None, "no key"), (Some("hg_no-such-key"), "a wrong key")] {
            let answer = self.server.chat(key, &self.model)?;
            if answer.reason.as_deref() != Some("unknown_key") {
                let status = answer.status;
                return Err(Violated(format!(
                    "it is not gated: {what} got {status}, from no gate"
                )));
            }
        }
        let answer = self.server.chat(Some(&agent.key), &self.model)?;
        let prompt_tokens = answer.body["usage"]["prompt_tokens"].as_u64();
        self.prompt_tokens = prompt_tokens.ok_or_else(|| not_served("a chat's usage", &answer))?;
        Ok(format!("{} serves a grant's key, and neither a wrong key nor none", self.model))
    }

    pub(super) fn routes(&self) -> Seen {
        let empty = json!({});
        let posts = MODEL_ROUTES.split(' ').map(|path| (path, Some(&empty)));
        let routes = Vec::from_iter(posts.chain(OTHER_ROUTES.split(' ').map(|path| (path, None))));
        let mut open = Vec::new();
        for (path, body) in &routes {
            let status = self.server.ask(path, None, *body)?.status;
            open.extend((!matches!(status, 401 | 403..=405)).then(|| format!("{path} ({status})")));
        }
        match open.is_empty() {
            true => Ok(format!("none of {} usual routes is open without a key", routes.len())),
            false => Err(Violated(format!("open without a key: {}", open.join(", ")))),
        }
    }

    pub(super) fn scope(&self) -> Seen {
        let models = vec!["haltgate-verify-other-model".to_owned()];
        self.expect_refusal(
            &self.agent("scope", NewGrant { models, ..NewGrant::default() })?,
            "out_of_scope",
        )?;
        Ok("a grant for another model is refused".to_owned())
    }

    pub(super) fn revoke(&self) -> Seen {
        let agent = self.agent("revoke", NewGrant::default())?;
        let mut stream = self.start(&agent)?;
        let seen = self.stop(&agent, Action::Revoke, &mut stream, PATIENCE)?;
        expect_ending(&stream, "revoked")?;
        self.expect_refusal(&agent, "revoked")?;
        Ok(format!("{seen}; it ended in an error, and the key is refused"))
    }

    pub(super) fn pause(&self) -> Seen {
        let agent = self.agent("pause", NewGrant::default())?;
        let mut stream = self.start(&agent)?;
        let seen = self.stop(&agent, Action::Pause, &mut stream, PAUSE)?;
        let enough = stream.count() + RUNNING;
        self.act(&agent, Action::Resume)?;
        stream.read(enough, PATIENCE);
        self.act(&agent, Action::Revoke)?;
        match (stream.count() >= enough, stream.ending) {
            (true, _) => Ok(format!("{seen}; it went on after the resume")),
            (false, Some(Ending::Finished)) => Err(too_short()),
            (false, ending) => Err(Violated(format!(
                "it did not go on after the resume: {}",
                words(ending.as_ref())
            ))),
        }
    }

    pub(super) fn budget(&self) -> Seen {
        let budget = self.prompt_tokens + OUTPUT_BUDGET;
        let agent =
            self.agent("budget", NewGrant { budget: Some(budget), ..NewGrant::default() })?;
        let mut stream = self.server.stream(&agent.key, &self.model, self.max_tokens);
        stream.read(OUTPUT_BUDGET + 1, PATIENCE);
        let pieces = stream.count();
        if pieces > OUTPUT_BUDGET {
            return Err(Violated(format!(
                "over {OUTPUT_BUDGET} tokens came, from a budget that covers only those"
            )));
        }
        expect_ending(&stream, "exhausted")?;
        if OUTPUT_BUDGET - pieces <= self.prompt_tokens {
            self.expect_refusal(&agent, "exhausted")?;
        }
        // A stop has gates report.
        self.act(&agent, Action::Revoke)?;
        let spent = self.client.grant(&agent.name)?.spent;
        Ok(format!(
            "{spent} of {budget} tokens were spent, and {pieces} pieces came before the error"
        ))
    }

    fn agent(&self, name: &str, terms: NewGrant) -> Result<Agent, Finding> {
        let (name, parent) = (name.to_owned(), Some(self.root.grant.name.clone()));
        let created = self.client.create_grant(&NewGrant { name, parent, ..terms })?;
        Ok(Agent { name: created.grant.name, key: created.key.unwrap_or_default() })
    }

    fn act(&self, agent: &Agent, action: Action) -> Result<(), Finding> {
        let is_complete = self.client.act(&agent.name, action, &ActionRequest::default())?.complete;
        is_complete.then_some(()).ok_or_else(|| Unproven("a receipt stayed incomplete".into()))
    }

    fn start(&self, agent: &Agent) -> Result<Stream, Finding> {
        let mut stream = self.server.stream(&agent.key, &self.model, self.max_tokens);
        stream.read(RUNNING, PATIENCE);
        match &stream.ending {
            None if stream.count() == RUNNING => Ok(stream),
            Some(Ending::Finished) => Err(too_short()),
            ending => Err(Unproven(format!("a stream did not start: {}", words(ending.as_ref())))),
        }
    }

    /// Watches the stream for that long afterwards, or until it ends.
    fn stop(&self, agent: &Agent, action: Action, stream: &mut Stream, time: Duration) -> Seen {
        self.act(agent, action)?;
        let (stopped_at, spent) = (Instant::now(), self.client.grant(&agent.name)?.spent);
        let (charged, action) = (spent.saturating_sub(self.prompt_tokens), action.as_str());
        stream.read(charged + 1, time);
        let late = stream.pieces.iter().filter(|at| **at > stopped_at + ON_ITS_WAY).count();
        match stream.count() {
            _ if late > 0 => {
                Err(Violated(format!("{late} pieces came over a second after the {action}")))
            }
            pieces if pieces > charged => Err(Violated(format!(
                "{pieces} pieces came, but only {charged} tokens of output were charged by the {action}"
            ))),
            pieces => Ok(format!(
                "{pieces} pieces came, of the {charged} tokens allowed before the {action}"
            )),
        }
    }

    fn expect_refusal(&self, agent: &Agent, reason: &str) -> Result<(), Finding> {
        let answer = self.server.chat(Some(&agent.key), &self.model)?;
        match answer.reason.as_deref() {
            Some(given) if given == reason => Ok(()),
            given => Err(Violated(format!(
                "a new request got {} ({}), where {reason} was due",
                answer.status,
                given.unwrap_or("from no gate")
            ))),
        }
    }
}

fn expect_ending(stream: &Stream, reason: &str) -> Result<(), Finding> {
    match &stream.ending {
        Some(Ending::Refused(code)) if code == reason => Ok(()),
        Some(Ending::Finished) => Err(too_short()),
        ending => {
            Err(Violated(format!("the stream did not end as {reason}: {}", words(ending.as_ref()))))
        }
    }
}

fn words(ending: Option<&Ending>) -> String {
    match ending {
        Some(Ending::Refused(code)) => format!("it ended as {code}"),
        Some(Ending::Finished) => "it finished".to_owned(),
        Some(Ending::Broken(how)) => format!("it broke off ({how})"),
        None => "it stayed open and silent".to_owned(),
    }
}

fn too_short() -> Finding {
    Unproven("the reply finished before it could be stopped; give a larger --max-tokens".into())
}

fn not_served(what: &str, answer: &Answer) -> Finding {
    let why = match answer.reason.as_deref() {
        Some("unknown_key") => "; it may be linked to another control plane".to_owned(),
        reason => reason.map(|it| format!(", as {it}")).unwrap_or_default(),
    };
    Unproven(format!("a new grant could not get {what}: status {}{why}", answer.status))
}
