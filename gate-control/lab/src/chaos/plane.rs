//! A control plane of our own, alone or as replicas on etcd, and a client that keeps it busy.

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, iter};

use client::Client;
use gate_core::Config;
use model::api::{Action, ActionRequest, NewGrant};

use super::replica::Replica;
use super::{Cluster, Options, Process, Proxy, serving};

pub(super) const REPLICAS: usize = 2;
pub(super) const MEMBERS: usize = 3;

#[derive(Debug)]
pub(super) struct ControlPlane {
    pub(super) replicas: Vec<Replica>,
    cluster: Option<Cluster>,
    writer: Option<Writer>,
}

/// Creates and revokes grants until it is told to stop, whatever becomes of its calls.
#[derive(Debug)]
struct Writer {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl ControlPlane {
    /// With `etcd`, which is that program, it is replicated.
    pub(super) fn start(
        options: &Options,
        etcd: Option<&Path>,
        folder: &Path,
        write_period: Duration,
    ) -> io::Result<Self> {
        let cluster = etcd.map(|etcd| Cluster::start(etcd, &folder.join("etcd"), MEMBERS));
        let cluster = cluster.transpose()?;
        let members = cluster.as_ref().map(Cluster::addresses).unwrap_or_default();
        let replicas = (0..if cluster.is_some() { REPLICAS } else { 1 })
            .map(|number| Replica::start(options, &folder.join(number.to_string()), &members));
        let mut plane =
            Self { replicas: replicas.collect::<io::Result<_>>()?, cluster, writer: None };
        plane.writer =
            Some(Writer::start(plane.client()?.with_wait(Duration::ZERO), write_period)?);
        Ok(plane)
    }

    pub(super) fn cluster(&mut self) -> io::Result<&mut Cluster> {
        self.cluster.as_mut().ok_or_else(|| io::Error::other("it has no etcd"))
    }

    /// An error if any replica has ended without being told to.
    pub(super) fn check_survival(&mut self) -> io::Result<()> {
        self.replicas.iter_mut().try_for_each(Replica::check_survival)
    }

    pub(super) fn token(&self, role: &str) -> io::Result<String> {
        serving::token(&self.replicas[0].folder, role)
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Proxy> + Clone {
        self.replicas.iter().map(|replica| &replica.link)
    }

    pub(super) fn client(&self) -> io::Result<Client> {
        self.client_of(self.replicas.iter())
    }

    /// One that knows of no other replica.
    pub(super) fn client_through(&self, replica: usize) -> io::Result<Client> {
        self.client_of(iter::once(&self.replicas[replica]))
    }

    fn client_of<'a>(&self, replicas: impl Iterator<Item = &'a Replica>) -> io::Result<Client> {
        let urls = Vec::from_iter(replicas.map(|replica| replica.front.url())).join(",");
        Client::new(&Config::new(urls, self.token("admin")?)).map_err(io::Error::other)
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if let Some(Writer { stop, thread }) = self.writer.take() {
            // Its last call must end while the proxies still hold their ports.
            self.replicas.iter_mut().for_each(|it| _ = it.process().and_then(Process::thaw));
            _ = stop.send(());
            _ = thread.join();
        }
    }
}

impl Writer {
    fn start(client: Client, period: Duration) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let goes_on = move || stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout);
        let thread = thread::Builder::new().spawn(move || {
            for step in (0_u64..).take_while(|_| goes_on()) {
                let name = format!("load-{}", step / 2);
                if step.is_multiple_of(2) {
                    _ = create(&client, &name, None);
                } else {
                    _ = client.act(&name, Action::Revoke, &ActionRequest::default());
                }
            }
        })?;
        Ok(Self { stop, thread })
    }
}

/// Returns the key.
pub(super) fn create(
    client: &Client,
    name: &str,
    budget: Option<u64>,
) -> Result<String, client::Error> {
    let (name, owner) = (name.to_owned(), Some("chaos".to_owned()));
    let created = client.create_grant(&NewGrant { name, owner, budget, ..NewGrant::default() })?;
    Ok(created.key.unwrap_or_default())
}
