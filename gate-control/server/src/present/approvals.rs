//! Approvals as the API shows them: alone, in figures, and on a stop's receipt.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use ledger::{Approval, ApprovalText, Disposition, Entry, Event, Ledger, Principal};
use model::api::{
    self as types, ActionList, ApprovalState, ApprovalStats, Cause, ListedAction, State,
    StoppedActions, VoidCause,
};
use serde::{Serialize, Serializer, ser};
use serde_json::value::RawValue;

use super::{actor, states};

/// How many actions of each kind a receipt names.
const NAMED_ACTIONS: usize = 100;

pub(crate) type ShownApproval = types::Approval<StoredAction>;

/// It is written out as the JSON that was stored, so the driver's thread neither copies nor parses it.
#[derive(Debug)]
pub(crate) struct StoredAction(Arc<ApprovalText>);

impl Serialize for StoredAction {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = self.0.request.as_ref().map_or("", |request| &request.json);
        serde_json::from_str::<&RawValue>(json).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

pub(crate) fn approval(ledger: &Ledger, it: &Approval) -> ShownApproval {
    let decided = ledger.decided_request(it);
    let (decided_by, decided_at) = decided.decision.clone().unzip();
    types::Approval {
        id: it.id.to_string(),
        state: it.state,
        void_because: it.void_because,
        grant: ledger.name_of(it.grant),
        owner: ledger.tree().get(it.family).map(|it| it.details.owner.clone()).unwrap_or_default(),
        action: StoredAction(Arc::clone(&it.text)),
        policy_version: it.terms.policy_version,
        why: it.request().map(|request| request.why.clone()).unwrap_or_default(),
        rule: it.request().and_then(|request| request.rule.clone()),
        repeat_of: it.repeat_of().map(String::from),
        approver: it.ask().and_then(|ask| ask.approver.clone()),
        backup: it.ask().and_then(|ask| ask.backup.clone()),
        escalated: it.escalated,
        reassignment: (it.reassigned_at > 0).then(|| Cause::of_write(it.reassigned_at)),
        grant_hold: Some(ledger.state(it.grant))
            .filter(|(state, _)| it.state.is_open() && *state != State::AwaitingApproval)
            .and_then(|state| states::hold(ledger, state, it.requested_at)),
        holds_tokens: it.ask().is_some_and(|ask| ask.hold_tokens),
        has_run_state: it.run.is_some(),
        revision: it.revision,
        requested_at: it.requested_at,
        escalates_at: it.escalates_at(),
        deadline: it.deadline(),
        decided_by,
        decided_at,
        withdrawn_by: it.withdrawn_by.as_ref().map(|who| actor(ledger, who)),
        reason: match it.withdrawn_by {
            Some(_) => it.text.withdrawal.clone(),
            None => decided.text.reason.clone(),
        },
        claim_by: it.claim_by(),
        claimed_at: it.claim.map(|claim| claim.at),
        resumed: it.claim.is_some_and(|claim| claim.resumed),
        detail: it.text.detail.clone(),
    }
}

pub(crate) fn approval_stats(
    ledger: &Ledger,
    principal: &Principal,
    now: Timestamp,
) -> ApprovalStats {
    let (mut stats, mut decisions) = (ApprovalStats::default(), Vec::new());
    for it in ledger.approvals().iter().filter(|it| ledger.reaches(principal, it.grant)) {
        let is = |state| u64::from(it.state == state);
        stats.since.get_or_insert(it.requested_at);
        if it.is_pending() {
            stats.waiting += 1;
            stats.mine += u64::from(it.waits_for(principal));
            stats.longest_wait_ms.get_or_insert(millis(it.requested_at, now));
        }
        if let Some((_, at)) = it.decision {
            decisions.push(millis(it.requested_at, at));
            stats.rejected += is(ApprovalState::Rejected);
            stats.approved += 1 - is(ApprovalState::Rejected);
        }
        stats.repeats += u64::from(it.repeat_of().is_some());
        stats.automatic += u64::from(it.terms.answer == Disposition::Automatic);
        stats.denied += u64::from(it.terms.answer == Disposition::Denied);
        stats.escalated += u64::from(it.escalated);
        stats.expired += is(ApprovalState::Expired);
        stats.void += is(ApprovalState::Void);
        stats.unknown += is(ApprovalState::Unknown);
        stats.resumed += u64::from(it.claim.is_some_and(|claim| claim.resumed));
    }
    decisions.sort_unstable();
    let percentile = |percent: usize| {
        decisions.get((decisions.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    };
    ApprovalStats {
        decision_p50_ms: percentile(50),
        decision_p90_ms: percentile(90),
        decision_max_ms: percentile(100),
        ..stats
    }
}

/// It is worked out afresh, so an action that was under way moves on when its outcome is known.
pub(super) fn stopped_actions(ledger: &Ledger, stop: &Entry) -> StoppedActions {
    let revision = stop.header.revision;
    let mut stopped = StoppedActions::default();
    let mut earlier = ledger.approvals().before(revision).peekable();
    if earlier.peek().is_none() {
        return stopped;
    }
    let events = stop.events();
    let is_fleet_wide = matches!(events[..], [Event::FleetPaused]);
    let named = HashSet::<_>::from_iter(events.iter().flat_map(|event| event.subjects()));
    for it in earlier {
        let was_claimed = it.claim.is_some_and(|claim| claim.revision < revision);
        let list = match (it.state, it.void_because) {
            (_, Some(VoidCause::Withdrawn | VoidCause::ApproverRevoked))
                if it.state_at == revision =>
            {
                // These stops name their requests, and reach no grant.
                add_to(ledger, &mut stopped.cancelled, it);
                continue;
            }
            (ApprovalState::Unknown, _) if was_claimed => &mut stopped.under_way,
            _ if was_claimed => &mut stopped.done,
            (_, Some(VoidCause::GrantStopped | VoidCause::KeyRotated))
                if it.state_at == revision || (stop.plan().is_some() && it.state_at > revision) =>
            {
                &mut stopped.cancelled
            }
            _ => continue,
        };
        if is_fleet_wide || ledger.tree().ancestors(it.grant).any(|it| named.contains(&it.id)) {
            add_to(ledger, list, it);
        }
    }
    stopped
}

fn add_to(ledger: &Ledger, list: &mut ActionList, it: &Approval) {
    list.count += 1;
    if list.actions.len() < NAMED_ACTIONS {
        list.actions.push(ListedAction {
            id: it.id.to_string(),
            grant: ledger.name_of(it.grant),
            tool: it.tool().to_owned(),
            state: it.state,
        });
    }
}

/// Zero if the clock was stepped back between them.
fn millis(from: Timestamp, to: Timestamp) -> u64 {
    to.duration_since(from).as_millis().try_into().unwrap_or(0)
}
