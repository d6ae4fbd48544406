//! The idempotency keys of earlier writes.
//!
//! A key is kept for a stated time, whatever other callers write meanwhile. A token that has too many
//! is refused. A tree loses its own oldest instead, since none of an agent's writes can take effect
//! twice. The time is that of the log's entries, so a replay forgets the same keys.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use model::limits::{AGENT_IDEMPOTENCY_KEYS, TOKEN_IDEMPOTENCY_KEYS, TREE_IDEMPOTENCY_KEYS};
use model::problem::{Result, refuse};

use super::{Actor, Digest, Header, Idempotency, Ledger, Request, Row, RowKey};

/// When all trees together are at their limit, each may still hold an even share, or this many.
const ASSURED_TREE_KEYS: usize = 256;
/// This many of the newest in each pool are kept past their time.
const ALWAYS_KEPT: usize = 100_000;
/// More than an entry adds, so that a pool shrinks, and few enough to delay nothing.
const FORGOTTEN_PER_ENTRY: usize = 4;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct KeptWrites {
    /// A store's snapshot can hold keys with no stamp. No more are made, and they are kept for good.
    by_revision: BTreeMap<u64, (Idempotency, Option<Stamp>)>,
    by_key: HashMap<Digest, u64>,
    /// For each [`Pool`], the times and revisions of its keys.
    pools: [BTreeSet<(Timestamp, u64)>; 2],
    by_caller: HashMap<Actor, BTreeSet<(Timestamp, u64)>>,
}

/// Who used a key, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// An agent can make keys at will, so for a grant this is the root of its tree.
    pub caller: Actor,
    pub at: Timestamp,
}

/// They are apart, so that no agent has any effect on a token's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pool {
    Tokens,
    Agents,
}

impl Pool {
    fn of(caller: &Actor) -> Self {
        if matches!(caller, Actor::Grant(_)) { Self::Agents } else { Self::Tokens }
    }

    fn kept_for(self) -> SignedDuration {
        SignedDuration::from_mins(if self == Self::Agents { 10 } else { 24 * 60 })
    }
}

impl Ledger {
    /// The revision of the write that already used this idempotency key.
    pub fn earlier_write(&self, idempotency: Option<Idempotency>) -> Result<Option<u64>> {
        let KeptWrites { by_revision, by_key, .. } = &self.writes;
        let revision = idempotency.and_then(|new| by_key.get(&new.key)).copied();
        if revision.is_some_and(|it| by_revision.get(&it).map(|(kept, _)| *kept) != idempotency) {
            refuse!(
                Conflict,
                "that idempotency key was used for a different request; use a new one"
            )
        }
        Ok(revision)
    }

    /// The key that a new write's entry is to hold. Stops have as much room again, and past that
    /// they go ahead with none, since a stop that is applied twice allows nothing.
    pub(super) fn key_to_keep(
        &self,
        request: &Request,
        actor: &Actor,
        now: Timestamp,
    ) -> Result<Option<Idempotency>> {
        let caller = self.caller_of(actor);
        match request.idempotency {
            Some(_) if request.command.is_stop() => {
                Ok(request.idempotency.filter(|_| self.writes.check_room(&caller, 2, now).is_ok()))
            }
            Some(key) => self.writes.check_room(&caller, 1, now).map(|()| Some(key)),
            None => Ok(None),
        }
    }

    /// Keeps the entry's key, and forgets a few that are past their time.
    pub(super) fn update_kept_writes(&mut self, header: &Header) {
        if let Some(idempotency) = header.write.as_ref().and_then(|write| write.idempotency) {
            let caller = self.caller_of(&header.actor);
            self.will_change(RowKey::Write(header.revision));
            let stamp = Stamp { caller: caller.clone(), at: header.at };
            self.writes.insert(header.revision, idempotency, Some(stamp));
            for _ in 0..FORGOTTEN_PER_ENTRY {
                self.forget_write(self.writes.past_share(&caller));
            }
        }
        for pool in [[Pool::Tokens, Pool::Agents]; FORGOTTEN_PER_ENTRY].into_iter().flatten() {
            self.forget_write(self.writes.surplus(pool, header.at));
        }
    }

