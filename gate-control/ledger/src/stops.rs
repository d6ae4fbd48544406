//! Which writes are stops. A stop is never refused as busy and is kept for a store that has failed.
//! It is timed and listed, and its receipt names the actions that it met.

use std::sync::LazyLock;

use model::api::{Action, ActionRequest};

use super::{ApprovalAction, Command, Entry, Event, Ledger, Request, ScopeChange};

impl Command {
    /// Whether it takes away authority that somebody has now. Every other answer comes from here.
    pub fn is_stop(&self) -> bool {
        match self {
            // Only the ledger knows whether the list is shorter than it was.
            Self::Act { action: Action::Edit, request, .. } => {
                request.models.as_ref().is_some_and(|models| !models.is_empty())
            }
            Self::Act { action, .. } | Self::Select { action, .. } => match action {
                // Even a rotation that keeps its permits ends the old key, which may have leaked.
                Action::Pause | Action::Revoke | Action::Complete | Action::Rotate => true,
                Action::Resume
                | Action::Extend
                | Action::Renew
                | Action::TopUp
                | Action::SetBudget
                | Action::Edit
                | Action::Transfer
                | Action::Release
                | Action::Archive
                | Action::Erase => false,
            },
            Self::Fleet { paused, .. } => *paused,
            Self::RevokeToken { .. } => true,
            Self::Approval { wanted, .. } => match wanted {
                ApprovalAction::Withdraw { .. } => true,
                // Only a pending request can be rejected, and that cannot run in any case.
                ApprovalAction::Decide { .. }
                | ApprovalAction::Reassign { .. }
                | ApprovalAction::SaveRun(_)
                | ApprovalAction::Claim { .. }
                | ApprovalAction::Finish { .. } => false,
            },
            Self::Create(_)
            | Self::AcceptImport { .. }
            | Self::Apply(_)
            | Self::ForgetGate { .. }
            | Self::CreateToken(_)
            | Self::Ask(_)
            | Self::Rules(_) => false,
        }
    }

    /// The same, where only its [`Self::action`] is known: in the log, and at the end of a route.
    pub fn is_stop_named(action: &str) -> bool {
        static STOPS: LazyLock<Vec<&str>> = LazyLock::new(|| {
            let (name, request) = (String::new, ActionRequest::default);
            let on_a_grant =
                Action::ALL.map(|action| Command::Act { name: name(), action, request: request() });
            let others = [
                Command::Fleet { paused: true, request: request() },
                Command::Fleet {
                    paused: true,
                    request: ActionRequest { model: Some(name()), ..request() },
                },
                Command::RevokeToken { name: name(), request: request() },
                Command::Approval { id: name(), wanted: ApprovalAction::Withdraw { reason: None } },
            ];
            on_a_grant
                .iter()
                .chain(&others)
                .filter(|it| it.is_stop())
                .map(Command::action)
                .collect()
        });
        STOPS.contains(&action)
    }
}

impl Event {
    /// Whether it makes a stop of any write that has it.
    pub fn is_stop(&self) -> bool {
        matches!(
            self,
            Self::Paused { .. }
                | Self::Revoked { .. }
                | Self::Edited { scope: ScopeChange::Narrower, .. }
        )
    }
}

impl Entry {
    /// Whether a stop made it, or another write that has stopped something, as an edit can.
    pub fn is_stop(&self) -> bool {
        self.header.write.as_ref().is_some_and(|write| {
            Command::is_stop_named(&write.action)
                || self.changes.iter().any(|it| it.event.is_stop())
        })
    }

    /// Whether it is a stop of something that gates allow, as a withdrawal is not.
    pub fn stops_inference(&self) -> bool {
        let reaches_gates = |event: &&Event| !matches!(event, Event::TokenRevoked { .. });
        self.is_stop() && self.events().iter().any(reaches_gates)
    }
}

impl Ledger {
    /// As [`Command::is_stop`], but false for an edit that would take no model away.
    pub fn would_stop(&self, command: &Command) -> bool {
        let Command::Act { action: Action::Edit, name, request } = command else {
            return command.is_stop();
        };
        let edit = self.tree.find(name).zip(request.models.as_ref());
        edit.is_some_and(|(grant, models)| self.narrows(grant, models))
    }

    /// Whether this is an authorized stop of one thing that has yet to end. An agent can make only
    /// as many of those as it has things to end.
    pub fn would_end_something(&self, request: &Request) -> bool {
        let Request { credential, command, idempotency, .. } = request;
        let is_new = matches!(self.earlier_write(*idempotency), Ok(None));
        let is_live = |principal| match command {
            Command::Act { name, .. } => {
                self.find(&principal, name).is_ok_and(|it| !self.state(it.id).0.is_ended())
            }
            Command::Approval { id, .. } => {
                self.find_approval(&principal, id).is_ok_and(|it| it.state.is_open())
            }
            _ => false,
        };
        command.is_stop()
            && is_new
            && self.authorize(credential, command.permission()).is_ok_and(is_live)
    }
}
