//! Copies of the grants that a file's rows depend on, gathered a few at a time.

use std::collections::{BTreeMap, HashSet};

use hex::FromHex;
use model::api::ImportRow;
use model::limits::APPLY_CHANGES;
use model::problem::{Result, refuse};

use crate::tree::Tree;
use crate::{Digest, Grant, GrantId, Ledger, Principal};

/// About how many grants one call looks at, so that it delays no stop.
const GRANTS_PER_READ: usize = 1000;

#[derive(Debug, Default)]
pub struct Excerpt {
    grants: BTreeMap<GrantId, Grant>,
    /// If it prunes: the rows' paths, and every path above them.
    listed: Option<HashSet<String>>,
    /// The operators' grants that are right below a row's, and in none.
    unlisted: Vec<GrantId>,
    /// The rows' paths that no grant in memory has.
    pub absent: Vec<String>,
    /// How many rows it has gathered for.
    pub rows_done: usize,
}

impl Excerpt {
    pub fn for_rows(rows: &[ImportRow], prunes: bool) -> Self {
        let paths = rows
            .iter()
            .flat_map(|row| Vec::from_iter(upwards(&row.grant.path()).map(str::to_owned)));
        Self { listed: prunes.then(|| paths.collect()), ..Self::default() }
    }

    /// Copies what the next few of the rows need.
    pub fn gather(
        &mut self,
        ledger: &Ledger,
        principal: &Principal,
        rows: &[ImportRow],
    ) -> Result<()> {
        let (tree, mut work) = (&ledger.tree, 0);
        principal.top().and_then(|top| tree.get(top)).inspect(|top| self.copy(tree, top));
        while let Some(ImportRow { grant: wanted, .. }) =
            rows.get(self.rows_done).filter(|_| work < GRANTS_PER_READ)
        {
            let path = wanted.path();
            let nearest = upwards(&path).find_map(|it| tree.named(it).filter(|it| !it.is_staged()));
            let nearest = nearest.filter(|it| ledger.reaches(principal, it.id));
            let digest =
                wanted.key_sha256.as_ref().and_then(|it| FromHex::from_hex(it.trim()).ok());
            let holder = digest.and_then(|it| tree.with_digest(&Digest(it)));
            nearest.iter().chain(&holder).for_each(|grant| self.copy(tree, grant));
            match nearest.filter(|it| it.details.name == path) {
                Some(own)
                    if wanted.owner.as_ref().is_some_and(|it| it.trim() != own.details.owner) =>
                {
                    if own.live_below > APPLY_CHANGES.max {
                        refuse!(
                            LimitExceeded,
                            "{path} has too many grants below it to change its owner here; use `haltgate grant transfer`"
                        );
                    }
                    work += tree.subtree(own.id).map(|below| self.copy(tree, below)).count();
                    work += self.list_children(ledger, own);
                }
                Some(own) => work += self.list_children(ledger, own),
                None => self.absent.push(path),
            }
            (work, self.rows_done) = (work + 1, self.rows_done + 1);
        }
        Ok(())
    }

    /// Also returns the grants to prune.
    pub(super) fn into_ledger(self) -> (Ledger, Vec<GrantId>) {
        let tree = Tree::of(self.grants.into_values().collect());
        (Ledger { tree, ..Ledger::default() }, self.unlisted)
    }

    /// With its ancestors.
    fn copy(&mut self, tree: &Tree, grant: &Grant) {
        for it in tree.ancestors(grant.id) {
            self.grants.entry(it.id).or_insert_with(|| it.clone());
        }
    }

    /// Returns how many it looked at.
    fn list_children(&mut self, ledger: &Ledger, parent: &Grant) -> usize {
        let Some(listed) = self.listed.as_ref().filter(|_| !ledger.state(parent.id).0.is_ended())
        else {
            return 0;
        };
        let children = ledger.tree.children(parent.id).inspect(|child| {
            if !child.delegated
                && !child.state().is_ended()
                && !listed.contains(&child.details.name)
            {
                self.grants.insert(child.id, (*child).clone());
                self.unlisted.push(child.id);
            }
        });
        children.count()
    }
}

/// The path, and then each above it.
fn upwards(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
}
