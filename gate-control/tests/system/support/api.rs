//! The JSON API over plain HTTP, so that tests see what any script would.

use gate_control::api::types::{
    Approval, Code, CreatedGrant, ErrorBody, Fleet, Gate, Gates, Grant, GrantPage, IDEMPOTENCY_KEY,
    PolicyText, Problem, Receipt, Verification,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::Request;

use super::TIMEOUT;

/// One caller of the API.
#[derive(Clone, Debug)]
pub struct Api {
    url: String,
    token: Option<String>,
    idempotency_key: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub text: String,
}

impl Answer {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    #[track_caller]
    pub fn ok<T: DeserializeOwned>(self) -> T {
        assert!(self.is_success(), "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn problem(self) -> Problem {
        assert!(!self.is_success(), "{self:?}");
        serde_json::from_str::<ErrorBody>(&self.text).expect(&self.text).error
    }

    #[track_caller]
    pub fn code(self) -> Code {
        self.problem().code
    }
}

impl Api {
    pub fn new(url: &str, token: Option<&str>) -> Self {
        Self { url: url.to_owned(), token: token.map(str::to_owned), idempotency_key: None }
    }

    pub fn idempotent(self, key: &str) -> Self {
        Self { idempotency_key: Some(key.to_owned()), ..self }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send("GET", path, &Value::Null)
    }

    /// A null `body` sends none.
    pub fn post(&self, path: &str, body: Value) -> Answer {
        self.send("POST", path, &body)
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> Answer {
        self.send_text(method, path, (!body.is_null()).then(|| body.to_string()))
    }

    pub fn send_text(&self, method: &str, path: &str, body: Option<String>) -> Answer {
        let mut request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(key) = &self.idempotency_key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(TIMEOUT)).build().new_agent();
        let response = match body {
            Some(body) => {
                agent.run(request.header("content-type", "application/json").body(body).unwrap())
            }
            None => agent.run(request.body(()).unwrap()),
        };
        let mut response = response.unwrap_or_else(|error| panic!("{method} {path}: {error}"));
        let bytes = response.body_mut().with_config().limit(1 << 30).read_to_vec().unwrap();
        Answer { status: response.status().as_u16(), text: String::from_utf8_lossy(&bytes).into() }
    }

    /// Creates a grant with no limits, and returns its key.
    #[track_caller]
    pub fn create(&self, name: &str) -> String {
        self.create_with(name, json!({}))
    }

    #[track_caller]
    pub fn create_with(&self, name: &str, terms: Value) -> String {
        let created: CreatedGrant = self.try_create(name, terms).ok();
        assert!(created.complete);
        created.key.unwrap()
    }

    /// The owner is `ada`, unless `terms` name another.
    pub fn try_create(&self, name: &str, mut terms: Value) -> Answer {
        terms["name"] = name.into();
        terms.as_object_mut().unwrap().entry("owner").or_insert("ada".into());
        self.post("/v1/grants", terms)
    }

    /// Creates a child with this caller's own key, and returns the child's.
    #[track_caller]
    pub fn delegate(&self, terms: Value) -> String {
        self.post("/v1/grants", terms).ok::<CreatedGrant>().key.unwrap()
    }

    #[track_caller]
    pub fn act(&self, name: &str, action: &str) -> Receipt {
        self.act_with(name, action, Value::Null)
    }

    #[track_caller]
    pub fn act_with(&self, name: &str, action: &str, body: Value) -> Receipt {
        self.write(&format!("{}/{action}", grant_path(name)), body)
    }

    pub fn try_act(&self, name: &str, action: &str, body: Value) -> Answer {
        self.post(&format!("{}/{action}", grant_path(name)), body)
    }

    /// A write that must be complete when it returns.
    #[track_caller]
    pub fn write(&self, path: &str, body: Value) -> Receipt {
        let receipt: Receipt = self.post(path, body).ok();
        assert!(receipt.complete, "{receipt:?}");
        receipt
    }

    #[track_caller]
    pub fn show(&self, name: &str) -> Grant {
        self.get(&grant_path(name)).ok()
    }

    /// The names on the first page.
    #[track_caller]
    pub fn list(&self, query: &str) -> Vec<String> {
        let page: GrantPage = self.get(&format!("/v1/grants{query}")).ok();
        page.grants.into_iter().map(|grant| grant.name).collect()
    }

    #[track_caller]
    pub fn create_token(&self, name: &str, role: &str) -> String {
        self.write("/v1/tokens", json!({ "name": name, "role": role })).key.unwrap()
    }

    #[track_caller]
    pub fn create_confined_token(&self, name: &str, role: &str, under: &str) -> String {
        self.write("/v1/tokens", json!({ "name": name, "role": role, "under": under })).key.unwrap()
    }

    /// Returns its version.
    #[track_caller]
    pub fn apply_policy(&self, text: &str) -> u64 {
        self.post("/v1/policy", json!({ "text": text })).ok::<PolicyText>().version
    }

    #[track_caller]
    pub fn ask(&self, action: &Value) -> Approval {
        self.post("/v1/approvals", json!({ "action": action })).ok()
    }

    pub fn step(&self, approval: &str, step: &str, body: Value) -> Answer {
        self.post(&format!("/v1/approvals/{approval}/{step}"), body)
    }

    /// Fails with the denial's reason.
    #[track_caller]
    pub fn claim(&self, approval: &str, action: &Value) -> Result<(), String> {
        let answer = self.step(approval, "claim", json!({ "action": action }));
        if answer.is_success() { Ok(()) } else { Err(answer.problem().denial.unwrap().reason) }
    }

    /// What `/v1/gates` says of the gate with this name.
    pub fn gate(&self, name: &str) -> Option<Gate> {
        let Gates { gates } = self.get("/v1/gates").ok();
        gates.into_iter().find(|gate| gate.gate == name)
    }

    pub fn gate_state(&self, name: &str) -> Option<String> {
        self.gate(name).map(|gate| gate.state)
    }

    pub fn revision(&self) -> u64 {
        self.get("/v1/fleet").ok::<Fleet>().revision
    }

    pub fn verify(&self) -> Verification {
        self.get("/v1/audit/verify").ok()
    }
}

pub fn action(tool: &str, call_id: &str, arguments: Value) -> Value {
    json!({
        "tool": tool, "call_id": call_id, "arguments": arguments, "plan_version": "1",
        "effect": "some effect", "environment": { "workspace": "shop" },
    })
}

pub fn grant_path(name: &str) -> String {
    format!("/v1/grants/{}", name.replace('/', "%2F"))
}