    fn forget_write(&mut self, revision: Option<u64>) {
        if let Some(revision) = revision {
            self.will_change(RowKey::Write(revision));
            self.writes.remove(revision);
        }
    }

    fn caller_of(&self, actor: &Actor) -> Actor {
        match *actor {
            Actor::Grant(id) => Actor::Grant(self.tree.get(id).map_or(id, |grant| grant.root)),
            _ => actor.clone(),
        }
    }
}

impl KeptWrites {
    pub(super) fn revisions(&self) -> impl Iterator<Item = u64> {
        self.by_revision.keys().copied()
    }

    pub(super) fn row(&self, revision: u64) -> Option<Row> {
        Some(match self.by_revision.get(&revision)?.clone() {
            (idempotency, Some(stamp)) => Row::StampedWrite(revision, idempotency, stamp),
            (idempotency, None) => Row::Write(revision, idempotency),
        })
    }

    pub(super) fn insert(&mut self, revision: u64, idempotency: Idempotency, stamp: Option<Stamp>) {
        // An older log uses a key again once it has been forgotten.
        let latest = self.by_key.entry(idempotency.key).or_default();
        *latest = revision.max(*latest);
        if let Some(Stamp { caller, at }) = &stamp {
            self.pools[Pool::of(caller) as usize].insert((*at, revision));
            self.by_caller.entry(caller.clone()).or_default().insert((*at, revision));
        }
        self.by_revision.insert(revision, (idempotency, stamp));
    }

    pub(super) fn remove(&mut self, revision: u64) {
        let Some((idempotency, stamp)) = self.by_revision.remove(&revision) else { return };
        if self.by_key.get(&idempotency.key) == Some(&revision) {
            self.by_key.remove(&idempotency.key);
        }
        if let Some(Stamp { caller, at }) = stamp {
            self.pools[Pool::of(&caller) as usize].remove(&(at, revision));
            let mut left = self.by_caller.remove(&caller).unwrap_or_default();
            left.remove(&(at, revision));
            self.by_caller.extend((!left.is_empty()).then_some((caller, left)));
        }
    }

    /// Refuses a token that is at `times` its limit, unless its entry will forget a key.
    fn check_room(&self, caller: &Actor, times: u64, now: Timestamp) -> Result<()> {
        let own = self.by_caller.get(caller).map_or(0, BTreeSet::len) as u64;
        if Pool::of(caller) == Pool::Tokens
            && own >= times * TOKEN_IDEMPOTENCY_KEYS.max
            && self.surplus(Pool::Tokens, now).is_none()
        {
            return Err(
                TOKEN_IDEMPOTENCY_KEYS.reached("the number of idempotency keys that are kept")
            );
        }
        Ok(())
    }

    /// A tree's oldest key, if it has more than its share.
    fn past_share(&self, caller: &Actor) -> Option<u64> {
        let own = self.by_caller.get(caller).filter(|_| Pool::of(caller) == Pool::Agents)?;
        let mut share = TREE_IDEMPOTENCY_KEYS.count();
        if self.pools[Pool::Agents as usize].len() > AGENT_IDEMPOTENCY_KEYS.count() {
            let even = AGENT_IDEMPOTENCY_KEYS.count() / self.by_caller.len();
            share = share.min(even.max(ASSURED_TREE_KEYS));
        }
        own.first().filter(|_| own.len() > share).map(|(_, revision)| *revision)
    }

    /// The pool's oldest key, if that may be forgotten.
    fn surplus(&self, pool: Pool, now: Timestamp) -> Option<u64> {
        let keys = &self.pools[pool as usize];
        let &(at, revision) = keys.first().filter(|_| keys.len() > ALWAYS_KEPT)?;
        (now.duration_since(at) > pool.kept_for()).then_some(revision)
    }
}

#[cfg(test)]
mod tests {
    use model::api::{Action, ActionRequest, Code, NewGrant};

    use super::*;
    use crate::fixtures::{START, act, create, founded, request, run};
    use crate::{Command, Decision};

    fn key(number: u64) -> Idempotency {
        let mut digest = Digest::default();
        digest.0[..8].copy_from_slice(&number.to_be_bytes());
        Idempotency { key: digest, request: digest }
    }

    fn keyed(number: u64, request: Request) -> Request {
        Request { idempotency: Some(key(number)), ..request }
    }

