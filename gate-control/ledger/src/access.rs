//! Who a secret belongs to, and what they may do.

use jiff::Timestamp;
use model::api::{Action, Code, Role, State};
use model::problem::{Result, refuse};

use super::{Actor, Digest, Grant, GrantId, Ledger};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub name: String,
    pub role: Role,
    pub digest: Digest,
    pub created_at: Timestamp,
    pub revoked: bool,
    /// The top of the tree that it is confined to.
    pub under: Option<GrantId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    Token {
        name: String,
        role: Role,
        under: Option<GrantId>,
    },
    /// The holder of a grant's key.
    Agent(GrantId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Identify,
    /// For an agent, within its own subtree.
    ReadGrants,
    /// Create, revoke and complete; for an agent, within its own subtree.
    CreateAndEnd,
    /// Gates, receipts, usage, the audit trail and the fleet's switch; for a confined token, as far as
    /// they concern its tree.
    ReadActivity,
    /// What cannot be cut down to one tree: the policy, and the trail's chain.
    ReadFleet,
    Operate,
    /// Pause the fleet or a model, and forget gates.
    OperateFleet,
    Administer,
    Connect,
    /// Check in, ask for an action, claim it and record its outcome. It is for agents alone.
    Act,
    Decide,
    Reassign,
    /// For an agent, its own requests.
    Withdraw,
}

impl Permission {
    /// What it takes to do that to a grant.
    pub fn to(action: Action) -> Self {
        match action {
            Action::Revoke | Action::Complete => Self::CreateAndEnd,
            Action::Erase => Self::Administer,
            _ => Self::Operate,
        }
    }

    pub fn roles(self) -> &'static [Role] {
        match self {
            Self::Identify => &[
                Role::Admin,
                Role::Operator,
                Role::Approver,
                Role::Viewer,
                Role::Gate,
                Role::Observer,
            ],
            Self::ReadGrants | Self::ReadActivity | Self::ReadFleet => {
                &[Role::Admin, Role::Operator, Role::Approver, Role::Viewer]
            }
            Self::CreateAndEnd | Self::Operate | Self::OperateFleet => {
                &[Role::Admin, Role::Operator]
            }
            Self::Administer => &[Role::Admin],
            Self::Connect => &[Role::Gate, Role::Observer],
            Self::Act => &[],
            Self::Decide => &[Role::Admin, Role::Approver],
            Self::Reassign | Self::Withdraw => &[Role::Admin, Role::Operator, Role::Approver],
        }
    }

    pub fn is_open_to_confined_tokens(self) -> bool {
        !matches!(self, Self::ReadFleet | Self::OperateFleet | Self::Administer | Self::Connect)
    }

    pub fn is_open_to_agents(self) -> bool {
        matches!(
            self,
            Self::Identify | Self::ReadGrants | Self::CreateAndEnd | Self::Act | Self::Withdraw
        )
    }
}

impl Principal {
    pub fn agent(&self) -> Option<GrantId> {
        match *self {
            Self::Agent(grant) => Some(grant),
            Self::Token { .. } => None,
        }
    }

    /// The top of the only tree that it reaches, if there is such a limit.
    pub fn top(&self) -> Option<GrantId> {
        match *self {
            Self::Agent(grant) => Some(grant),
            Self::Token { under, .. } => under,
        }
    }

    pub fn own_grant(&self) -> Result<GrantId> {
        self.agent().ok_or_else(|| Code::Forbidden.because("this needs a grant's key"))
    }

    pub(super) fn into_actor(self) -> Actor {
        match self {
            Self::Token { name, .. } => Actor::Token(name),
            Self::Agent(grant) => Actor::Grant(grant),
        }
    }
}

impl Ledger {
    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens.values()
    }

    /// For gates to share. It is made from the first token, which is never removed.
    pub fn fleet_secret(&self) -> Digest {
        let first = self.tokens().min_by_key(|token| token.created_at).map(|token| token.digest);
        Digest::of([b"fleet secret", &first.unwrap_or_default().0[..]].concat())
    }

    pub fn is_observer_token(&self, name: &str) -> bool {
        self.tokens.get(name).is_some_and(|token| token.role == Role::Observer)
    }

    pub fn is_live_token(&self, name: &str) -> bool {
        self.tokens.get(name).is_some_and(|token| !token.revoked)
    }

    pub fn authorize(&self, credential: &Digest, permission: Permission) -> Result<Principal> {
        let principal = self.recognize(credential, permission)?;
        if let Some(grant) = principal.agent() {
            // A quarantined key may have been revoked after the backup was taken.
            let (state, _) = self.state(grant);
            if state.is_denied() || state == State::Quarantined {
                refuse!(Unauthenticated, "this key's grant is {}; ask an operator", state.as_str());
            }
        }
        Ok(principal)
    }

    /// Like `authorize`, but accepts the key of a stopped grant, which may be repeating the very
    /// write that stopped it, or reporting how an action ended.
    pub fn recognize(&self, credential: &Digest, permission: Permission) -> Result<Principal> {
        let agent = self.tree.with_digest(credential).filter(|grant| !grant.is_staged());
        let needed =
            || Vec::from_iter(permission.roles().iter().map(|role| role.as_str())).join(" or ");
        match (self.token_with(credential), agent) {
            (Some(Token { revoked: true, .. }), _) => {
                refuse!(Unauthenticated, "this token was revoked; ask an admin for a new one")
            }
            (Some(&Token { ref name, role, under, .. }), _)
                if permission.roles().contains(&role) =>
            {
                under.map_or(Ok(()), |top| self.check_confined_may(top, permission))?;
                Ok(Principal::Token { name: name.clone(), role, under })
            }
            (Some(_), _) if permission == Permission::Act => {
                refuse!(Forbidden, "only an agent does this; use its grant's key, not a token")
            }
            (Some(Token { role, .. }), _) => {
                refuse!(
                    Forbidden,
                    "this token's role is {}; use one with the role {}",
                    role.as_str(),
                    needed()
                )
            }
            (None, Some(grant)) if permission.is_open_to_agents() => Ok(Principal::Agent(grant.id)),
            (None, Some(_)) => {
                refuse!(
                    Forbidden,
                    "a grant's key cannot do this; use a token with the role {}",
                    needed()
                )
            }
            (None, None) => refuse!(
                Unauthenticated,
                "unknown token; use one that this control plane issued, such as {} in its data folder",
                if permission == Permission::Connect { "gate.token" } else { "admin.token" }
            ),
        }
    }

    /// The grant with that path or `id:HEX`. The caller learns nothing of what is outside its tree.
    pub fn find(&self, principal: &Principal, name: &str) -> Result<&Grant> {
        let found = self.tree.find(name).filter(|grant| !grant.is_staged());
        if let Some(own) = principal.top() {
            let own_name = self.name_of(own);
            let below = || name.strip_prefix(&own_name).is_some_and(|rest| rest.starts_with('/'));
            if !found.map_or_else(below, |grant| self.path_to(grant.id).contains(&own)) {
                return Err(self.out_of_reach(principal, own));
            }
        }
        found.ok_or_else(|| {
            Code::NotFound.because(format!(
                "no grant is named {name:?}; `haltgate grant list` shows the names"
            ))
        })
    }

    pub(super) fn token_with(&self, digest: &Digest) -> Option<&Token> {
        self.tokens.values().find(|token| token.digest == *digest)
    }
}
