//! A write over more grants than one entry should hold. Its own entry lists them, and later entries
//! apply it a chunk at a time, on whichever replica and after any restart.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Actor, Change, Command, Details, Entry, Event, EvictedGrant, Grant, GrantId, Header, Ledger,
    RowKey, Stage, Text,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Task {
    /// That of the write.
    pub revision: u64,
    pub actor: Actor,
    pub plan: Arc<TaskPlan>,
    /// How many of the plan's grants are done.
    pub done: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskPlan {
    pub action: TaskAction,
    /// The ids from a root down to the grant that the write named. Empty for a selector.
    pub top: Vec<GrantId>,
    pub grants: Vec<GrantId>,
    /// The tops of the trees whose budgets or rates bind only once it has ended. Sorted.
    pub metered: Vec<GrantId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskAction {
    Pause,
    Resume,
    Revoke,
    Release,
    /// To the owner of the top grant.
    Transfer,
    /// Tells gates of what the write has already changed.
    Resend,
    /// The same, for a write that stops something.
    Narrow,
    Archive,
    Erase,
}

impl TaskAction {
    pub fn is_stop(self) -> bool {
        matches!(self, Self::Pause | Self::Revoke | Self::Narrow)
    }

    pub fn only_resends(self) -> bool {
        matches!(self, Self::Resend | Self::Narrow)
    }

    /// What the event does to its grant, or has a task do to many.
    pub fn of(event: &Event) -> Option<Self> {
        Some(match event {
            Event::TaskBegun { plan } => plan.action,
            Event::Paused { .. } => Self::Pause,
            Event::Resumed { .. } => Self::Resume,
            Event::Revoked { .. } => Self::Revoke,
            Event::Released { .. } => Self::Release,
            Event::Transferred { .. } => Self::Transfer,
            Event::Archived { .. } => Self::Archive,
            Event::Erased { .. } => Self::Erase,
            _ => return None,
        })
    }
}

impl Task {
    /// An erasure ends with the grants below its top that have left memory. This is that top's path.
    pub fn evicted_under(&self) -> Option<&[GrantId]> {
        let TaskPlan { action, top, grants, .. } = &*self.plan;
        (*action == TaskAction::Erase && self.done == grants.len()).then_some(top)
    }
}

impl Ledger {
    /// Whether the write at that revision has yet to be applied in full.
    pub fn is_under_way(&self, revision: u64) -> bool {
        self.tasks.contains_key(&revision)
    }

    /// Stops go first, then what requests may be waiting for, and otherwise the oldest.
    pub fn next_task(&self) -> Option<&Task> {
        self.tasks
            .values()
            .min_by_key(|task| (!task.plan.action.is_stop(), !task.plan.action.only_resends()))
    }

    /// The grant whose owner a transfer that is under way has yet to give to this one.
    pub(super) fn pending_owner(&self, grant: GrantId) -> Option<&Grant> {
        let has_it = |task: &&Task| task.plan.grants[task.done..].binary_search(&grant).is_ok();
        self.tree.get(*self.transfers().find(has_it)?.plan.top.last()?)
    }

    /// Whether a transfer is under way at, above or below that grant.
    pub(super) fn is_being_transferred(&self, grant: GrantId) -> bool {
        self.transfers().any(|task| {
            let top = &task.plan.top;
            top.contains(&grant) || top.last().is_some_and(|top| self.tree.is_within(grant, *top))
        })
    }

    fn transfers(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.plan.action == TaskAction::Transfer)
    }

    /// The changes of a write as its entry is to hold them: whole, or else as a task.
    pub(super) fn bounded(&self, mut changes: Vec<Change>, command: &Command) -> Vec<Change> {
        let named = match command {
            Command::Act { name, .. } => self.tree.find(name),
            _ => None,
        };
        let top = || named.map(|grant| self.path_to(grant.id)).unwrap_or_default();
        let plan = match (command, changes.last().and_then(|last| TaskAction::of(&last.event))) {
            (Command::Apply(_), _) | (Command::Act { .. }, None) => {
                self.plan_resending(&changes, top())
            }
            (_, Some(action))
                if changes.len() > self.bounds.chunk
                    || (action == TaskAction::Erase && self.meta.evicted_at > 0) =>
            {
                // The first of a transfer sets the owner that the rest are given.
                let first = usize::from(action == TaskAction::Transfer);
                let rest = changes.extract_if(first.., |it| TaskAction::of(&it.event).is_some());
                let mut grants = Vec::from_iter(rest.filter_map(|change| change.event.grant()));
                grants.sort_by_cached_key(|&id| (self.rank(action, id), id));
                Some(TaskPlan { action, top: top(), grants, metered: Vec::new() })
            }
            _ => None,
        };
        changes.extend(plan.map(|plan| Event::TaskBegun { plan: Arc::new(plan) }.into()));
        changes.shrink_to_fit();
        changes
    }

    /// The changes of the task's next entry. `evicted` is what the store has for
    /// [`Task::evicted_under`]; also returns those as they are to be stored.
    pub fn next_chunk(
        &self,
        task: &Task,
        evicted: &[EvictedGrant],
    ) -> (Vec<Change>, Vec<EvictedGrant>) {
        let Task { revision, plan, done, .. } = task;
        let end = plan.grants.len().min(done + self.bounds.chunk);
        let is_last = match plan.action {
            TaskAction::Erase => task.evicted_under().is_some() && evicted.is_empty(),
            _ => end == plan.grants.len(),
        };
        let advanced = Event::TaskAdvanced { task: *revision, done: end, is_last };
        let in_memory = plan.grants[*done..end].iter().filter_map(|id| self.tree.get(*id));
        let changes = ([advanced.into()].into_iter())
            .chain(in_memory.filter_map(|grant| self.step(task, grant)))
            .chain(evicted.iter().map(|it| Event::Erased { grant: it.grant.id }.into()));
        (changes.collect(), evicted.iter().cloned().map(EvictedGrant::erased).collect())
    }

    /// Applies what [`Self::next_chunk`] gave, in the name of whoever made the write.
    pub fn record_chunk(&mut self, at: Timestamp, by: Actor, changes: Vec<Change>) -> Entry {
        let entry = Entry { header: self.next_header(at, by), changes, note: None };
        self.apply(&entry);
        entry
    }

    pub(super) fn begin_task(&mut self, header: &Header, plan: &Arc<TaskPlan>) {
        let (revision, actor) = (header.revision, header.actor.clone());
        self.will_change(RowKey::Task(revision));
        self.tasks.insert(revision, Task { revision, actor, plan: Arc::clone(plan), done: 0 });
    }

    pub(super) fn advance_task(&mut self, revision: u64, id: u64, done: usize, is_last: bool) {
        self.will_change(RowKey::Task(id));
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let (plan, before) = (Arc::clone(&task.plan), std::mem::replace(&mut task.done, done));
        if plan.action.only_resends() {
            for &grant in plan.grants.get(before..done).unwrap_or_default() {
                self.touch(revision, grant, |_| {});
                self.tail.changes += 1;
            }
        }
        for &top in plan.metered.iter().filter(|_| is_last) {
            self.will_change(RowKey::Grant(top));
            self.tree.edit(top, |it| it.metered_at = revision);
        }
        if is_last {
            self.tasks.remove(&id);
            self.meta.task_ended_at = revision;
        }
    }

    /// The lowest goes first.
    fn rank(&self, action: TaskAction, id: GrantId) -> usize {
        let depth = || self.tree.ancestors(id).count();
        match action {
            TaskAction::Pause | TaskAction::Revoke => depth(),
            // Gates keep no orphans.
            TaskAction::Archive | TaskAction::Erase => usize::MAX - depth(),
            _ => 0,
        }
    }

    /// What the task does to one grant, which other writes may have changed since it began.
    fn step(&self, task: &Task, it: &Grant) -> Option<Change> {
        let grant = it.id;
        let event = match task.plan.action {
            TaskAction::Pause => Event::Paused { grant },
            TaskAction::Revoke => Event::Revoked { grant },
            TaskAction::Resume if it.paused_at < task.revision => Event::Resumed { grant },
            TaskAction::Release => Event::Released { grant },
            TaskAction::Archive if it.is_current() => Event::Archived { grant },
            TaskAction::Erase if it.stage != Stage::Erased => Event::Erased { grant },
            TaskAction::Transfer if it.stage != Stage::Erased => {
                let owner = self.tree.get(*task.plan.top.last()?)?.details.owner.clone();
                let text = Some(Text::Grant(Details { owner, ..Details::default() }));
                return Some(Change { event: Event::Transferred { grant }, text });
            }
            _ => return None,
        };
        Some(event.into())
    }
}
