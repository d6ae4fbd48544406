//! The list of commands, and the arguments that they share. Doc comments are `--help`'s text.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use model::api::Role;

use super::approvals::ApprovalCommand;
use super::audit::Audit;
use super::bench::Bench;
use super::chaos::Chaos;
use super::files::Apply;
use super::grants::GrantCommand;
use super::hook::HookSubcommand;
use super::mcp::Mcp;
use super::policy::PolicyCommand;
use super::serve::{Restore, Serve};
use super::usage::Usage;
use super::verify::Verify;

const AFTER_HELP: &str = "\
Environment:
  HALTGATE_URL                          the control plane, or its replicas with commas
                                        between [default: http://127.0.0.1:7411]
  HALTGATE_TOKEN, HALTGATE_TOKEN_FILE   a token, or a grant's key
  HALTGATE_CA_FILE                      the authority to trust for https
  HALTGATE_CERT_FILE, HALTGATE_KEY_FILE this client's identity, for mutual TLS

Exit status:
  0 complete   1 refused   2 usage   3 committed but incomplete
  4 outcome unknown   5 unreachable   6 output not written";

/// Stops, pauses and caps LLM streams and agents while they run
#[derive(Parser)]
#[command(name = "haltgate", version, after_help = AFTER_HELP)]
pub(super) struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(super) struct Global {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
    /// The control plane or its replicas, in place of HALTGATE_URL
    #[arg(long, global = true)]
    pub url: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Run the control plane
    Serve(Serve),
    /// Show what needs attention: the fastest spenders, grants at a limit, gates in trouble
    Status,
    /// Create, inspect and change grants
    #[command(subcommand)]
    Grant(GrantCommand),
    /// Bring grants into line with a file, all or none. It is safe to run again
    Apply(Apply),
    /// Stop a grant and all below it, for good
    Revoke(Target),
    /// Hold a grant and all below it, a model or the fleet, until it is resumed
    Pause(Switch),
    /// End a pause
    Resume(Switch),
    /// End a grant whose work is done, and all below it
    Complete(One),
    /// Show what an earlier write achieved
    Receipt { id: u64 },
    /// List and decide agents' requests to act
    #[command(subcommand)]
    Approval(ApprovalCommand),
    /// Say which actions need a person
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Put Claude Code or Codex behind the policy
    #[command(subcommand)]
    Hook(HookSubcommand),
    /// Put an MCP server behind the policy. Its client runs this in its place
    Mcp(Mcp),
    /// Report who spent what, over a span of time
    Usage(Usage),
    /// List the gates, and what observers would have refused
    Gates {
        #[command(subcommand)]
        command: Option<GatesCommand>,
    },
    /// Read, export or verify the audit trail
    Audit(Audit),
    /// Copy the store to a new file, while it serves
    Backup { file: PathBuf },
    /// Start a new history from a backup, with every grant quarantined
    Restore(Restore),
    /// Create, list and revoke access tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Show the name and role of the token in use
    Whoami,
    /// Say why gates refuse the key on standard input
    Explain {
        /// The model that it asks for
        #[arg(long)]
        model: Option<String>,
    },
    /// Say why a gate cannot connect. With a grant's key, check coding agents' hooks
    Doctor,
    /// Test a running inference server: a revoke, a pause, a budget, scope and open routes
    Verify(Verify),
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
    /// Measure how fast a stop is, or what a busy fleet costs
    #[command(subcommand)]
    Bench(Bench),
    #[command(name = lab::bench::gates::SUBCOMMAND, hide = true)]
    BenchGates,
    /// Test the guarantee under real faults, on a control plane and gates of its own
    Chaos(Chaos),
    #[command(name = lab::chaos::engine::SUBCOMMAND, hide = true)]
    ChaosEngine,
}

#[derive(Args)]
pub(super) struct Write {
    /// Repeat a write safely by giving the same key [default: a random one]
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Return after this long, with status 3, if gates are still pending
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub(super) struct Change {
    /// Why, for the receipt and the audit trail
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// Refuse unless the grant, or the fleet's switch, is at this version
    #[arg(long, value_name = "VERSION")]
    pub if_version: Option<u64>,
    #[command(flatten)]
    pub write: Write,
}

#[derive(Args)]
pub(super) struct One {
    /// The grant's whole path, such as team/agent-7
    pub name: String,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Args)]
#[command(group = ArgGroup::new("which").required(true).multiple(true))]
pub(super) struct Target {
    /// The grant's whole path, such as team/agent-7
    #[arg(group = "which", conflicts_with_all = ["owner", "labels", "dry_run"])]
    pub name: Option<String>,
    /// Every grant of this owner
    #[arg(long, value_name = "WHO", group = "which")]
    pub owner: Option<String>,
    /// Every grant with this label; repeat it to require several
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label, group = "which")]
    pub labels: Vec<(String, String)>,
    /// List what --owner and --label match, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub change: Change,
}

#[derive(Args)]
pub(super) struct Switch {
    #[command(flatten)]
    pub target: Target,
    /// The fleet-wide switch, which leaves single pauses alone
    #[arg(long, group = "which", conflicts_with_all = ["name", "owner", "labels", "dry_run"])]
    pub all: bool,
    /// Every request that runs this model, whatever its grant
    #[arg(long, group = "which", conflicts_with_all = ["name", "owner", "labels", "dry_run", "all"])]
    pub model: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum TokenCommand {
    /// Create a token, and print it
    Create {
        name: String,
        #[arg(long, value_parser = super::choices::roles())]
        role: Role,
        /// Confine an operator, an approver or a viewer to this grant and all below it
        #[arg(long, value_name = "GRANT")]
        under: Option<String>,
        #[command(flatten)]
        write: Write,
    },
    /// List the tokens' names and roles
    List,
    /// Revoke a token
    Revoke {
        name: String,
        /// Why, for the audit trail
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        write: Write,
    },
}

#[derive(Subcommand)]
pub(super) enum GatesCommand {
    /// Forget a gate that is lost. What it had borrowed stays unaccounted
    Forget {
        /// Its name or its id
        gate: String,
        /// Why, for the audit trail
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        write: Write,
    },
}

pub(super) fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as team=search")?;
    Ok((key.to_owned(), value.to_owned()))
}
