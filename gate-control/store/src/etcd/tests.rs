use std::path::Path;
use std::time::Instant;

use etcd_client::GetOptions;
use lab::chaos::Cluster;
use state::ledger::fixtures::{create, run};
use tempfile::TempDir;

use super::*;
use crate::conformance::{self, Engine, conformance_suite, numbered};
use crate::{KnownHead, PeerEvent};

type Fixture = conformance::Fixture<Member>;

const TIMEOUT: Duration = Duration::from_secs(40);

/// A real etcd, with its default limits.
struct Member {
    options: EtcdOptions,
    cluster: Cluster,
    _folder: TempDir,
}

impl Member {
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
        let program = Cluster::find_program().expect("these tests need `etcd` on the PATH");
        let folder = TempDir::new().unwrap();
        let cluster = Cluster::start(&program, folder.path(), 1).unwrap();
        let member = Self { options: EtcdOptions::new(cluster.urls()), cluster, _folder: folder };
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
            && point.manifest.head != point.head
        {
            let outcome = compactor.snapshot_and_prune(&point, true);
            assert!(began.elapsed() < TIMEOUT, "{outcome:?}");
        }
        compactor.sweep(&PointInTime::take(&kv).unwrap()).unwrap();
    }

    fn holds(&self, text: &str) -> bool {
        let all = self.kv().members.ask(|client| async move {
            let mut kv = client.kv_client().max_decoding_message_size(usize::MAX);
            kv.get("", Some(GetOptions::new().with_all_keys())).await
        });
        all.unwrap().kvs().iter().any(|found| String::from_utf8_lossy(found.value()).contains(text))
    }

    fn back_up(&self, to: &Path) {
        back_up(&self.options, to).unwrap();
    }
}

conformance_suite!(Member);

#[test]
fn a_replica_that_fell_behind_the_retention_loads_afresh() {
    let mut fixture = Fixture::new();
    let mut sleeper = fixture.engine.open();
    let (_, old_head, _) = sleeper.load().unwrap();
    fixture.engine.options.audit_max_bytes = 1;
    for numbers in [0..50, 50..100, 100..150] {
        fixture.write(numbered(numbers));
        fixture.tidy();
    }

    assert_eq!(fixture.store.start().unwrap().0, 101);
    assert!(sleeper.append(old_head, &[]).unwrap_err().to_string().contains("pruned past"));
    assert!(fixture.check(sleeper).entry(2).unwrap().is_none());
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

    assert_eq!(renew(&mut compactor), fixture.head.0);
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
    wait_for(&|event| matches!(event, PeerEvent::Grew(2)));
    fixture.store.post(b"hello".into());
    wait_for(&|event| matches!(event, PeerEvent::Notice(notice) if notice == b"hello"));

    fixture.engine.cluster.restart(0).unwrap();
    fixture.engine.cluster.await_leader().unwrap();
    fixture.write(numbered(1..2));
    let kv = fixture.engine.kv();
    quota::compact(&kv, PointInTime::take(&kv).unwrap().etcd_revision).unwrap();

    wait_for(&|event| matches!(event, PeerEvent::Grew(3)));
    fixture.check(listener);
}

#[test]
fn a_store_that_was_rolled_back_is_not_followed() {
    let mut fixture = Fixture::new();
    let (kv, old_head) = (fixture.engine.kv(), fixture.head);
    fixture.write(numbered(0..2));
    let known = KnownHead::default();
    known.advance(&fixture.ledger, fixture.head);
    let refusal = |store: &Etcd| known.check(store, &store.load().unwrap().0).unwrap_err();
    let rollback = put(kv.keys.head(), format::encode_head(old_head).unwrap());
    kv.write_if(&[], vec![rollback]).unwrap();

    let entry = run(&mut fixture.ledger, &create("more", None)).unwrap();

    for entries in [&[][..], &[entry]] {
        assert!(matches!(fixture.store.append(fixture.head, entries), Err(StoreError::Damaged(_))));
    }

    // Nor once another process has taken the old log further than this one's.
    let delete = kv.keys.delete(Series::Log, old_head.0, u64::MAX);
    kv.write_if(&[], delete.into()).unwrap();
    let mut newcomer = fixture.engine.open();
    let (mut ledger, head, _) = newcomer.load().unwrap();
    assert!(refusal(&fixture.store).to_string().contains("older store"));
    let others = Vec::from_iter(numbered(5..9).map(|it| run(&mut ledger, &it).unwrap()));
    newcomer.append(head, &others).unwrap();
    assert!(refusal(&fixture.store).to_string().contains("older store"));
}
