//! The requests that are kept, and their indexes. Every edit passes through here.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use model::api::ApprovalState;
use model::limits;
use model::problem::Result;

use super::Approval;
use crate::{ApprovalId, Digest, GrantId};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ApprovalIndex {
    /// By the revision of the request, as in every index.
    approvals: BTreeMap<u64, Approval>,
    ids: HashMap<ApprovalId, u64>,
    calls: BTreeSet<(GrantId, String, u64)>,
    by_grant: BTreeSet<(GrantId, u64)>,
    /// By family and fingerprint.
    rejections: BTreeSet<(GrantId, Digest, u64)>,
    timers: BTreeSet<(Timestamp, u64)>,
    /// Those that a person has approved and that are unclaimed, by that person's token.
    approved: BTreeMap<String, BTreeSet<u64>>,
    /// By root, and then in the order in which they entered that class.
    by_class: BTreeSet<(RetentionClass, GrantId, u64, u64)>,
    loads: BTreeMap<RetentionClass, Load>,
    tree_loads: BTreeMap<(RetentionClass, GrantId), Load>,
}

/// Each has its own room, so that a flood of routine actions pushes out nothing that matters more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum RetentionClass {
    Open,
    Routine,
    Decided,
    Unknown,
    /// A person's rejection is final, so it is never pushed out.
    Final,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Load {
    count: u64,
    bytes: u64,
}

impl ApprovalIndex {
    pub fn get(&self, id: ApprovalId) -> Option<&Approval> {
        self.approvals.get(self.ids.get(&id)?)
    }

