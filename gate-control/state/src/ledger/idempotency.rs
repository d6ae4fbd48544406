//! The idempotency keys of earlier writes.
//!
//! A key is kept for a stated time, whatever anyone writes meanwhile: a caller that has too many is
//! refused. The time is that of the log's entries, so a replay forgets the same keys.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};
use model::limits::{AGENT_IDEMPOTENCY_KEYS, TOKEN_IDEMPOTENCY_KEYS, TREE_IDEMPOTENCY_KEYS};
use model::problem::{Result, refuse};

use super::{Actor, Digest, Header, Idempotency, Ledger, Request, Row, RowKey};

/// When all trees together are at their limit, each may still hold an even share, or this many.
const ASSURED_TREE_KEYS: u64 = 256;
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
    counts: HashMap<Actor, u64>,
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

    /// Agents write far more, and none of their writes can take effect twice.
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
            let stamp = Stamp { caller: self.caller_of(&header.actor), at: header.at };
            self.will_change(RowKey::Write(header.revision));
            self.writes.insert(header.revision, idempotency, Some(stamp));
        }
        for pool in [[Pool::Tokens, Pool::Agents]; FORGOTTEN_PER_ENTRY].into_iter().flatten() {
            if let Some(revision) = self.writes.surplus(pool, header.at) {
                self.will_change(RowKey::Write(revision));
                self.writes.remove(revision);
            }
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
            *self.counts.entry(caller.clone()).or_default() += 1;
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
            let left = self.counts.remove(&caller).unwrap_or(0).saturating_sub(1);
            self.counts.extend((left > 0).then_some((caller, left)));
        }
    }

    /// Refuses a caller that is at `times` a limit.
    fn check_room(&self, caller: &Actor, times: u64, now: Timestamp) -> Result<()> {
        let (pool, own) = (Pool::of(caller), self.counts.get(caller).copied().unwrap_or(0));
        let all = self.pools[pool as usize].len() as u64;
        let share = AGENT_IDEMPOTENCY_KEYS.max / self.counts.len().max(1) as u64;
        let limit = match pool {
            // Its entry will forget a key, so the pool does not grow.
            _ if self.surplus(pool, now).is_some() => return Ok(()),
            Pool::Tokens if own >= times * TOKEN_IDEMPOTENCY_KEYS.max => TOKEN_IDEMPOTENCY_KEYS,
            Pool::Agents if own >= times * TREE_IDEMPOTENCY_KEYS.max => TREE_IDEMPOTENCY_KEYS,
            Pool::Agents
                if own >= share.max(ASSURED_TREE_KEYS)
                    && all >= times * AGENT_IDEMPOTENCY_KEYS.max =>
            {
                AGENT_IDEMPOTENCY_KEYS
            }
            _ => return Ok(()),
        };
        Err(limit.reached("the number of idempotency keys that are kept"))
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
    use crate::ledger::fixtures::{START, act, create, founded, request, run};
    use crate::ledger::{Command, Decision};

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
    fn a_caller_with_too_many_keys_is_refused_until_their_time_is_up_and_can_still_stop() {
        const FIRST: u64 = 1000;
        let (mut ledger, most) = (ledger(), TREE_IDEMPOTENCY_KEYS.max);
        fill(&mut ledger, "a", FIRST, most);

        let refusal = run(&mut ledger, &delegate("a/sub", 1)).unwrap_err();
        assert!(refusal.code == Code::Busy && refusal.message.contains(TREE_IDEMPOTENCY_KEYS.name));
        run(&mut ledger, &delegate("b", 2)).unwrap();
        run(&mut ledger, &end_sub(3)).unwrap();
        assert!(ledger.earlier_write(Some(key(3))).unwrap().is_some());

        fill(&mut ledger, "a", FIRST + most, most);
        run(&mut ledger, &end_sub(4)).unwrap();
        assert_eq!(ledger.earlier_write(Some(key(4))), Ok(None));
        run(&mut ledger, &delegate("c", 5)).unwrap();
        fill(&mut ledger, "b", FIRST + 2 * most, most / 2);
        run(&mut ledger, &delegate("b", 8)).unwrap();
        fill(&mut ledger, "b", FIRST + 3 * most, most / 4);
        let refusal = run(&mut ledger, &delegate("b", 6)).unwrap_err();
        assert!(refusal.message.contains(AGENT_IDEMPOTENCY_KEYS.name), "{refusal}");

        let (time_up, kept) = (START + Pool::Agents.kept_for(), ledger.writes.by_key.len());
        assert!(ledger.execute(&delegate("a", 7), time_up).is_err());
        ledger.execute(&delegate("a", 7), time_up + SignedDuration::from_secs(1)).unwrap();
        assert!(ledger.writes.by_key.len() < kept);
    }
}
