//! A real etcd cluster, and replicas on it.

use std::process::Command;
use std::time::Duration;

use gate_control::chaos::Cluster;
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

    pub fn etcdctl(&self) -> Command {
        let mut command = Command::new("etcdctl");
        command.arg("--endpoints").arg(self.cluster.urls().join(","));
        command
    }
}
