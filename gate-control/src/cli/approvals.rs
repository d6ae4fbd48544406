//! `haltgate approval`: the queue of agents' actions.

use clap::{Args, Subcommand};
use model::api::{ApprovalDecision, ApprovalPage, ApprovalQuery, ApprovalState, Reassignment};

use super::args::{Global, Write};
use super::outcome::{Failure, Report};
use super::render;

#[derive(Subcommand)]
pub(super) enum ApprovalCommand {
    /// List the requests that wait for a person
    List(List),
    /// Show one request, with its whole action and environment
    Show { id: String },
    /// Let an action run, once
    Approve(Decision),
    /// Refuse an action, for good within its plan version
    Reject(Decision),
    /// Make a request void, whether pending or approved, before it is claimed
    Withdraw(Decision),
    /// Hand a request to another approver
    Reassign {
        #[command(flatten)]
        decision: Decision,
        /// The name of an approver's or an admin's token
        #[arg(long, value_name = "NAME")]
        to: String,
    },
    /// Count requests by what became of them, and time decisions
    Stats,
}

#[derive(Args)]
pub(super) struct List {
    #[arg(long, default_value = "pending", value_parser = super::choices::approval_states())]
    state: ApprovalState,
    /// Every state
    #[arg(long, conflicts_with = "state")]
    all: bool,
    /// This grant and all below it
    #[arg(long, value_name = "NAME")]
    grant: Option<String>,
    /// Those assigned to this token, or escalated to it
    #[arg(long, value_name = "NAME")]
    approver: Option<String>,
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Those that wait for you
    #[arg(long, conflicts_with_all = ["state", "all"])]
    mine: bool,
    /// Those that a person has decided, in any state
    #[arg(long, conflicts_with_all = ["state", "all", "mine"])]
    decided: bool,
}

#[derive(Args)]
pub(super) struct Decision {
    id: String,
    /// Why. The agent can read the reason for a decision or a withdrawal
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    write: Write,
}

pub(super) fn run(global: &Global, command: ApprovalCommand) -> Result<Report, Failure> {
    let approval = match command {
        ApprovalCommand::List(List { state, all, grant, approver, tool, mine, decided }) => {
            let state = (!all && !decided).then_some(state);
            let query = ApprovalQuery {
                state,
                grant,
                approver,
                tool,
                mine,
                decided,
                ..ApprovalQuery::default()
            };
            let page =
                ApprovalPage { approvals: global.client()?.all_approvals(&query)?, next: None };
            return global.report(&page, |page| render::approvals(&page.approvals, state));
        }
        ApprovalCommand::Stats => {
            return global.report(&global.client()?.approval_stats()?, render::approval_stats);
        }
        ApprovalCommand::Show { id } => global.client()?.approval(&id)?,
        ApprovalCommand::Approve(Decision { id, reason, write }) => {
            global.writer(write)?.approve(&id, &ApprovalDecision { reason })?
        }
        ApprovalCommand::Reject(Decision { id, reason, write }) => {
            global.writer(write)?.reject(&id, &ApprovalDecision { reason })?
        }
        ApprovalCommand::Withdraw(Decision { id, reason, write }) => {
            global.writer(write)?.withdraw(&id, &ApprovalDecision { reason })?
        }
        ApprovalCommand::Reassign { decision: Decision { id, reason, write }, to } => {
            global.writer(write)?.reassign(&id, &Reassignment { to, reason })?
        }
    };
    global.report(&approval, render::approval)
}
