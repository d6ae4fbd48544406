//! A write, from the caller's secret to an entry. It is authorized in the same step that applies it,
//! so nothing can slip in between a revocation and its effect.

use std::sync::Arc;

use gate_protocol::OBSERVER_PREFIX;
use jiff::Timestamp;
use model::api::{Action, ActionRequest, NewGrant, NewToken, Role};
use model::problem::{Result, refuse};
use model::secret::{KEY_PREFIX, TOKEN_PREFIX};
use model::{limits, text};

use super::change::{check_fields, check_version};
use super::{
    ApprovalAction, ApprovalRequest, Change, Digest, Edits, Entry, Event, GrantId, Idempotency,
    Ledger, Note, Origin, Permission, Principal, RulesChange, Selector, Write,
};

#[derive(Clone, Debug)]
pub struct Request {
    pub credential: Digest,
    pub command: Command,
    pub idempotency: Option<Idempotency>,
    pub nonce: Digest,
    /// The digest of the key or token to issue, if the command issues one.
    pub fresh_digest: Digest,
}

#[derive(Clone, Debug)]
pub enum Command {
    Create(NewGrant),
    Act { name: String, action: Action, request: ActionRequest },
    Select { action: Action, selector: Selector, reason: Option<String>, if_version: Option<u64> },
    Fleet { paused: bool, request: ActionRequest },
    AcceptImport { grants: usize },
    Apply(Arc<Edits>),
    ForgetGate { gate: String, reason: Option<String> },
    CreateToken(NewToken),
    RevokeToken { name: String, request: ActionRequest },
    Ask(Box<ApprovalRequest>),
    Approval { id: String, wanted: ApprovalAction },
    Rules(RulesChange),
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is taken apart at once, and never stored")]
pub enum Decision {
    Applied(Entry),
    /// The same write was applied before, at this revision.
    Repeat(u64),
}

impl Command {
    /// The [`Self::action`] of [`Self::Apply`].
    pub const APPLY: &str = "apply";

    pub fn permission(&self) -> Permission {
        match self {
            Self::Create(_) => Permission::CreateAndEnd,
            Self::Act { action, .. } => Permission::to(*action),
            Self::Select { .. } | Self::AcceptImport { .. } | Self::Apply(_) => Permission::Operate,
            Self::Fleet { .. } | Self::ForgetGate { .. } => Permission::OperateFleet,
            Self::CreateToken(_) | Self::RevokeToken { .. } | Self::Rules(_) => {
                Permission::Administer
            }
            Self::Ask(_) => Permission::Act,
            Self::Approval { wanted, .. } => wanted.permission(),
        }
    }

    /// The prefix of the secret that it issues, if any.
    pub fn issues(&self) -> Option<&'static str> {
        match self {
            Self::Create(NewGrant { key_sha256: None, .. })
            | Self::Act { action: Action::Rotate, .. } => Some(KEY_PREFIX),
            Self::CreateToken(NewToken { role: Role::Observer, .. }) => Some(OBSERVER_PREFIX),
            Self::CreateToken(_) => Some(TOKEN_PREFIX),
            _ => None,
        }
    }

    pub fn action(&self) -> &'static str {
        match self {
            Self::Create(_) => "create",
            Self::Act { action, .. } | Self::Select { action, .. } => action.as_str(),
            Self::Fleet { paused, request } => match (paused, &request.model) {
                (true, None) => "pause-all",
                (false, None) => "resume-all",
                (true, Some(_)) => "pause-model",
                (false, Some(_)) => "resume-model",
            },
            Self::AcceptImport { .. } => "import",
            Self::Apply(_) => Self::APPLY,
            Self::ForgetGate { .. } => "forget-gate",
            Self::CreateToken(_) => "create-token",
            Self::RevokeToken { .. } => "revoke-token",
            Self::Ask(_) => "request-action",
            Self::Approval { wanted, .. } => wanted.as_str(),
            Self::Rules(RulesChange { policy: Some(_), .. }) => "apply-policy",
            Self::Rules(_) => "change-cases",
        }
    }

    fn note(&self) -> Result<Option<Note>> {
        let (reason, selector) = match self {
            Self::Act { request, .. }
            | Self::Fleet { request, .. }
            | Self::RevokeToken { request, .. } => (request.reason.as_deref(), None),
            Self::Select { reason, selector, .. } => (reason.as_deref(), Some(selector.describe())),
            Self::ForgetGate { reason, .. }
            | Self::Rules(RulesChange { reason, .. })
            | Self::Approval {
                wanted:
                    ApprovalAction::Reassign { reason, .. } | ApprovalAction::Withdraw { reason },
                ..
            } => (reason.as_deref(), None),
            _ => (None, None),
        };
        let note = Note { reason: text::prose("the reason", reason)?, selector };
        Ok(Some(note).filter(|note| *note != Note::default()))
    }
}

