mod batches;
mod evicted_rows;
mod migration;

use std::path::Path;
use std::time::Instant;

use etcd_client::{GetOptions, KeyValue};
use lab::chaos::Cluster;
use ledger::TrailKey;
use ledger::fixtures::{START, create, run};
use model::api::Action;
use store::conformance::accounts::reading;
use store::conformance::{self, Engine, because, conformance_suite, numbered};
use store::{KnownHead, PeerEvent, Retention, UsageRow};
use tempfile::TempDir;

use super::usage::UsageTotals;
use super::*;

type Fixture = conformance::Fixture<Member>;

const TIMEOUT: Duration = Duration::from_secs(40);

/// A real etcd, with its default limits.
struct Member {
    options: EtcdOptions,
    cluster: Cluster,
    _folder: TempDir,
}

impl Member {
    fn start() -> Self {
        let program = Cluster::find_program().expect("these tests need `etcd` on the PATH");
        let folder = TempDir::new().unwrap();
        let cluster = Cluster::start(&program, folder.path(), 1).unwrap();
        Self { options: EtcdOptions::new(cluster.urls()), cluster, _folder: folder }
    }

    /// Every key that begins so, after the store's prefix.
    fn under(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let prefix = format!("{}/{name}", self.options.prefix);
        let all = self.kv().members.ask(|client| {
            let (mut kv, prefix) =
                (client.kv_client().max_decoding_message_size(usize::MAX), prefix.clone());
            async move { kv.get(prefix, Some(GetOptions::new().with_prefix())).await }
        });
        let pair = |it: &KeyValue| (it.key_str().unwrap().to_owned(), it.value().to_vec());
        all.unwrap().kvs().iter().map(pair).collect()
    }

    fn kv(&self) -> Arc<ChunkedKv> {
        Arc::new(ChunkedKv::new(&self.options, Priority::Bulk).unwrap())
    }

    fn compactor(&self) -> Compactor {
        Compactor::new(self.kv(), Arc::default(), &self.options)
    }
}

impl Engine for Member {
    type Store = Etcd;

    fn found(first: &Entry, ledger: &mut Ledger) -> Self {
        let member = Self::start();
        member.open().found(StoreIdentity::of(ledger), first).unwrap();
        member
    }

    fn open(&self) -> Etcd {
        Etcd::open(&self.options).unwrap()
    }

    /// The store's own compactor may be at it too, so this goes on until either has finished.
    fn tidy(&self, _: &mut Etcd, _: &mut Ledger) {
        let (kv, mut compactor, began) = (self.kv(), self.compactor(), Instant::now());
        while let point = PointInTime::take(&kv).unwrap()
            && point.manifest.position() != point.position
        {
            let outcome = compactor.snapshot_and_prune(&point, true);
            assert!(began.elapsed() < TIMEOUT, "{outcome:?}");
        }
        compactor.sweep(&PointInTime::take(&kv).unwrap()).unwrap();
    }

    fn holds(&self, text: &str) -> bool {
        self.under("").values().any(|value| String::from_utf8_lossy(value).contains(text))
    }

    fn back_up(&self, to: &Path) {
        back_up(&self.options, to).unwrap();
    }

    fn usage(&self) -> Vec<UsageRow> {
        let kv = self.kv();
        let etcd_revision = PointInTime::take(&kv).unwrap().etcd_revision;
        UsageTotals::read(&kv, etcd_revision).unwrap().into_rows().collect()
    }

    fn retain(&mut self, retention: Retention) {
        self.options.audit_max_bytes = retention.max_bytes.unwrap_or(u64::MAX);
        self.options.audit_max_age = retention.max_age;
    }
}

conformance_suite!(Member);

#[test]
fn a_replica_that_fell_behind_the_retention_loads_afresh() {
    let mut fixture = Fixture::new();
    let mut sleeper = fixture.engine.open();
    let (_, old) = sleeper.load().unwrap();
    fixture.engine.options.audit_max_bytes = 1;
    for numbers in [0..50, 50..100, 100..150] {
        fixture.write(numbered(numbers));
        fixture.tidy();
    }

    assert_eq!(fixture.start(), 101);
    assert!(
        sleeper.append(old, &Commit::default()).unwrap_err().to_string().contains("pruned past")
    );
    assert!(fixture.check(sleeper).reader().entry(2).unwrap().is_none());
}

#[test]
fn a_lock_whose_holder_died_is_taken_over_and_cannot_be_used_again() {
    let mut fixture = Fixture::new();
    fixture.write(numbered(0..3));
    let (kv, mut compactor) = (fixture.engine.kv(), fixture.engine.compactor());
    let anything = Compare::version(kv.keys.turn(), CompareOp::Equal, 0);
    let abandoned = lock::MaintenanceLock::take(&kv, 0, anything).unwrap().unwrap();
    let renew = |compactor: &mut Compactor| {
        compactor.snapshot_and_prune(&PointInTime::take(&kv).unwrap(), true).unwrap();
        PointInTime::take(&kv).unwrap().manifest.head.0
    };
    assert_eq!(renew(&mut compactor), 0);

    compactor.lock_timeout = Duration::ZERO;

    assert_eq!(renew(&mut compactor), fixture.revision());
    assert!(abandoned.write(Vec::new()).is_err());
}

