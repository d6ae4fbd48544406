//! `haltgate verify`: tests a running server from outside, as its clients and its operator would.

mod checks;
mod server;

use client::Client;
use gate_core::Tls;
use model::api::{Action, ActionRequest, CreatedGrant, NewGrant};
use serde::Serialize;

use self::server::Server;

#[derive(Debug)]
pub struct Options {
    /// The server's, with or without `/v1`.
    pub url: String,
    /// By default, the first that it lists.
    pub model: Option<String>,
    /// The length of the replies that are stopped.
    pub max_tokens: u32,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub check: &'static str,
    #[serde(flatten)]
    pub finding: Finding,
}

/// Each with what was seen.
#[derive(Debug, Serialize)]
#[serde(tag = "outcome", content = "detail", rename_all = "snake_case")]
pub enum Finding {
    Passed(String),
    Violated(String),
    Unproven(String),
}

struct Trial<'a> {
    client: &'a Client,
    server: Server,
    /// Every grant of the trial is below it.
    root: CreatedGrant,
    model: String,
    max_tokens: u32,
    prompt_tokens: u64,
}

impl From<client::Error> for Finding {
    fn from(error: client::Error) -> Self {
        Self::Unproven(format!("the control plane failed: {error}"))
    }
}

/// Its grants are revoked at the end, and expire within the hour if it is interrupted.
pub fn run(client: &Client, options: Options) -> Result<Vec<Check>, client::Error> {
    let url = options.url.trim().trim_end_matches('/').trim_end_matches("/v1").to_owned();
    let server = Server { agent: client::agent(Some(&Tls::default()))?, url };
    let root = client.create_grant(&NewGrant {
        name: format!("verify-{}", jiff::Timestamp::now().as_microsecond()),
        owner: Some("haltgate verify".into()),
        expires: Some("1h".into()),
        ..NewGrant::default()
    })?;
    let (model, max_tokens) = (options.model.unwrap_or_default(), options.max_tokens);
    let mut trial = Trial { client, server, root, model, max_tokens, prompt_tokens: 0 };

    let check = |check, found: Result<String, Finding>| Check {
        check,
        finding: found.map_or_else(|finding| finding, Finding::Passed),
    };
    let mut checks = vec![check("gated", trial.gated())];
    if matches!(checks[0].finding, Finding::Passed(_)) {
        checks.extend([
            check("routes", trial.routes()),
            check("scope", trial.scope()),
            check("revoke", trial.revoke()),
            check("pause", trial.pause()),
            check("budget", trial.budget()),
        ]);
    }
    client.act(&trial.root.grant.name, Action::Revoke, &ActionRequest::default())?;
    Ok(checks)
}
