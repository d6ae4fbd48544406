//! The `haltgate` command: a client of the JSON API, apart from the commands that run a server.
//!
//! Commands return a report and never print, so that all text passes through `render::text` or
//! `render::json` and the exit status is decided in one place. Only streams write as they go.

mod approvals;
mod args;
mod audit;
mod bench;
mod chaos;
mod choices;
mod doctor;
mod etcd;
mod explain;
mod files;
mod grants;
mod hook;
mod limits;
mod mcp;
mod new_file;
mod outcome;
mod policy;
pub mod render;
mod serve;
mod stops;
mod usage;
mod verify;

use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use client::Client;
use gate_core::Config;
use model::api::{Action, ActionRequest, NewToken, Receipt};

use self::args::{Cli, Command, GatesCommand, Global, TokenCommand, Write};
use self::new_file::NewFile;
use self::outcome::{Failure, Report, Status};

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match Cli::try_parse() {
        Ok(Cli { global, command }) => outcome::finish(run(&global, command), global.json),
        Err(error) => outcome::finish_parsing(&error),
    }
}

fn run(global: &Global, command: Command) -> Result<Report, Failure> {
    match command {
        Command::Serve(options) => serve::serve(options),
        Command::Restore(restore) => serve::restore(global, restore),
        Command::Grant(command) => grants::run(global, command),
        Command::Revoke(target) => stops::target(global, Action::Revoke, target, false),
        Command::Pause(switch) => stops::switch(global, Action::Pause, switch),
        Command::Resume(switch) => stops::switch(global, Action::Resume, switch),
        Command::Complete(one) => {
            stops::one(global, Action::Complete, one, ActionRequest::default())
        }
        Command::Receipt { id } => global.receipt(&global.client()?.receipt(id)?),
        Command::Approval(command) => approvals::run(global, command),
        Command::Policy(command) => policy::run(global, command),
        Command::Hook(command) => hook::run(global, command),
        Command::Mcp(options) => mcp::run(global, options),
        Command::Explain { model } => explain::run(global, model),
        Command::Doctor => doctor::run(global),
        Command::Verify(options) => verify::run(global, options),
        Command::Completions { shell } => Ok(completions(shell)),
        Command::Status => status(global),
        Command::Usage(options) => usage::run(global, options),
        Command::Gates { command: None } => gates(global),
        Command::Gates { command: Some(GatesCommand::Forget { gate, reason, write }) } => {
            global.receipt(&global.writer(write)?.forget_gate(&gate, reason)?)
        }
        Command::Apply(options) => files::apply(global, options),
        Command::Audit(audit) => audit::run(global, audit),
        Command::Backup { file } => backup(global, &file),
        Command::Token(command) => token(global, command),
        Command::Bench(command) => bench::run(global, command),
        Command::BenchGates => bench::gates(),
        Command::Chaos(options) => chaos::run(global, options),
        Command::ChaosEngine => chaos::engine(),
        Command::Whoami => global.report(&global.client()?.whoami()?, |identity| {
            let under =
                identity.under.as_ref().map(|top| format!(", under {top}")).unwrap_or_default();
            render::text(&format!("{} ({}{under})", identity.name, identity.role))
        }),
    }
}

fn completions(shell: clap_complete::Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "haltgate", &mut script);
    Report { text: String::from_utf8_lossy(&script).into_owned(), status: Status::Complete }
}

fn status(global: &Global) -> Result<Report, Failure> {
    let client = global.client()?;
    let overview = client.overview()?;
    if global.json {
        return Ok(Report { text: render::json(&overview)?, status: Status::Complete });
    }
    let text = render::status(&overview, &client.fleet()?, &client.approval_stats()?);
    Ok(Report { text, status: Status::Complete })
}

fn gates(global: &Global) -> Result<Report, Failure> {
    let client = global.client()?;
    let gates = client.gates()?;
    let fleet = if global.json { None } else { Some(client.fleet()?) };
    global.report(&gates, |gates| render::gates(&gates.gates, fleet.as_ref()))
}

