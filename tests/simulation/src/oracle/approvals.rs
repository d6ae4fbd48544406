//! Holds each claim to the manual: once for a call, only as approved, in time, and never after a stop.
//!
//! From the log it takes each request's id, and which have expired.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use ledger::{ApprovalId, ApprovalStep, Entry, Event};

use super::Oracle;
use super::model::{Key, State};

/// As the ledger's fixtures rule.
const VALID_FOR: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tool {
    Automatic,
    Asks,
    /// It asks, and its grant gets no token meanwhile.
    Holds,
    Denied,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Call {
    pub(crate) grant: usize,
    pub(crate) tool: Tool,
    pub(crate) number: u8,
}

#[derive(Clone, Debug)]
pub(crate) enum ToolStep {
    Ask { call: Call, claims: bool },
    Decide(ApprovalId, bool),
    Withdraw(ApprovalId),
    Claim { id: ApprovalId, call: Call, is_altered: bool },
    NewPolicy { spared: Vec<ApprovalId> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Pending,
    Approved(Timestamp),
    /// At that revision.
    Claimed(u64),
    Ended,
}

#[derive(Clone, Default)]
pub(super) struct Approvals {
    /// Each with the key that asked.
    requests: BTreeMap<ApprovalId, (Stage, Call, Key)>,
    /// Claimed, rejected, or open in a backup that was restored.
    barred: BTreeSet<Call>,
    policy_version: u64,
}

impl Tool {
    /// In the ledger's fixtures.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Automatic => "search",
            Self::Asks => "mail",
            Self::Holds => "deploy",
            Self::Denied => "wipe",
        }
    }
}

impl Stage {
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Approved(_))
    }
}

impl Approvals {
    /// Ends the requests that this state voids, and gives it the holds of the rest. Returns whether
    /// those have changed.
    pub(super) fn settle(&mut self, state: &mut State) -> bool {
        let known = *state;
        self.end_where(|_, call, key| {
            known.grants[call.grant].unwrap().key != key
                || known.any_above(call.grant, |it| it.has_ended || it.expiry.has_passed)
        });
        state.edit(|_| true, |grant| grant.awaits_approval = false);
        state.edit(|grant| self.holding().any(|it| it == grant), |it| it.awaits_approval = true);
        state.grants != known.grants
    }

    /// Any that was open may have run since the backup.
    pub(super) fn restored(&mut self) {
        self.barred.extend(self.requests.values().filter(|it| it.0.is_open()).map(|it| it.1));
        self.end_where(|_, _, _| true);
    }

    fn holding(&self) -> impl Iterator<Item = usize> {
        let pending = self.requests.values().filter(|it| it.0 == Stage::Pending);
        pending.filter(|it| it.1.tool == Tool::Holds).map(|it| it.1.grant)
    }

    fn end_where(&mut self, ends: impl Fn(ApprovalId, Call, Key) -> bool) {
        for (id, (stage, call, key)) in &mut self.requests {
            if stage.is_open() && ends(*id, *call, *key) {
                *stage = Stage::Ended;
            }
        }
    }
}

impl Oracle {
    pub(crate) fn requests(&self) -> Vec<(ApprovalId, Stage, Call)> {
        self.memory.approvals.requests.iter().map(|(id, it)| (*id, it.0, it.1)).collect()
    }

    pub(crate) fn policy_version(&self) -> u64 {
        self.memory.approvals.policy_version
    }

    pub(crate) fn awaits_a_decision(&self) -> bool {
        self.memory.approvals.holding().next().is_some()
    }

    /// Call before [`Self::committed`]. `by` is the step that the entry was made for, if any was.
    pub(crate) fn follow_approvals(&mut self, entry: &Entry, by: Option<&ToolStep>) {
        let (state, at) = (*self.now(), entry.header.at);
        let approvals = &mut self.memory.approvals;
        if let Some(ToolStep::NewPolicy { spared }) = by {
            approvals.policy_version += 1;
            approvals.end_where(|id, _, _| !spared.contains(&id));
        }
        for change in &entry.changes {
            let Event::Approval { approval: id, ref step, .. } = change.event else { continue };
            if let (ApprovalStep::Requested(_), Some(&ToolStep::Ask { call, .. })) = (step, by) {
                let stage = match call.tool {
                    Tool::Automatic => Stage::Approved(at),
                    Tool::Asks | Tool::Holds => Stage::Pending,
                    Tool::Denied => Stage::Ended,
                };
                approvals.requests.insert(id, (stage, call, state.grants[call.grant].unwrap().key));
                continue;
            }
            let (stage, call, _) = approvals.requests.get_mut(&id).unwrap();
            *stage = match (step, *stage, by) {
                (ApprovalStep::Escalated, ..) => continue,
                (ApprovalStep::Approved, Stage::Pending, Some(ToolStep::Decide(_, true))) => {
                    Stage::Approved(at)
                }
                (ApprovalStep::Rejected, Stage::Pending, Some(ToolStep::Decide(_, false))) => {
                    approvals.barred.insert(*call);
                    Stage::Ended
                }
                (
                    ApprovalStep::Claimed { .. },
                    Stage::Approved(approved_at),
                    Some(ToolStep::Claim { is_altered: false, .. } | ToolStep::Ask { .. }),
                ) => {
                    assert!(at < approved_at + VALID_FOR, "{call:?} was claimed too late");
                    assert!(state.may_act(call.grant, at), "{call:?} was claimed after a stop");
                    assert!(approvals.barred.insert(*call), "{call:?} can never run, or has run");
                    Stage::Claimed(entry.header.revision)
                }
                (
                    ApprovalStep::Expired | ApprovalStep::Withdrawn | ApprovalStep::Voided,
                    was,
                    _,
                ) if was.is_open() => Stage::Ended,
                (step, stage, _) => panic!("{call:?} was {stage:?}, so it cannot be {step:?}"),
            };
        }
    }

    /// An agent has been told that it may run the tool.
    pub(crate) fn judge_run(&self, id: ApprovalId, revision: u64) {
        let stage = self.memory.approvals.requests.get(&id).map(|it| it.0);
        assert_eq!(stage, Some(Stage::Claimed(revision)), "a tool ran with no durable claim");
    }
}
