//! Works out what would bring grants into line with the rows of a file.
//!
//! The rows are tried on a ledger of their own, which has copies of the grants that they name. So they
//! meet the rules of any other write, and a large file takes none of the driver's time.

mod differences;
mod excerpt;
mod requests;

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use model::api::{Action, ActionRequest, ApplyOptions, Difference, ImportRow, Step};
use model::limits::APPLY_CHANGES;
use model::problem::{Result, refuse};

pub use self::excerpt::Excerpt;
use super::apply::Cause;
use super::{Actor, Change, Digest, Grant, GrantId, Ledger, Origin, Principal};

#[derive(Debug, Default)]
pub struct Plan {
    /// The grants to create, each with its place among the rows.
    pub new: Vec<(usize, ImportRow)>,
    pub edits: Edits,
    pub differences: Vec<Difference>,
}

/// The part of a plan that one entry carries out.
#[derive(Debug, Default)]
pub struct Edits {
    /// How many new grants it accepts.
    pub staged: usize,
    pub changes: Vec<Change>,
    /// The version of each grant that they change, as it was copied.
    versions: BTreeMap<GrantId, u64>,
}

#[derive(Debug)]
pub struct Drafter {
    ledger: Ledger,
    principal: Principal,
    options: ApplyOptions,
    now: Timestamp,
    /// The paths of the grants that have ended, and of the rows below those.
    ended: HashSet<String>,
    plan: Plan,
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.staged == 0 && self.changes.is_empty()
    }
}

impl Drafter {
    /// `evicted` are the rows' paths whose grants have left memory.
    pub fn plan(
        excerpt: Excerpt,
        evicted: HashSet<String>,
        principal: Principal,
        rows: &[ImportRow],
        options: ApplyOptions,
        now: Timestamp,
    ) -> Result<Plan> {
        let (ledger, unlisted) = excerpt.into_ledger();
        let mut drafter =
            Self { ledger, principal, options, now, ended: evicted, plan: Plan::default() };
        let mut seen = HashSet::new();
        for (place, row) in rows.iter().enumerate() {
            let path = row.grant.path();
            if !seen.insert(path.clone()) {
                refuse!(Invalid, "row {}: {path} is in an earlier row too", row.row);
            }
            drafter.try_row(place, row, path).map_err(|problem| problem.in_row(row.row))?;
        }
        unlisted.into_iter().try_for_each(|id| drafter.revoke(id))?;
        drafter.plan.edits.staged = drafter.plan.new.len();
        Ok(drafter.plan)
    }

    fn try_row(&mut self, place: usize, row: &ImportRow, path: String) -> Result<()> {
        let found = self.ledger.tree.named(&path).cloned();
        let parent = path.rsplit_once('/').map(|(parent, _)| parent);
        let has_ended = self.ended.contains(&path)
            || parent.is_some_and(|parent| self.ended.contains(parent))
            || found.as_ref().is_some_and(|it| self.ledger.state(it.id).0.is_ended());
        if found.is_some() {
            self.ledger.find(&self.principal, &path)?;
        }
        match found {
            _ if has_ended => {
                let note = "it or a grant above it has ended, which is final".to_owned();
                self.note(&path, Step::Leave, [None, None], vec![note]);
                self.ended.insert(path);
                Ok(())
            }
            Some(grant) if grant.delegated => {
                refuse!(
                    Conflict,
                    "an agent delegated {path}, so no file changes it; choose another name"
                )
            }
            Some(grant) => self.change(&grant, row),
            None => self.create(place, row, &path),
        }
    }

    fn create(&mut self, place: usize, row: &ImportRow, path: &str) -> Result<()> {
        // Only its being unique matters here.
        let digest = Digest::of(place.to_be_bytes());
        let change =
            self.ledger.create(&self.principal, &row.grant, digest, Origin::Request, self.now)?;
        self.carry_out(&change);
        let (mut row, created) = (row.clone(), self.ledger.tree.named(path).cloned());
        row.grant.burst = created.as_ref().and_then(|it| Some(it.limits.rate?.burst));
        self.plan.new.push((place, row));
        self.note(path, Step::Create, [None, created.as_ref()], Vec::new());
        Ok(())
    }

    fn change(&mut self, before: &Grant, row: &ImportRow) -> Result<()> {
        let requests::Wanted { actions, notes } =
            requests::wanted(before, row, self.options, self.now)?;
        let step = if actions.is_empty() { Step::Leave } else { Step::Change };
        actions.iter().try_for_each(|(action, request)| self.act(before.id, *action, request))?;
        if step == Step::Change || !notes.is_empty() {
            let after = self.ledger.tree.get(before.id).cloned();
            self.note(&before.details.name, step, [Some(before), after.as_ref()], notes);
        }
        Ok(())
    }

    fn revoke(&mut self, id: GrantId) -> Result<()> {
        self.act(id, Action::Revoke, &ActionRequest::default())?;
        self.note(&self.ledger.name_of(id), Step::Revoke, [None, None], Vec::new());
        Ok(())
    }

    fn act(&mut self, id: GrantId, action: Action, request: &ActionRequest) -> Result<()> {
        let Some(target) = self.ledger.tree.get(id) else { return Ok(()) };
        let changes = self.ledger.change(target, action, request, Digest::default(), self.now)?;
        self.ledger.check_confinement(&self.principal, &changes)?;
        for change in changes {
            if let Some(grant) = change.event.grant().and_then(|id| self.ledger.tree.get(id)) {
                self.plan.edits.versions.entry(grant.id).or_insert(grant.version);
            }
            self.carry_out(&change);
            self.plan.edits.changes.push(change);
        }
        APPLY_CHANGES
            .check("the number of changes to grants that exist", self.plan.edits.changes.len())
    }

    fn carry_out(&mut self, change: &Change) {
        let header = self.ledger.next_header(self.now, Actor::System);
        self.ledger.apply_change(&header, Cause::without_gates(&header), change);
    }

    fn note(&mut self, name: &str, step: Step, grants: [Option<&Grant>; 2], notes: Vec<String>) {
        let (name, fields) = (name.to_owned(), differences::between(grants));
        self.plan.differences.push(Difference { name, step, fields, notes });
    }
}

impl Ledger {
    pub(super) fn accept_plan(&self, edits: &Edits) -> Result<Vec<Change>> {
        for (&id, &version) in &edits.versions {
            if self.tree.get(id).is_none_or(|it| it.version != version)
                || self.state(id).0.is_ended()
            {
                refuse!(
                    Conflict,
                    "{} has changed meanwhile, so nothing was applied; try again",
                    self.name_of(id)
                );
            }
            if self.is_being_transferred(id) {
                refuse!(
                    Busy,
                    "a transfer in this tree is under way; try again when it has finished"
                );
            }
        }
        let accepted = (edits.staged > 0).then(|| self.accept_import(edits.staged)).transpose()?;
        Ok(accepted.map(Change::from).into_iter().chain(edits.changes.iter().cloned()).collect())
    }
}