impl Ledger {
    /// Applies the write, or changes nothing.
    pub fn execute(&mut self, request: &Request, now: Timestamp) -> Result<Decision> {
        let Request { credential, command, idempotency, nonce, .. } = request;
        let mut principal = self.recognize(credential, command.permission())?;
        if let Some(revision) = self.earlier_write(*idempotency)? {
            return Ok(Decision::Repeat(revision));
        }
        // A stopped agent's action is denied with a reason, and it may still report an outcome.
        if !matches!(
            command,
            Command::Ask(_)
                | Command::Approval {
                    wanted: ApprovalAction::Claim { .. } | ApprovalAction::Finish { .. },
                    ..
                }
        ) {
            principal = self.authorize(credential, command.permission())?;
        }
        let mut note = command.note()?;
        let changes = self.decide(&principal, command, request.fresh_digest, now)?;
        let within = self.within(&principal, command, &changes);
        let changes = self.bounded(changes, command);
        let pauses = |change: &Change| matches!(change.event, Event::Paused { .. });
        if matches!(command, Command::Ask(_)) && changes.iter().any(pauses) {
            let reason = "it kept asking for one action, past the policy's limit or a rejection";
            note = Some(Note { reason: Some(reason.to_owned()), selector: None });
        }

        let mut header = self.next_header(now, principal.into_actor());
        let idempotency = self.key_to_keep(request, &header.actor, now)?;
        header.write =
            Some(Write { action: command.action().to_owned(), nonce: *nonce, idempotency, within });
        let entry = Entry { header, changes, note };
        self.apply(&entry);
        Ok(Decision::Applied(entry))
    }

    /// The version of what the command was aimed at, right after its entry was applied.
    pub fn version_after(&self, entry: &Entry, command: &Command) -> Option<u64> {
        match command {
            Command::Fleet { .. } => Some(self.meta.fleet_version),
            Command::Select { .. } => Some(self.meta.revision),
            Command::Create(_) | Command::Act { .. } => {
                Some(self.tree.get(entry.changes.first()?.event.grant()?)?.version)
            }
            _ => None,
        }
    }

    /// The events that a write would have, and the version that it would be conditional on.
    pub fn preview(
        &self,
        principal: &Principal,
        command: &Command,
        now: Timestamp,
    ) -> Result<(Vec<Event>, u64)> {
        let version = match command {
            Command::Select { action, selector, .. } => {
                return Ok((self.select(principal, *action, selector)?, self.meta.revision));
            }
            Command::Act { name, .. } => self.find(principal, name)?.version,
            _ => self.meta.fleet_version,
        };
        let changes = self.decide(principal, command, Digest::default(), now)?;
        Ok((changes.into_iter().map(|change| change.event).collect(), version))
    }

    /// See [`Write::within`].
    fn within(
        &self,
        principal: &Principal,
        command: &Command,
        changes: &[Change],
    ) -> Option<GrantId> {
        match command {
            Command::Create(_)
            | Command::Act { .. }
            | Command::Ask(_)
            | Command::Approval { .. } => {
                changes.first().and_then(|first| first.event.grant()).or(principal.top())
            }
            _ => principal.top(),
        }
    }

    fn decide(
        &self,
        principal: &Principal,
        command: &Command,
        digest: Digest,
        now: Timestamp,
    ) -> Result<Vec<Change>> {
        let changes = self.changes_of(principal, command, digest, now)?;
        self.check_confinement(principal, &changes)?;
        Ok(changes)
    }

