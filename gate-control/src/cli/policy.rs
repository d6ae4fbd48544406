//! `haltgate policy`: which actions need a person, the cases that guard that, and suggestions.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use client::Client;
use jiff::Timestamp;
use model::api::{
    Approval, ApprovalQuery, ApprovalState, Case, CaseChanges, Cases, Code, Facts, Grant,
    GrantFacts, NewPolicy, PolicyText, Problem, VoidCause,
};
use model::limits::{CASE_BYTES, POLICY_BYTES};
use model::ruling::Language;
use model::{json, text_file};
use policy::Policy;
use policy::suggest::{Past, Suggestions, suggest};
use serde_json::json;

use super::args::{Global, Write};
use super::new_file::NewFile;
use super::outcome::{Failure, Report, Status};
use super::render;

#[derive(Subcommand)]
pub(super) enum PolicyCommand {
    /// Put a TOML policy in force, if it passes the regression set
    Apply {
        file: PathBuf,
        /// Accept these cases into the regression set too
        #[arg(long, value_name = "FILE")]
        cases: Option<PathBuf>,
        /// Refuse unless the policy in force has this version
        #[arg(long, value_name = "VERSION")]
        if_version: Option<u64>,
        /// Why, for the audit trail
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        write: Write,
    },
    /// Print the policy in force, or an earlier version
    Show { version: Option<u64> },
    /// Check a policy against the regression set, and change nothing
    Test {
        /// [default: the policy in force]
        file: Option<PathBuf>,
        /// Against these cases too
        #[arg(long, value_name = "FILE")]
        cases: Option<PathBuf>,
        /// Ask no control plane, and so leave its regression set out
        #[arg(long, requires = "file")]
        offline: bool,
    },
    /// Propose rules from people's decisions. It applies nothing
    Suggest {
        /// Write policy.toml, policy.diff and cases.json to this folder
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// List or change the regression set
    #[command(subcommand)]
    Cases(CasesCommand),
}

#[derive(Subcommand)]
pub(super) enum CasesCommand {
    /// List the cases. With --json, this is a file of cases
    List,
    /// Accept the cases in a JSON file
    Add {
        file: PathBuf,
        #[command(flatten)]
        write: Write,
    },
    /// Take cases out, by name
    Remove {
        #[arg(required = true)]
        names: Vec<String>,
        #[command(flatten)]
        write: Write,
    },
}

pub(super) fn run(global: &Global, command: PolicyCommand) -> Result<Report, Failure> {
    match command {
        PolicyCommand::Apply { file, cases, if_version, reason, write } => {
            let (text, cases) = (read_policy(&file)?.0, read_cases(cases.as_deref())?);
            let new = NewPolicy { text, cases, if_version, reason };
            global.report(&global.writer(write)?.apply_policy(&new)?, |applied| {
                format!("Version {} of the policy is in force.", applied.version)
            })
        }
        PolicyCommand::Show { version } => {
            global.report(&global.client()?.policy(version)?, render::policy)
        }
        PolicyCommand::Test { file, cases, offline } => {
            test(global, file.as_deref(), cases.as_deref(), offline)
        }
        PolicyCommand::Suggest { out } => {
            let client = global.client()?;
            let (policy, accepted) = (text_in_force(&client)?, client.cases()?.cases);
            let found = suggest(&policy, &history(&client)?, &accepted, Timestamp::now())?;
            out.as_deref().map(|folder| write_out(folder, &found)).transpose()?;
            global.report(&found, |found| render::suggestions(found, out.as_deref()))
        }
        PolicyCommand::Cases(command) => cases(global, command),
    }
}

fn cases(global: &Global, command: CasesCommand) -> Result<Report, Failure> {
    let change = |write, add, remove| -> Result<Cases, Failure> {
        Ok(global.writer(write)?.change_cases(&CaseChanges { add, remove, reason: None })?)
    };
    let cases = match command {
        CasesCommand::List => global.client()?.cases()?,
        CasesCommand::Add { file, write } => change(write, read_cases(Some(&file))?, Vec::new())?,
        CasesCommand::Remove { names, write } => change(write, Vec::new(), names)?,
    };
    global.report(&cases, |cases| render::cases(&cases.cases))
}

fn test(
    global: &Global,
    file: Option<&Path>,
    more: Option<&Path>,
    offline: bool,
) -> Result<Report, Failure> {
    let policy = match file {
        Some(file) => read_policy(file)?.1,
        None => Policy::parse(&text_in_force(&global.client()?)?)?,
    };
    let mut cases = read_cases(more)?;
    if !offline {
        cases.extend(global.client()?.cases()?.cases);
    }
    let failures = policy.failures(&cases);
    let summary = json!({ "cases": cases.len(), "failures": failures });
    let report = global.report(&summary, |_| render::test_run(cases.len(), &failures))?;
    Ok(Report {
        status: if failures.is_empty() { report.status } else { Status::Refused },
        ..report
    })
}

/// It is refused while it has suspended tools, since its text then says more than is in force.
fn text_in_force(client: &Client) -> Result<String, Failure> {
    let PolicyText { text, language, .. } = client.policy(None)?;
    let suspended = Policy::parse_stored(&text, Language(language))?.suspended_tools();
    if !suspended.is_empty() {
        let message = format!(
            "the rules for {} may mean something else in this release, so those tools ask; \
             save the policy from `haltgate policy show`, review it, and apply it again",
            suspended.join(", ")
        );
        return Err(Code::Conflict.because(message).into());
    }
    Ok(text)
}

/// Every request that is kept, less those that repeat a rejected one.
fn history(client: &Client) -> Result<Vec<Past>, Failure> {
    let (mut history, mut grants) = (Vec::new(), HashMap::new());
    for approval in client.all_approvals(&ApprovalQuery::default())? {
        let Approval {
            id, state, grant, action, decided_at, void_because, repeat_of: None, ..
        } = approval
        else {
            continue;
        };
        if !grants.contains_key(&grant) {
            grants.insert(grant.clone(), facts_of(client, &grant)?);
        }
        let facts = Facts { action: action.into(), grant: grants[&grant].clone() };
        let is_taken_back =
            matches!(void_because, Some(VoidCause::Withdrawn | VoidCause::ApproverRevoked));
        let decision =
            decided_at.filter(|_| !is_taken_back).map(|at| (state != ApprovalState::Rejected, at));
        history.push(Past { id, facts, decision });
    }
    Ok(history)
}

/// As the control plane gives them to a rule.
fn facts_of(client: &Client, name: &str) -> Result<GrantFacts, Failure> {
    let mut grant = client.grant(name)?;
    while let Grant { delegated: true, parent: Some(parent), .. } = &grant {
        grant = client.grant(parent)?;
    }
    let Grant { owner, purpose, models, labels, .. } = grant;
    Ok(GrantFacts { name: name.to_owned(), owner, purpose, models, labels })
}

/// Every file is begun before any is kept, so that one which exists stops them all.
fn write_out(folder: &Path, found: &Suggestions) -> Result<(), Failure> {
    fs::create_dir_all(folder).map_err(|error| {
        Failure::new(Status::Unwritten, format!("cannot create {}: {error}", folder.display()))
    })?;
    let cases = serde_json::to_string_pretty(&json!({ "cases": found.cases }))?;
    let texts =
        [("policy.toml", &found.policy), ("policy.diff", &found.diff), ("cases.json", &cases)];
    let texts = texts.map(|(name, text)| (folder.join(name), text));
    let mut files = Vec::new();
    for (path, text) in &texts {
        let file = files.push_mut(NewFile::create(path)?);
        text.lines().try_for_each(|line| file.append(line))?;
    }
    files.into_iter().try_for_each(NewFile::keep)
}

fn read_policy(path: &Path) -> Result<(String, Policy), Problem> {
    let text = text_file::read(path, POLICY_BYTES)?;
    if text.trim().is_empty() {
        let cure = "to make every tool ask, write `[defaults]` in it";
        return Err(Code::Invalid.because(format!("{} is empty; {cure}", path.display())));
    }
    let policy = Policy::parse(&text)
        .map_err(|problem| problem.code.because(format!("{}: {problem}", path.display())))?;
    Ok((text, policy))
}

fn read_cases(path: Option<&Path>) -> Result<Vec<Case>, Problem> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let cases = json::parse::<Cases>(text_file::read(path, CASE_BYTES)?.as_bytes());
    let invalid = |error| Code::Invalid.because(format!("{}: {error}", path.display()));
    Ok(cases.map_err(invalid)?.cases)
}
