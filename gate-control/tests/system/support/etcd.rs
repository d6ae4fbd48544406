//! A real etcd cluster, and replicas on it.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use etcd_client::{Client, GetOptions, Txn, TxnOp};
use lab::chaos::Cluster;
use tempfile::TempDir;

use super::Plane;

#[derive(Debug)]
pub struct Etcd {
    pub cluster: Cluster,
    _folder: TempDir,
}

impl Etcd {
    pub fn start(members: usize, options: &[&str]) -> Self {
        let program = Cluster::find_program().expect("these tests need `etcd` on the PATH");
        let folder = tempfile::tempdir().unwrap();
        let cluster = Cluster::start_with(&program, folder.path(), members, options).unwrap();
        Self { cluster, _folder: folder }
    }

    pub fn option(&self) -> String {
        format!("--etcd={}", self.cluster.urls().join(","))
    }

    /// One that has yet to be launched.
    pub fn replica(&self, lease: Duration) -> Plane {
        let mut replica = Plane::new(lease);
        replica.options.push(self.option());
        replica
    }

    pub fn replicas<const N: usize>(&self, lease: Duration) -> [Plane; N] {
        let mut tokens = None;
        [(); N].map(|()| {
            let mut replica = self.replica(lease);
            replica.tokens = tokens.get_or_insert(replica.data()).clone();
            replica.restart();
            replica
        })
    }

    /// Every key, with its value.
    #[tokio::main(flavor = "current_thread")]
    pub async fn dump(&self) -> BTreeMap<String, Vec<u8>> {
        let mut client = Client::connect(self.cluster.urls(), None).await.unwrap();
        let all = client.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
        all.kvs().iter().map(|it| (it.key_str().unwrap().to_owned(), it.value().to_vec())).collect()
    }

    /// Leaves just these keys, at one instant.
    pub fn replace_all(&self, keys: &BTreeMap<String, Vec<u8>>) {
        let surplus = self.dump().into_keys().filter(|key| !keys.contains_key(key));
        let deletes = surplus.map(|key| TxnOp::delete(key, None));
        let puts = keys.iter().map(|(key, value)| TxnOp::put(&**key, &**value, None));
        self.commit(deletes.chain(puts).collect());
    }

    #[tokio::main(flavor = "current_thread")]
    async fn commit(&self, operations: Vec<TxnOp>) {
        let mut client = Client::connect(self.cluster.urls(), None).await.unwrap();
        client.txn(Txn::new().and_then(operations)).await.unwrap();
    }

    pub fn etcdctl(&self) -> Command {
        let mut command = Command::new("etcdctl");
        command.arg("--endpoints").arg(self.cluster.urls().join(","));
        command
    }
}