    fn changes_of(
        &self,
        principal: &Principal,
        command: &Command,
        digest: Digest,
        now: Timestamp,
    ) -> Result<Vec<Change>> {
        let event = match command {
            Command::Create(new) => {
                return Ok(vec![self.create(principal, new, digest, Origin::Request, now)?]);
            }
            Command::Act { name, action, request } => {
                return self.change(self.find(principal, name)?, *action, request, digest, now);
            }
            Command::Select { action, selector, if_version, .. } => {
                let events = self.select(principal, *action, selector)?;
                if_version.map_or(Ok(()), |version| self.check_unchanged(&events, version))?;
                if events.is_empty() {
                    // Success here would tell an operator with a typing slip that all had stopped.
                    refuse!(
                        NotFound,
                        "no grant matches {}; check it with `haltgate grant list`",
                        selector.describe()
                    );
                }
                return Ok(events.into_iter().map(Change::from).collect());
            }
            Command::Fleet { paused, request } => self.switch(*paused, request.clone())?,
            Command::AcceptImport { grants } => self.accept_import(*grants)?,
            Command::Apply(edits) => return self.accept_plan(edits),
            Command::ForgetGate { gate, .. } => {
                Event::GateForgotten { gate: self.gate_to_forget(gate)? }
            }
            Command::CreateToken(NewToken { name, role, under }) => {
                text::name(name)?;
                if self.tokens.contains_key(name) {
                    refuse!(Conflict, "a token named {name} exists, or did; choose another name");
                }
                let under = under.as_ref().map(|top| self.confinement(principal, *role, top));
                Event::TokenCreated {
                    token: name.clone(),
                    role: *role,
                    digest,
                    under: under.transpose()?,
                }
            }
            Command::RevokeToken { name, request } => {
                let revoked = self.revoke_token(name, request)?.into();
                return Ok([revoked].into_iter().chain(self.void_approvals_of(name)).collect());
            }
            Command::Ask(asking) => return self.ask(principal.own_grant()?, asking),
            Command::Approval { id, wanted } => {
                return Ok(vec![self.advance(principal, id, wanted)?]);
            }
            Command::Rules(change) => return self.change_rules(change),
        };
        Ok(vec![event.into()])
    }

    pub(super) fn accept_import(&self, grants: usize) -> Result<Event> {
        if grants != self.tree.staged().len() {
            refuse!(Unavailable, "the import was interrupted; run it again");
        }
        Ok(Event::ImportAccepted { grants: grants as u64 })
    }

    fn switch(&self, paused: bool, mut request: ActionRequest) -> Result<Event> {
        let model = request.model.take().map(|model| text::model(&model)).transpose()?;
        check_fields(&request, if paused { Action::Pause } else { Action::Resume })?;
        check_version(&request, "the fleet's switch", self.meta.fleet_version)?;
        let Some(model) = model else {
            return Ok(if paused { Event::FleetPaused } else { Event::FleetResumed });
        };
        let known = &self.meta.paused_models;
        if paused {
            let after = known.len() + usize::from(!known.contains_key(&model));
            limits::PAUSED_MODELS.check("the number of paused models", after)?;
            return Ok(Event::ModelPaused { model });
        }
        if !known.contains_key(&model) {
            // Success here would leave an operator with a typing slip waiting for requests to go on.
            refuse!(
                NotFound,
                "the model {model:?} is not paused; `haltgate gates` lists those that are"
            );
        }
        Ok(Event::ModelResumed { model })
    }

    fn revoke_token(&self, name: &str, request: &ActionRequest) -> Result<Event> {
        check_fields(request, Action::Revoke)?;
        if request.if_version.is_some() {
            refuse!(Invalid, "a token has no version; leave `if_version` out");
        }
        if !self.tokens.contains_key(name) {
            refuse!(NotFound, "no token is named {name:?}; `haltgate token list` shows the names");
        }
        if !self
            .tokens()
            .any(|other| other.name != name && other.role == Role::Admin && !other.revoked)
        {
            refuse!(Conflict, "{name} is the last admin token; create another first");
        }
        Ok(Event::TokenRevoked { token: name.to_owned() })
    }
}
