//! An agent's side of one approval: it asks, waits and claims.

use std::thread;
use std::time::Duration;

use client::{Client, Error};
use model::api::{Approval, ApprovalState, Claim, Code, NewApproval, Problem, ToolCall};

const RETRY: Duration = Duration::from_millis(500);

/// Why a tool may not run. Its text is for the agent's model.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "Haltgate: this call has not run, because it still waits for a person (request {id}). \
         Make exactly the same call again to go on waiting. Do not work around it."
    )]
    Pending { id: String },
    #[error("Haltgate: this call has not run, because {0}. {advice}", advice = advice(.0))]
    Denied(Problem),
    #[error(
        "Haltgate: this call has not run, because it could not be checked: {0}. \
         Do not work around it; tell the user."
    )]
    Failed(String),
}

pub(crate) trait Asker {
    /// As it would run now. It is read again for the claim.
    fn action(&mut self) -> Result<ToolCall, Refusal>;

    /// How long to wait before it is asked again, or `None` to give up. Without a request, what
    /// it waits for is the end of a hold on the grant.
    fn keep_waiting(&mut self, request: Option<&Approval>) -> Option<Duration>;
}

/// Only a success lets the tool run. With `again`, the call id may have been claimed before.
pub(crate) fn claim(
    client: &Client,
    asker: &mut impl Asker,
    again: bool,
) -> Result<Approval, Refusal> {
    loop {
        let denial = match attempt(client, asker, again) {
            Err(Refusal::Denied(problem)) => problem,
            outcome => return outcome,
        };
        // Of two equal calls that waited together, the second needs a request of its own.
        let may_pass = denial
            .denial
            .as_ref()
            .is_some_and(|it| it.retryable || (again && it.reason == "already_claimed"));
        match may_pass.then(|| asker.keep_waiting(None)).flatten() {
            Some(time) => thread::sleep(time.min(RETRY)),
            None => return Err(Refusal::Denied(denial)),
        }
    }
}

fn attempt(client: &Client, asker: &mut impl Asker, again: bool) -> Result<Approval, Refusal> {
    let new = NewApproval { action: asker.action()?, process: None, claim: true, again };
    let mut request = client.request_action(&new)?;
    if request.state == ApprovalState::Unknown {
        return Ok(request);
    }
    while request.state == ApprovalState::Pending {
        let pending = || Refusal::Pending { id: request.id.clone() };
        let time = asker.keep_waiting(Some(&request)).ok_or_else(pending)?;
        match client.await_decision(&request.id, time) {
            Ok(latest) => request = latest,
            // A request outlives a restart of the control plane.
            Err(error) if is_transient(&error) => thread::sleep(time.min(RETRY)),
            Err(error) => return Err(error.into()),
        }
    }
    // Unless it is approved, this fails and says why.
    Ok(client.claim(&request.id, &Claim { action: asker.action()?, process: None })?)
}

pub(crate) fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unreachable { .. })
        || matches!(error.code(), Some(Code::Busy | Code::Unavailable))
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(problem)
                if matches!(problem.code, Code::Denied | Code::LimitExceeded) =>
            {
                Self::Denied(problem)
            }
            error => Self::Failed(error.to_string()),
        }
    }
}

fn advice(problem: &Problem) -> &'static str {
    match &problem.denial {
        None => "Do it in smaller parts.",
        Some(it) if it.retryable => "Make the same call again later. Do not work around it.",
        Some(it) if matches!(&*it.reason, "action_changed" | "approval_expired") => {
            "If it is still needed, make the call again, which asks anew."
        }
        Some(_) => "Do not repeat it or work around it.",
    }
}