fn token(global: &Global, command: TokenCommand) -> Result<Report, Failure> {
    match command {
        TokenCommand::Create { name, role, under, write } => {
            global.receipt(&global.writer(write)?.create_token(&NewToken { name, role, under })?)
        }
        TokenCommand::List => {
            global.report(&global.client()?.tokens()?, |list| render::tokens(&list.tokens))
        }
        TokenCommand::Revoke { name, reason, write } => {
            global.receipt(&global.writer(write)?.revoke_token(&name, reason.as_deref())?)
        }
    }
}

fn backup(global: &Global, path: &Path) -> Result<Report, Failure> {
    let client = global.client()?;
    let mut file = NewFile::create(path)?;
    let bytes = io::copy(&mut client.backup()?, &mut file).map_err(|error| {
        let cure = "no file was kept; check the connection and the free space, and try again";
        Failure::new(Status::Unwritten, format!("the backup was cut short ({error}); {cure}"))
    })?;
    file.keep()?;
    let summary = serde_json::json!({ "file": path.to_string_lossy(), "bytes": bytes });
    global.report(&summary, |_| {
        render::text(&format!("Wrote {} to {}.", render::count(bytes, "byte"), path.display()))
    })
}

impl Global {
    fn client(&self) -> Result<Client, Failure> {
        Ok(Client::new(&self.config()?)?)
    }

    fn config(&self) -> Result<Config, Failure> {
        let mut config = Config::from_env().map_err(|error| Failure::new(Status::Usage, error))?;
        if let Some(url) = &self.url {
            config.url.clone_from(url);
        }
        Ok(config)
    }

    fn writer(&self, write: Write) -> Result<Client, Failure> {
        let mut client = self.client()?;
        if let Some(key) = write.idempotency_key {
            client = client.with_idempotency_key(key);
        }
        Ok(write.wait.map(|wait| client.with_wait(wait)).unwrap_or(client))
    }

    /// `for_people` must return text that is already escaped.
    fn report<T: serde::Serialize>(
        &self,
        value: &T,
        for_people: impl FnOnce(&T) -> String,
    ) -> Result<Report, Failure> {
        let text = if self.json { render::json(value)? } else { for_people(value) };
        Ok(Report { text, status: Status::Complete })
    }

    fn receipt(&self, receipt: &Receipt) -> Result<Report, Failure> {
        Ok(self.report(receipt, render::receipt)?.complete_if(receipt.complete))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parses(line: &str) -> bool {
        Cli::try_parse_from(["haltgate"].into_iter().chain(line.split(' '))).is_ok()
    }

    #[test]
    fn every_way_to_name_a_target_parses() {
        Cli::command().debug_assert();
        for line in [
            "revoke team/agent --reason done --if-version 3 --json",
            "revoke --owner ana --label a=b --label c=d --dry-run",
            "pause --all --if-version 2 --wait 1s",
            "resume --label a=b --idempotency-key k --if-version 9",
            "grant release team --tree",
            "grant release --owner ana --dry-run",
            "grant set-budget team unlimited",
            "pause --model m --reason bad",
            "grant edit team --rate 60k/min --burst 1k --budget none --check-in 30s",
            "grant edit team --model a --model b --label env= --purpose p",
            "grant edit team --all-models",
            "apply fleet.toml --dry-run --prune --revive",
            "gates forget gpu-1 --reason gone",
            "usage --since 7d --by label:team --csv",
            "audit verify --json",
        ] {
            assert!(parses(line), "{line}");
        }
    }

    #[test]
    fn an_option_that_would_be_ignored_is_refused() {
        for line in [
            "revoke",
            "revoke --all",
            "revoke --dry-run",
            "revoke team --dry-run",
            "revoke team --owner ana",
            "pause",
            "pause --all --dry-run",
            "pause --all team",
            "resume --all --label a=b",
            "pause --model m --all",
            "pause --model m team",
            "revoke --model m",
            "grant edit team --model a --all-models",
            "grant import keys.csv --teams teams.csv",
            "complete team --dry-run",
            "grant release team --dry-run",
            "grant release --owner ana --tree",
            "audit --grant team export",
            "serve --data d --tls-client-ca ca.pem",
        ] {
            assert!(!parses(line), "{line}");
        }
    }
}
