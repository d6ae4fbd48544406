use std::path::Path;
use std::time::Instant;

use etcd_client::GetOptions;
use tempfile::TempDir;

use super::*;
use crate::chaos::Cluster;
use crate::ledger::tests::{create, run};
use crate::store::conformance::{self, Engine, conformance_suite, numbered};
use crate::store::{KnownHead, News};

type Fixture = conformance::Fixture<Member>;

const PATIENCE: Duration = Duration::from_secs(40);

/// A real etcd, with its default limits.
struct Member {
    options: EtcdOptions,
    cluster: Cluster,
    _folder: TempDir,
}

impl Member {
    fn space(&self) -> Arc<Space> {
        Arc::new(Space::new(&self.options, Haste::Bulk).unwrap())
    }

    fn keeper(&self) -> Keeper {
        Keeper::new(self.space(), Arc::default(), &self.options)
    }
}

impl Engine for Member {
    type Store = Etcd;

    fn found(first: &Entry, ledger: &mut Ledger) -> Self {
        let program = Cluster::find_program().expect("these tests need `etcd` on the PATH");
        let folder = TempDir::new().unwrap();
        let cluster = Cluster::start(&program, folder.path(), 1).unwrap();
        let member = Self { options: EtcdOptions::new(cluster.urls()), cluster, _folder: folder };
        member.open().found(Lineage::of(ledger), first).unwrap();
        member
    }

    fn open(&self) -> Etcd {
        Etcd::open(&self.options).unwrap()
    }

    /// The store's own keeper may be at it too, so this goes on until either has finished.
    fn tidy(&self, _: &mut Etcd, _: &mut Ledger) {
        let (space, mut keeper, began) = (self.space(), self.keeper(), Instant::now());
        while let image = Image::take(&space).unwrap()
            && image.manifest.head != image.head
        {
            let outcome = keeper.renew(&image, true);
            assert!(began.elapsed() < PATIENCE, "{outcome:?}");
        }
        keeper.sweep(&Image::take(&space).unwrap()).unwrap();
    }

    fn holds(&self, text: &str) -> bool {
        let all = self.space().members.ask(|client| async move {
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
fn a_claim_whose_holder_died_is_taken_over_and_cannot_be_used_again() {
    let mut fixture = Fixture::new();
    fixture.write(numbered(0..3));
    let (space, mut keeper) = (fixture.engine.space(), fixture.engine.keeper());
    let anything = Compare::version(space.keys.turn(), CompareOp::Equal, 0);
    let abandoned = claim::Claim::take(&space, 0, anything).unwrap().unwrap();
    let renew = |keeper: &mut Keeper| {
        keeper.renew(&Image::take(&space).unwrap(), true).unwrap();
        Image::take(&space).unwrap().manifest.head.0
    };
    assert_eq!(renew(&mut keeper), 0);

    keeper.claim_patience = Duration::ZERO;

    assert_eq!(renew(&mut keeper), fixture.head.0);
    assert!(abandoned.write(Vec::new()).is_err());
}

#[test]
fn news_goes_on_after_a_compaction_and_a_restart() {
    let mut fixture = Fixture::new();
    let (mut listener, (tell, news)) = (fixture.engine.open(), mpsc::channel());
    listener.load().unwrap();
    listener.listen(Box::new(move |news| _ = tell.send(news)));
    let hears = |wanted: &dyn Fn(&News) -> bool| {
        while !wanted(&news.recv_timeout(PATIENCE).unwrap()) {}
    };
    fixture.write(numbered(0..1));
    hears(&|news| matches!(news, News::Grew(2)));
    fixture.store.post(b"hello".into());
    hears(&|news| matches!(news, News::Notice(notice) if notice == b"hello"));

    fixture.engine.cluster.restart(0).unwrap();
    fixture.engine.cluster.await_leader().unwrap();
    fixture.write(numbered(1..2));
    let space = fixture.engine.space();
    quota::compact(&space, Image::take(&space).unwrap().moment).unwrap();

    hears(&|news| matches!(news, News::Grew(3)));
    fixture.check(listener);
}

#[test]
fn a_store_that_was_rolled_back_is_not_followed() {
    let mut fixture = Fixture::new();
    let (space, old_head) = (fixture.engine.space(), fixture.head);
    fixture.write(numbered(0..2));
    let known = KnownHead::default();
    known.advance(Lineage::of(&fixture.ledger), fixture.head);
    let refusal = |store: &Etcd| known.check(store, &store.load().unwrap().0).unwrap_err();
    let rollback = put(space.keys.head(), format::encode_head(old_head).unwrap());
    space.write_if(&[], vec![rollback]).unwrap();

    let entry = run(&mut fixture.ledger, &create("more", None)).unwrap();

    for entries in [&[][..], &[entry]] {
        assert!(matches!(fixture.store.append(fixture.head, entries), Err(StoreError::Damaged(_))));
    }

    // Nor once another process has taken the old log further than this one's.
    let delete = space.keys.delete(Series::Log, old_head.0, u64::MAX);
    space.write_if(&[], delete.into()).unwrap();
    let mut newcomer = fixture.engine.open();
    let (mut ledger, head, _) = newcomer.load().unwrap();
    assert!(refusal(&fixture.store).to_string().contains("older store"));
    let others = Vec::from_iter(numbered(5..9).map(|it| run(&mut ledger, &it).unwrap()));
    newcomer.append(head, &others).unwrap();
    assert!(refusal(&fixture.store).to_string().contains("older store"));
}
