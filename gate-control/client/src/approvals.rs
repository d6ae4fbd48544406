//! The client's calls about agents' actions, and about the policy.

use std::time::Duration;

use model::api::{
    ActionOutcome, Approval, ApprovalDecision, ApprovalPage, ApprovalQuery, ApprovalStats,
    AwaitDecision, CaseChanges, Cases, Claim, NewApproval, NewPolicy, PolicyQuery, PolicyText,
    Reassignment, RunState,
};
use model::time::millis;

use super::{Client, Error, TIMEOUT, segment, with_query};

impl Client {
    /// Needs an agent's key. Asking again for the same call finds the same request.
    pub fn request_action(&self, request: &NewApproval) -> Result<Approval, Error> {
        self.post("approvals", request, TIMEOUT)
    }

    /// Run the action only after this has succeeded, which it does once.
    pub fn claim(&self, id: &str, claim: &Claim) -> Result<Approval, Error> {
        self.post(&route(id, "/claim")?, claim, TIMEOUT)
    }

    pub fn record_outcome(&self, id: &str, outcome: &ActionOutcome) -> Result<Approval, Error> {
        self.post(&route(id, "/outcome")?, outcome, TIMEOUT)
    }

    pub fn save_run(&self, id: &str, run: &RunState) -> Result<Approval, Error> {
        self.post(&route(id, "/run")?, run, TIMEOUT)
    }

    pub fn load_run(&self, id: &str) -> Result<RunState, Error> {
        self.get(&route(id, "/run")?, TIMEOUT)
    }

    pub fn approval(&self, id: &str) -> Result<Approval, Error> {
        self.await_decision(id, Duration::ZERO)
    }

    /// Returns when it is no longer pending, or after `wait`, which counts as 30 s at most.
    pub fn await_decision(&self, id: &str, wait: Duration) -> Result<Approval, Error> {
        let wait_ms = millis(wait);
        self.get(&with_query(&route(id, "")?, &AwaitDecision { wait_ms })?, TIMEOUT)
    }

    /// One page. See also [`Client::all_approvals`].
    pub fn approvals(&self, query: &ApprovalQuery) -> Result<ApprovalPage, Error> {
        self.get(&with_query("approvals", query)?, TIMEOUT)
    }

    /// Every page, from `query.before` back or from `query.after` on.
    pub fn all_approvals(&self, query: &ApprovalQuery) -> Result<Vec<Approval>, Error> {
        let (mut query, mut approvals) = (query.clone(), Vec::new());
        loop {
            let page = self.approvals(&query)?;
            approvals.extend(page.approvals);
            *(if query.after.is_some() { &mut query.after } else { &mut query.before }) = page.next;
            if page.next.is_none() {
                return Ok(approvals);
            }
        }
    }

    pub fn approval_stats(&self) -> Result<ApprovalStats, Error> {
        self.get("approvals/stats", TIMEOUT)
    }

    pub fn approve(&self, id: &str, decision: &ApprovalDecision) -> Result<Approval, Error> {
        self.post(&route(id, "/approve")?, decision, TIMEOUT)
    }

    pub fn reject(&self, id: &str, decision: &ApprovalDecision) -> Result<Approval, Error> {
        self.post(&route(id, "/reject")?, decision, TIMEOUT)
    }

    /// Makes a request void, unless it has been claimed.
    pub fn withdraw(&self, id: &str, decision: &ApprovalDecision) -> Result<Approval, Error> {
        self.post(&route(id, "/withdraw")?, decision, TIMEOUT)
    }

    pub fn reassign(&self, id: &str, reassignment: &Reassignment) -> Result<Approval, Error> {
        self.post(&route(id, "/reassign")?, reassignment, TIMEOUT)
    }

    /// By default, the version in force.
    pub fn policy(&self, version: Option<u64>) -> Result<PolicyText, Error> {
        self.get(&with_query("policy", &PolicyQuery { version })?, TIMEOUT)
    }

    pub fn apply_policy(&self, policy: &NewPolicy) -> Result<PolicyText, Error> {
        self.post("policy", policy, TIMEOUT)
    }

    pub fn cases(&self) -> Result<Cases, Error> {
        self.get("policy/cases", TIMEOUT)
    }

    pub fn change_cases(&self, changes: &CaseChanges) -> Result<Cases, Error> {
        self.post("policy/cases", changes, TIMEOUT)
    }
}

fn route(id: &str, tail: &str) -> Result<String, Error> {
    Ok(format!("approvals/{}{tail}", segment(id)?))
}
