//! What every store must do. Each engine runs all of it, through [`conformance_suite`].

pub mod accounts;
pub mod evicted;
pub mod log;
pub mod retention;

use std::collections::BTreeMap;
use std::path::Path;

use ledger::fixtures::{START, act, assert_same, create, founded, run};
use ledger::{Commit, Entry, GrantId, Ledger, Request, TrailKey};
use model::api::{Action, ActionRequest};
use plane::ReceiptRecord;
use tempfile::TempDir;

use crate::{
    Appended, Folder, Position, Reader, Result, Retention, Sqlite, Storage, UsageRow, verify_page,
};

pub trait Engine {
    type Store: Storage;

    /// With a log of that one entry.
    fn found(first: &Entry, ledger: &mut Ledger) -> Self;

    fn open(&self) -> Self::Store;

    /// Takes a snapshot, removes erased text, rolls up usage and prunes, now.
    fn tidy(&self, store: &mut Self::Store, ledger: &mut Ledger);

    fn holds(&self, text: &str) -> bool;

    fn back_up(&self, to: &Path);

    /// All that its snapshots have counted, in any order.
    fn usage(&self) -> Vec<UsageRow>;

    /// For each store that is opened from now on, and each [`Self::tidy`] of one.
    fn retain(&mut self, retention: Retention);
}

#[macro_export]
macro_rules! conformance_suite {
    ($engine:ty) => {
        $crate::conformance::conformance_suite!(
            $engine:
            log::a_load_gives_the_same_ledger_wherever_the_snapshot_falls,
            log::an_append_behind_the_head_appends_nothing,
            log::pages_cover_the_log_once_and_in_order,
            log::texts_count_towards_a_page,
            log::an_append_of_megabytes_is_whole,
            log::receipts_outlast_the_process_and_the_last_one_counts,
            log::erased_text_is_gone_and_the_chain_still_verifies,
            log::approvals_keep_their_texts_until_their_grant_is_erased,
            log::a_backup_has_the_state_the_log_and_the_receipts,
            log::a_search_finds_every_entry_with_the_key_on_both_sides_of_the_snapshot,
            log::a_tasks_note_is_erased_with_any_of_its_grants,
            accounts::batches_replay_in_order_wherever_the_snapshot_falls,
            accounts::an_append_behind_the_last_batch_appends_no_entry,
            accounts::usage_is_counted_once_across_loads_and_backups,
            accounts::old_hours_become_days,
            evicted::evicted_grants_are_found_by_id_name_key_and_path,
            evicted::evicted_grants_are_rewritten_and_erased,
            retention::a_limit_on_size_prunes_the_oldest_and_keeps_what_is_needed,
            retention::a_limit_on_age_prunes_only_what_a_snapshot_has,
            retention::only_delegated_grants_are_forgotten_with_their_eviction
        );
    };
    ($engine:ty: $($module:ident::$case:ident),+) => {
        $(
            #[test]
            fn $case() {
                $crate::conformance::$module::$case::<$engine>();
            }
        )+
    };
}
pub use crate::conformance_suite;

pub struct Fixture<E: Engine> {
    pub store: E::Store,
    pub ledger: Ledger,
    pub position: Position,
    pub engine: E,
}

impl<E: Engine> Fixture<E> {
    pub fn new() -> Self {
        let (mut ledger, first) = founded();
        let engine = E::found(&first, &mut ledger);
        let mut store = engine.open();
        Self { position: store.load().unwrap().1, store, ledger, engine }
    }

    pub fn revision(&self) -> u64 {
        self.position.head.0
    }

    pub fn id(&self, name: &str) -> GrantId {
        self.ledger.tree().named(name).unwrap().id
    }

    pub fn entry(&self, revision: u64) -> Entry {
        self.store.reader().entry(revision).unwrap().unwrap()
    }

    /// The ledger has applied it already.
    pub fn commit(&mut self, commit: &Commit) {
        match self.store.append(self.position, commit).unwrap() {
            Appended::At(position) => self.position = position,
            Appended::Overtaken { .. } => panic!("overtaken"),
        }
    }

    /// In one append. Each may name an evicted grant that the others do not.
    pub fn write(&mut self, requests: impl IntoIterator<Item = Request>) {
        let mut commit = Commit::default();
        for request in requests {
            let keys = self.ledger.evicted_keys(&request);
            let found = self.store.reader().evicted(&keys).unwrap();
            let (entry, rewritten) = self.ledger.with_evicted(&found, |it| run(it, &request));
            commit.entries.push(entry.unwrap());
            commit.rewritten.extend(rewritten);
        }
        self.commit(&commit);
    }