    /// With the trees `a`, `b` and `c`, and `a/sub`.
    fn ledger() -> Ledger {
        let (mut ledger, _) = founded();
        for name in ["a", "a/sub", "b", "c"] {
            run(&mut ledger, &create(name, Some(10))).unwrap();
        }
        ledger
    }

    /// As if that tree had made writes at the start, with keys and revisions from `first` on.
    fn fill(ledger: &mut Ledger, tree: &str, first: u64, count: u64) {
        let caller = Actor::Grant(ledger.tree.named(tree).unwrap().id);
        for number in first..first + count {
            ledger.writes.insert(
                number,
                key(number),
                Some(Stamp { caller: caller.clone(), at: START }),
            );
        }
    }

    fn delegate(parent: &str, number: u64) -> Request {
        let new = NewGrant { name: number.to_string(), ..NewGrant::default() };
        keyed(
            number,
            request(&format!("key of {parent}"), Command::Create(new), &number.to_string()),
        )
    }

    fn end_sub(number: u64) -> Request {
        let command = act("a/sub", Action::Complete, ActionRequest::default()).command;
        keyed(number, request("key of a", command, ""))
    }

    #[test]
    fn a_top_up_is_applied_once_whatever_an_agent_writes_in_between() {
        let mut ledger = ledger();
        let tokens = ActionRequest { tokens: Some(5), ..ActionRequest::default() };
        let top_up = keyed(0, act("b", Action::TopUp, tokens));
        run(&mut ledger, &top_up).unwrap();

        let next_week = START + SignedDuration::from_hours(7 * 24);
        let Ok(Decision::Applied(mut entry)) = ledger.execute(&end_sub(1), next_week) else {
            panic!()
        };
        // The rest differ only in their keys, and are quicker without their events.
        entry.changes.clear();
        for number in 2..=100_001 {
            entry.header.revision += 1;
            entry.header.write.as_mut().unwrap().idempotency = Some(key(number));
            ledger.apply(&entry);
        }

        for retry in [top_up, end_sub(1)] {
            assert!(matches!(ledger.execute(&retry, next_week), Ok(Decision::Repeat(_))));
        }
        assert_eq!(ledger.tree.named("b").unwrap().budget, Some(15));
    }

    #[test]
    fn a_tree_with_too_many_keys_loses_its_own_oldest_and_no_other() {
        const FIRST: u64 = 1000;
        let (mut ledger, most) = (ledger(), TREE_IDEMPOTENCY_KEYS.max);
        let is_kept = |ledger: &Ledger, number| ledger.earlier_write(Some(key(number))) != Ok(None);
        run(&mut ledger, &delegate("c", 1)).unwrap();
        fill(&mut ledger, "a", FIRST, most);

        run(&mut ledger, &delegate("b", 2)).unwrap();
        assert!(is_kept(&ledger, FIRST));
        ledger.execute(&delegate("a/sub", 3), START + SignedDuration::from_secs(1)).unwrap();
        let kept = [FIRST, FIRST + 1, 1, 2, 3].map(|number| is_kept(&ledger, number));
        assert_eq!(kept, [false, true, true, true, true]);

        let (time_up, before) = (START + Pool::Agents.kept_for(), ledger.writes.by_key.len());
        ledger.execute(&delegate("b", 4), time_up + SignedDuration::from_secs(1)).unwrap();
        assert!(ledger.writes.by_key.len() < before);
    }

    #[test]
    fn a_token_with_too_many_keys_is_refused_and_can_still_stop() {
        let mut ledger = ledger();
        let stamp = Stamp { caller: Actor::Token("admin".to_owned()), at: START };
        for number in 1000..1000 + TOKEN_IDEMPOTENCY_KEYS.max {
            ledger.writes.insert(number, key(number), Some(stamp.clone()));
        }

        let refusal = run(&mut ledger, &keyed(1, create("d", None))).unwrap_err();
        assert!(
            refusal.code == Code::Busy && refusal.message.contains(TOKEN_IDEMPOTENCY_KEYS.name)
        );
        run(&mut ledger, &keyed(2, act("b", Action::Pause, ActionRequest::default()))).unwrap();
        assert!(ledger.earlier_write(Some(key(2))).unwrap().is_some());
    }
}
