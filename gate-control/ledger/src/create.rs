//! Decides whether a grant may be created. A child is never wider than its ancestors.

use jiff::Timestamp;
use model::api::{Code, ImportRow, NewGrant, Problem, State};
use model::problem::{Result, refuse};
use model::{limits, text, time};

use super::apply::Cause;
use super::{
    Change, Details, Digest, Entry, Event, Grant, GrantId, Ledger, Limits, Permission, Principal,
    Review, Text,
};

/// How a grant comes to be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Request,
    Import,
    /// An import whose rows have been compared with their ancestors as those are about to be.
    Plan,
}

impl Ledger {
    /// Stages rows of an import, each with the digest of its new key, until one is refused.
    /// Those before it stay staged, so the entry must be logged either way.
    pub fn stage(
        &mut self,
        credential: &Digest,
        rows: &[(ImportRow, Digest)],
        origin: Origin,
        now: Timestamp,
    ) -> Result<(Entry, Option<Problem>)> {
        let principal = self.authorize(credential, Permission::Operate)?;
        let header = self.next_header(now, principal.clone().into_actor());
        let mut changes = Vec::new();
        let outcome = rows.iter().try_for_each(|(ImportRow { row, grant, .. }, digest)| {
            let change = self.create(&principal, grant, *digest, origin, now);
            let change = change.map_err(|problem| problem.in_row(*row))?;
            self.apply_change(&header, Cause::of(&header), &change);
            changes.push(change);
            Ok(())
        });
        if changes.is_empty() {
            outcome.clone()?;
        }
        let entry = Entry { header, changes, note: None };
        self.conclude(&entry);
        Ok((entry, outcome.err()))
    }

    pub(super) fn create(
        &self,
        principal: &Principal,
        new: &NewGrant,
        fresh_digest: Digest,
        origin: Origin,
        now: Timestamp,
    ) -> Result<Change> {
        let staged = origin != Origin::Request;
        let (parent, name) = self.place(principal, new, staged)?;
        // Ancestors bind it in any case, so comparing it with them only catches a slip.
        let above = parent.map(|parent| parent.id).filter(|_| origin != Origin::Plan);
        let owner = match (&new.owner, parent) {
            (Some(owner), _) => text::field("the owner", owner)?,
            (None, Some(parent)) => {
                self.pending_owner(parent.id).unwrap_or(parent).details.owner.clone()
            }
            (None, None) => refuse!(Invalid, "a grant needs an owner; say who answers for it"),
        };
        let details = Details {
            name,
            owner,
            purpose: text::prose("the purpose", new.purpose.as_deref())?,
            models: self.own_models(above, &new.models)?,
            labels: text::labels(&new.labels)?,
        };
        let expires_at = deadline(now, "expires", new.expires.as_deref())?;
        self.check_expiry(above, expires_at)?;
        let limits = self.limits_after(above, new.budget, Limits::default(), new.into())?;
        self.check_budget(above, new.budget, limits.period)?;
        let event = Event::Created {
            grant: self.next_grant_id(),
            parent: parent.map(|parent| parent.id),
            digest: self.digest_for(principal, new, fresh_digest)?,
            delegated: principal.agent().is_some(),
            budget: new.budget,
            limits,
            expires_at,
            review: review(now, new.review.as_deref())?,
            paused: new.paused,
            staged,
        };
        let change = Change { event, text: Some(Text::Grant(details)) };
        self.check_confinement(principal, std::slice::from_ref(&change))?;
        Ok(change)
    }

    pub(super) fn check_expiry(
        &self,
        parent: Option<GrantId>,
        expires_at: Option<Timestamp>,
    ) -> Result<()> {
        for above in parent.into_iter().flat_map(|id| self.tree.ancestors(id)) {
            if let Some((own, limit)) = expires_at.zip(above.expires_at)
                && own > limit
            {
                refuse!(
                    Invalid,
                    "a child cannot outlast {}, which expires at {limit:.0}; set an earlier expiry, or none",
                    above.name()
                );
            }
        }
        Ok(())
    }