    /// Appends up to that many chunks.
    pub fn advance_tasks(&mut self, chunks: usize) {
        for _ in 0..chunks {
            let Some(task) = self.ledger.next_task().cloned() else { return };
            let under = |path| self.store.reader().evicted_under(path, self.ledger.bounds.chunk);
            let evicted = task.evicted_under().map(|path| under(path).unwrap()).unwrap_or_default();
            let (changes, rewritten) = self.ledger.next_chunk(&task, &evicted);
            let entries = vec![self.ledger.record_chunk(START, task.actor, changes)];
            self.commit(&Commit { entries, rewritten, ..Commit::default() });
        }
    }

    /// Evicts every grant that has ended.
    pub fn evict(&mut self) {
        while let chosen = self.ledger.evictable(u64::MAX, START)
            && !chosen.is_empty()
        {
            let (entry, evicted) = self.ledger.evict(START, chosen);
            self.commit(&Commit { entries: vec![entry], evicted, ..Commit::default() });
        }
    }

    pub fn tidy(&mut self) {
        self.commit(&Commit::default());
        self.engine.tidy(&mut self.store, &mut self.ledger);
    }

    /// Asserts that `store` loads what has been written, and returns it.
    pub fn check<S: Storage>(&self, mut store: S) -> S {
        self.check_loaded(store.load().unwrap(), store.reader());
        store
    }

    /// The same for a backup, with the folder that it is in.
    pub fn checked_backup(&self) -> (Sqlite, TempDir) {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("backup");
        Folder::blank(&path).unwrap();
        self.engine.back_up(&path);
        let copy = Sqlite::open(&path).unwrap();
        self.check_loaded(copy.load().unwrap(), &copy);
        (copy, folder)
    }

    pub fn verify(&self, reader: &dyn Reader) -> Result<()> {
        let mut verified = reader.start()?;
        while verified != self.position.head {
            verify_page(reader, &mut verified, &self.ledger)?;
        }
        Ok(())
    }

    /// The revisions of all that a search gives.
    pub fn search(&self, key: TrailKey) -> Vec<u64> {
        let (mut all, mut after) = (Vec::new(), 0);
        while let found = self.store.reader().find(&[key], after).unwrap()
            && found.through > after
        {
            all.extend(found.entries.iter().map(|sealed| sealed.revision));
            after = found.through;
        }
        assert_eq!(after, self.revision());
        all
    }

    /// The same from the other end, in the same order.
    pub fn search_backwards(&self, keys: &[TrailKey]) -> Vec<u64> {
        let (mut all, mut before) = (Vec::new(), u64::MAX);
        while let found = self.store.reader().find_before(keys, before).unwrap()
            && found.through < before
        {
            all.extend(found.entries.iter().map(|sealed| sealed.revision));
            before = found.through;
        }
        all.reverse();
        all
    }

    pub fn save_receipt(&mut self, tokens_spent: u64) {
        let revision = self.revision();
        let record = ReceiptRecord { revision, tokens_spent, ..ReceiptRecord::default() };
        self.store.save_receipts(BTreeMap::from([(revision, record)]));
    }

    /// Goes on with the ledger that a new store loads, as a restart does.
    pub fn reopen(self) -> Self {
        self.store.close().unwrap();
        let mut store = self.engine.open();
        let (mut ledger, position) = store.load().unwrap();
        assert_same(&ledger, &self.ledger);
        assert_eq!(position, self.position);
        ledger.bounds = self.ledger.bounds;
        Self { store, ledger, ..self }
    }

    pub fn retain(mut self, retention: Retention) -> Self {
        self.engine.retain(retention);
        self.reopen()
    }

    fn check_loaded(&self, (loaded, position): (Ledger, Position), reader: &dyn Reader) {
        assert_same(&loaded, &self.ledger);
        assert_eq!(position, self.position);
        self.verify(reader).unwrap();
    }
}

pub fn because(name: &str, action: Action, reason: &str) -> Request {
    act(name, action, ActionRequest { reason: Some(reason.into()), ..Default::default() })
}

pub fn numbered(numbers: std::ops::Range<u32>) -> impl Iterator<Item = Request> {
    numbers.map(|number| create(&format!("g{number}"), None))
}