#[test]
fn peer_events_go_on_after_a_compaction_and_a_restart() {
    let mut fixture = Fixture::new();
    let (mut listener, (tell, peer_events)) = (fixture.engine.open(), mpsc::channel());
    listener.load().unwrap();
    listener.listen(Box::new(move |event| _ = tell.send(event)));
    let wait_for = |wanted: &dyn Fn(&PeerEvent) -> bool| {
        while !wanted(&peer_events.recv_timeout(TIMEOUT).unwrap()) {}
    };
    fixture.write(numbered(0..1));
    wait_for(&|event| matches!(event, PeerEvent::Grew { revision: 2, batches: 0 }));
    fixture.report(START, vec![reading(fixture.id("g0"), 1)]);
    wait_for(&|event| matches!(event, PeerEvent::Grew { revision: 2, batches: 1 }));
    fixture.store.post(b"hello".into());
    wait_for(&|event| matches!(event, PeerEvent::Notice(notice) if notice == b"hello"));

    fixture.engine.cluster.restart(0).unwrap();
    fixture.engine.cluster.await_leader().unwrap();
    fixture.write(numbered(1..2));
    let kv = fixture.engine.kv();
    quota::compact(&kv, PointInTime::take(&kv).unwrap().etcd_revision).unwrap();

    wait_for(&|event| matches!(event, PeerEvent::Grew { revision: 3, batches: 1 }));
    fixture.check(listener);
}

#[test]
fn a_store_that_was_rolled_back_is_not_followed() {
    let mut fixture = Fixture::new();
    let (kv, old) = (fixture.engine.kv(), fixture.position);
    fixture.write(numbered(0..2));
    let known = KnownHead::default();
    known.advance(&fixture.ledger, fixture.position.head);
    let refusal = |store: &mut Etcd| {
        let (ledger, _) = store.load().unwrap();
        known.check(store.reader(), &ledger).unwrap_err()
    };
    let rollback = put(kv.keys.head(), format::encode_position(old).unwrap());
    kv.write_if(&[], vec![rollback]).unwrap();

    let entry = run(&mut fixture.ledger, &create("more", None)).unwrap();

    for entries in [Vec::new(), vec![entry]] {
        let outcome = fixture.store.append(fixture.position, &entries.into());
        assert!(matches!(outcome, Err(StoreError::Damaged(_))));
    }

    // Nor once another process has taken the old log further than this one's.
    let delete = kv.keys.delete(Series::Log, old.head.0, u64::MAX);
    kv.write_if(&[], delete.into()).unwrap();
    let mut newcomer = fixture.engine.open();
    let (mut ledger, position) = newcomer.load().unwrap();
    assert!(refusal(&mut fixture.store).to_string().contains("older store"));
    let others = Vec::from_iter(numbered(5..9).map(|it| run(&mut ledger, &it).unwrap()));
    newcomer.append(position, &others.into()).unwrap();
    assert!(refusal(&mut fixture.store).to_string().contains("older store"));
}

#[test]
fn a_replica_forgets_an_erasure_once_etcd_is_rid_of_its_text() {
    let mut fixture = Fixture::new();
    fixture.write([create("doomed", None), because("doomed", Action::Revoke, "done")]);
    fixture.write([because("doomed", Action::Erase, "asked")]);
    let remembered = |it: &Fixture| it.store.recent.lock().erasures.grants().count();
    assert_eq!(remembered(&fixture), 1);
    fixture.tidy();

    let began = Instant::now();
    while fixture.store.backlog.scrubbed() < fixture.revision() {
        assert!(began.elapsed() < TIMEOUT);
        thread::sleep(Duration::from_millis(10));
    }
    fixture.write(numbered(0..1));

    assert_eq!(remembered(&fixture), 0);
    assert!(fixture.entry(2).changes[0].text.is_none() && fixture.entry(3).note.is_none());
}

#[test]
fn the_shared_reader_sees_each_append_and_can_be_dropped_in_a_task() {
    let mut fixture = Fixture::new();
    let reader = fixture.store.shared_reader();
    fixture.write(numbered(0..3));
    fixture.save_receipt(7);

    let read = || (reader.read(0).unwrap().len(), reader.receipt(4).unwrap().unwrap().tokens_spent);
    assert_eq!(thread::scope(|scope| scope.spawn(read).join().unwrap()), (4, 7));

    drop(fixture);
    assert!(reader.start().is_err());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async { drop(reader) });
}

#[test]
fn a_search_finds_an_entry_early_in_a_long_append() {
    let mut fixture = Fixture::new();
    fixture.write(numbered(0..1500));
    fixture.tidy();
    assert_eq!(fixture.search(TrailKey::grant(fixture.id("g7"))), [9]);
}
