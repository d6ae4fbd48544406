//! `haltgate hook`: approvals for Claude Code and Codex.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, io};

use agents::hook::{self, Answer, HookCommand, Host};
use clap::{Args, Subcommand, ValueEnum};
use client::Client;
use gate_core::Config;
use model::limits::WAIT_SECONDS;
use serde_json::json;

use super::args::Global;
use super::outcome::{Failure, Report, Status, complain};
use super::render;

#[derive(Subcommand)]
pub(super) enum HookSubcommand {
    /// Answer one event of Claude Code, from standard input. Status 2 blocks the tool
    Claude(Answering),
    /// The same, for Codex
    Codex(Answering),
    /// Add the hook to a coding agent's settings. Run it with the grant's key
    Install(Install),
}

#[derive(Args)]
pub(super) struct Answering {
    /// How long to wait for a person. The host's time-out must be 30 s longer
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = wait)]
    wait: Duration,
}

#[derive(Args)]
pub(super) struct Install {
    /// [default: each one that you have run]
    host: Option<HostName>,
    /// How long a call waits for a person, before the model is told to ask again
    #[arg(long, value_name = "DURATION", default_value = "9m", value_parser = wait)]
    wait: Duration,
    /// Write to this file, in place of your own settings
    #[arg(long, value_name = "FILE", requires = "host")]
    settings: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum HostName {
    Claude,
    Codex,
}

pub(super) fn run(global: &Global, command: HookSubcommand) -> Result<Report, Failure> {
    match command {
        HookSubcommand::Claude(options) => Ok(answer(global, Host::Claude, &options)),
        HookSubcommand::Codex(options) => Ok(answer(global, Host::Codex, &options)),
        HookSubcommand::Install(options) => install(global, options),
    }
}

/// It prints nothing on standard output, where a host would read a grant of permission.
fn answer(global: &Global, host: Host, options: &Answering) -> Report {
    let url = global.url.clone();
    let config = || Config::from_env_with(url, None).map_err(|error| error.to_string());
    let (text, status) = match hook::answer(host, io::stdin(), config, options.wait) {
        Answer::NoObjection => return Report::SILENT,
        // Both hosts take this status, and no other, for a refusal.
        Answer::Block(refusal) => (refusal.to_string(), Status::Usage),
        Answer::OutcomeLost(cause) => {
            (format!("haltgate: the outcome was not recorded: {cause}"), Status::Refused)
        }
    };
    complain(&render::text(&text));
    Report { status, ..Report::SILENT }
}

fn install(global: &Global, Install { host, wait, settings }: Install) -> Result<Report, Failure> {
    let config = global.config()?;
    let identity = Client::new(&config)?.whoami()?;
    if !identity.is_agent() {
        let cure = "the hook needs a grant's key, from `haltgate grant create`";
        return Err(Failure::new(Status::Refused, format!("{} is a token; {cure}", identity.name)));
    }
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty());
    let key_file = variable("HALTGATE_TOKEN_FILE").filter(|_| variable("HALTGATE_TOKEN").is_none());
    let command = HookCommand::new(&config, key_file.as_ref().map(AsRef::as_ref), wait)?;
    let hosts = match host {
        Some(HostName::Claude) => vec![Host::Claude],
        Some(HostName::Codex) => vec![Host::Codex],
        None => Host::ALL.into_iter().filter(|host| host.is_present()).collect(),
    };
    if hosts.is_empty() {
        let cure = "name one, as in `haltgate hook install claude`";
        return Err(Failure::new(
            Status::Usage,
            format!("no coding agent has settings here; {cure}"),
        ));
    }
    let mut files = Vec::new();
    for host in hosts {
        let file = settings.clone().map_or_else(|| host.settings_file(), Ok)?;
        hook::install(host, &file, &command)?;
        files.push(file.to_string_lossy().into_owned());
    }
    global.report(&json!({ "grant": identity.name, "files": files }), |_| {
        let key = match key_file {
            Some(_) => "",
            None => " Start the agent with HALTGATE_TOKEN set, or install again with HALTGATE_TOKEN_FILE.",
        };
        let (grant, files) = (&identity.name, files.join(" and "));
        render::text(&format!("The hook is in {files}, and asks as {grant}. Restart the agent.{key}"))
    })
}

fn wait(text: &str) -> Result<Duration, String> {
    let wait = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    WAIT_SECONDS.check("it", wait.as_secs()).map_err(|problem| problem.message)?;
    Ok(wait)
}