    /// The parent, and the whole path.
    fn place(
        &self,
        principal: &Principal,
        new: &NewGrant,
        staged: bool,
    ) -> Result<(Option<&Grant>, String)> {
        let (implied, segment) = match new.name.rsplit_once('/') {
            Some((parent, segment)) => (Some(parent), segment),
            None => (None, new.name.as_str()),
        };
        text::name(segment)?;
        if implied.zip(new.parent.as_deref()).is_some_and(|(implied, given)| implied != given) {
            refuse!(Invalid, "the name's path and the parent disagree; give only one of them");
        }
        let parent = match implied.or(new.parent.as_deref()) {
            Some(name) => match self.tree.named(name).filter(|parent| staged && parent.is_staged())
            {
                Some(earlier_row) => Some(earlier_row),
                None => Some(self.find(principal, name)?),
            },
            None => principal.agent().and_then(|own| self.tree.get(own)),
        };
        let path = match parent {
            Some(parent) => {
                self.check_parent(principal, parent)?;
                format!("{}/{segment}", parent.details.name)
            }
            None if let Some(top) = principal.top() => {
                return Err(self.out_of_reach(principal, top));
            }
            None => segment.to_owned(),
        };
        if let Some(taken) = self.tree.named(&path) {
            let state = if taken.is_staged() { "being imported" } else { taken.state().as_str() };
            refuse!(Conflict, "a grant named {path} already exists ({state}); choose another name");
        }
        Ok((parent, path))
    }

    fn check_parent(&self, principal: &Principal, parent: &Grant) -> Result<()> {
        if principal.agent().is_some_and(|own| own != parent.id) {
            refuse!(Forbidden, "a key creates children only directly under its own grant");
        }
        // An operator may prepare children under a held parent. A held agent may do nothing new.
        let (state, _) = self.state(parent.id);
        if state.is_denied() || (principal.agent().is_some() && state != State::Active) {
            refuse!(
                Conflict,
                "{} is {}, so it cannot have a new child",
                parent.name(),
                state.as_str()
            );
        }
        limits::DEPTH
            .check("the depth of delegation", self.tree.ancestors(parent.id).count() + 1)?;
        limits::CHILDREN.check("the number of children", self.tree.live_children(parent.id) + 1)?;
        let live = self.tree.get(parent.root).map_or(0, |root| root.live_below);
        limits::TREE_GRANTS.check("the number of grants in this tree", live + 1)
    }

    fn digest_for(&self, principal: &Principal, new: &NewGrant, fresh: Digest) -> Result<Digest> {
        let mut digest = fresh;
        if let Some(adopted) = &new.key_sha256 {
            if principal.agent().is_some() {
                refuse!(Forbidden, "only an operator can adopt an existing key");
            }
            hex::decode_to_slice(adopted.trim(), &mut digest.0).map_err(|_| {
                Code::Invalid.because(
                    "key_sha256 must be 64 hexadecimal digits: the key's SHA-256, not the key",
                )
            })?;
            if digest == Digest::of("") {
                refuse!(
                    Invalid,
                    "key_sha256 is the digest of an empty key, which would admit requests that have none"
                );
            }
        }
        if self.tree.with_digest(&digest).is_some() || self.token_with(&digest).is_some() {
            refuse!(Conflict, "that key already belongs to a grant or a token; each needs its own");
        }
        Ok(digest)
    }

    /// Ids come in runs, so that an import writes to few pages of the store.
    fn next_grant_id(&self) -> GrantId {
        const RUN: u64 = 256;
        let grants_created = self.meta.grants_created;
        let mut seed = [self.meta.origin, self.meta.history, grants_created / RUN, 0];
        loop {
            let run = Digest::of(seed.map(u64::to_be_bytes).as_flattened()).prefix() / RUN;
            let id = GrantId(run * RUN + grants_created % RUN);
            if self.tree.get(id).is_none() {
                return id;
            }
            seed[3] += 1;
        }
    }
}

/// A time in the future, or `None` for no text or `never`.
pub(super) fn deadline(
    now: Timestamp,
    field: &str,
    text: Option<&str>,
) -> Result<Option<Timestamp>> {
    let Some(text) = text.filter(|text| !text.trim().eq_ignore_ascii_case("never")) else {
        return Ok(None);
    };
    match time::after(now, field, text)? {
        at if at > now => Ok(Some(at)),
        at => refuse!(Invalid, "{field} is {at:.0}, which has passed; give a time in the future"),
    }
}

pub(super) fn review(now: Timestamp, text: Option<&str>) -> Result<Option<Review>> {
    Ok(deadline(now, "review", text)?.map(|at| Review { at, every: at.duration_since(now) }))
}