    /// The oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Approval> {
        self.approvals.values()
    }

    /// The newest first.
    pub fn before(&self, revision: u64) -> impl Iterator<Item = &Approval> {
        self.approvals.range(..revision).rev().map(|(_, approval)| approval)
    }

    /// The oldest first.
    pub fn after(&self, revision: u64) -> impl Iterator<Item = &Approval> {
        self.approvals.range(revision.saturating_add(1)..).map(|(_, approval)| approval)
    }

    /// The grant's latest request that holds its tokens.
    pub fn holding(&self, grant: GrantId) -> Option<&Approval> {
        let own = self.by_grant.range((grant, 0)..=(grant, u64::MAX)).rev();
        own.filter_map(|(_, revision)| self.approvals.get(revision))
            .find(|it| it.holds_tokens_now())
    }

    /// Those that have not run, and still may.
    pub fn open(&self) -> impl Iterator<Item = &Approval> {
        self.in_class(RetentionClass::Open, GrantId::MIN, GrantId::MAX)
    }

    /// The grant's requests under that call id, the newest first.
    pub fn calls(&self, grant: GrantId, call: &str) -> impl Iterator<Item = &Approval> {
        let key = |revision| (grant, call.to_owned(), revision);
        let calls = self.calls.range(key(0)..=key(u64::MAX)).rev();
        calls.filter_map(|(.., revision)| self.approvals.get(revision))
    }

    pub(crate) fn latest_of(&self, grant: GrantId) -> Option<&Approval> {
        self.approvals.get(&self.by_grant.range((grant, 0)..=(grant, u64::MAX)).next_back()?.1)
    }

    pub(super) fn rejection(&self, family: GrantId, fingerprint: Digest) -> Option<&Approval> {
        let key = |revision| (family, fingerprint, revision);
        self.approvals.get(&self.rejections.range(key(0)..=key(u64::MAX)).next()?.2)
    }

    /// Those that a person rejected, each once.
    pub fn rejected_in(&self, family: GrantId) -> impl Iterator<Item = &Approval> {
        let all = (family, Digest([0; 32]), 0)..=(family, Digest([u8::MAX; 32]), u64::MAX);
        self.rejections.range(all).filter_map(|(_, fingerprint, revision)| {
            let is_first =
                |it: &&Approval| it.request().is_some_and(|it| it.fingerprints[0] == *fingerprint);
            self.approvals.get(revision).filter(is_first)
        })
    }

    /// The tokens whose approvals can still be claimed.
    pub(super) fn approvers(&self) -> impl Iterator<Item = &str> {
        self.approved.keys().map(String::as_str)
    }

    pub(super) fn approved_by(&self, token: &str) -> impl Iterator<Item = &Approval> {
        self.approved.get(token).into_iter().flatten().filter_map(|it| self.approvals.get(it))
    }

    /// In the order in which they fall due.
    pub fn timers(&self) -> impl Iterator<Item = (Timestamp, &Approval)> {
        self.timers.iter().filter_map(|(due, revision)| Some((*due, self.approvals.get(revision)?)))
    }

    /// Refuses that many more open requests, and bytes, in that tree.
    pub(super) fn check_room(&self, root: GrantId, count: u64, bytes: u64) -> Result<()> {
        let tree = self.tree_loads.get(&(RetentionClass::Open, root)).copied().unwrap_or_default();
        let all = self.load(RetentionClass::Open);
        let full = [
            (limits::TREE_APPROVALS, tree.count + count),
            (limits::TREE_APPROVAL_BYTES, tree.bytes + bytes),
            (limits::OPEN_APPROVALS, all.count + count),
            (limits::OPEN_APPROVAL_BYTES, all.bytes + bytes),
        ]
        .into_iter()
        .find(|(limit, amount)| *amount > limit.max);
        full.map_or(Ok(()), |(limit, _)| Err(limit.reached("the queue of open approvals")))
    }

    /// What must leave a class that holds too much: the oldest of the tree that has the most there.
    /// So no tree can push out the records of a quieter one.
    pub(super) fn surplus(&self) -> Option<&Approval> {
        [RetentionClass::Routine, RetentionClass::Decided, RetentionClass::Unknown]
            .into_iter()
            .find_map(|class| {
                let measure: fn(&Load) -> u64 = match self.load(class) {
                    all if all.bytes > limits::KEPT_APPROVAL_BYTES.max => |load| load.bytes,
                    all if all.count > limits::KEPT_APPROVALS.max => |load| load.count,
                    _ => return None,
                };
                let trees = self.tree_loads.range((class, GrantId::MIN)..=(class, GrantId::MAX));
                let (&(_, root), _) = trees.max_by_key(|(_, load)| measure(load))?;
                self.in_class(class, root, root).next()
            })
    }

    pub(crate) fn insert(&mut self, approval: Approval) {
        self.index(&approval, true);
        self.ids.insert(approval.id, approval.revision);
        self.approvals.insert(approval.revision, approval);
    }

    pub(crate) fn remove(&mut self, id: ApprovalId) -> Option<Approval> {
        let approval = self.approvals.remove(&self.ids.remove(&id)?)?;
        self.index(&approval, false);
        Some(approval)
    }

    fn index(&mut self, it: &Approval, is_in: bool) {
        let class = RetentionClass::of(it);
        mark(&mut self.by_class, (class, it.root, it.state_at, it.revision), is_in);
        mark(&mut self.by_grant, (it.grant, it.revision), is_in);
        weigh(&mut self.loads, class, it, is_in);
        weigh(&mut self.tree_loads, (class, it.root), it, is_in);
        if let Some(due) = it.next_due() {
            mark(&mut self.timers, (due, it.revision), is_in);
        }
        if let Some(token) = it.decided_by().filter(|_| it.state == ApprovalState::Approved) {
            let approved = self.approved.entry(token.to_owned()).or_default();
            mark(approved, it.revision, is_in);
            if approved.is_empty() {
                self.approved.remove(token);
            }
        }
        if let Some(request) = &it.text.request {
            mark(&mut self.calls, (it.grant, request.call_id.clone(), it.revision), is_in);
            for fingerprint in
                request.fingerprints.into_iter().filter(|_| it.is_rejected_by_a_person())
            {
                mark(&mut self.rejections, (it.family, fingerprint, it.revision), is_in);
            }
        }
    }

    fn in_class(
        &self,
        class: RetentionClass,
        first: GrantId,
        last: GrantId,
    ) -> impl Iterator<Item = &Approval> {
        let members = self.by_class.range((class, first, 0, 0)..=(class, last, u64::MAX, u64::MAX));
        members.filter_map(|(.., revision)| self.approvals.get(revision))
    }

    fn load(&self, class: RetentionClass) -> Load {
        self.loads.get(&class).copied().unwrap_or_default()
    }
}

impl RetentionClass {
    fn of(approval: &Approval) -> Self {
        match approval.state {
            state if state.is_open() => Self::Open,
            ApprovalState::Unknown => Self::Unknown,
            _ if approval.is_rejected_by_a_person() && approval.run.is_none() => Self::Final,
            _ if approval.decision.is_some() => Self::Decided,
            _ => Self::Routine,
        }
    }
}

fn mark<T: Ord>(index: &mut BTreeSet<T>, key: T, is_in: bool) {
    _ = if is_in { index.insert(key) } else { index.remove(&key) };
}

fn weigh<K: Ord>(loads: &mut BTreeMap<K, Load>, key: K, it: &Approval, is_in: bool) {
    let step = if is_in { u64::saturating_add } else { u64::saturating_sub };
    let Load { count, bytes } = loads.remove(&key).unwrap_or_default();
    let load = Load { count: step(count, 1), bytes: step(bytes, it.bytes()) };
    loads.extend((load.count > 0).then_some((key, load)));
}
