//! One `haltgate serve` process, and the links to it and from it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;
use std::{fs, io};

use rustix::process::Signal;

use super::serving::{self, ANY_PORT};
use super::{Options, Process, Proxy, TIMEOUT, wait_for};

/// Each start takes a new port, and a dead one's may be taken by anyone. So all go through proxies.
#[derive(Debug)]
pub(super) struct Replica {
    process: Option<Process>,
    /// The operators' way in, which has no faults.
    pub(super) front: Proxy,
    /// The gates' way in.
    pub(super) link: Proxy,
    /// Its way to each of etcd's members. None on SQLite.
    pub(super) to_etcd: Vec<Proxy>,
    pub(super) folder: PathBuf,
    address: Option<SocketAddr>,
    program: PathBuf,
    lease: Duration,
}

impl Replica {
    pub(super) fn start(options: &Options, folder: &Path, etcd: &[SocketAddr]) -> io::Result<Self> {
        fs::create_dir(folder)?;
        let mut replica = Self {
            process: None,
            front: Proxy::to(None)?,
            link: Proxy::to(None)?,
            to_etcd: etcd
                .iter()
                .map(|member| Proxy::to(Some(*member)))
                .collect::<Result<_, _>>()?,
            folder: folder.to_owned(),
            address: None,
            program: options.program.clone(),
            lease: options.lease,
        };
        replica.launch().map(|()| replica)
    }

    pub(super) fn launch(&mut self) -> io::Result<()> {
        self.launch_with_lease(self.lease)
    }

    pub(super) fn launch_with_lease(&mut self, lease: Duration) -> io::Result<()> {
        let mut options = vec![format!("--lease={}ms", lease.as_millis())];
        options.extend(self.to_etcd.iter().map(|member| format!("--etcd={}", member.url())));
        let (process, address) = serving::serve(&self.program, &self.folder, ANY_PORT, &options)?;
        (self.process, self.address) = (Some(process), Some(address));
        self.open();
        Ok(())
    }

    pub(super) fn data(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// `haltgate restore`, while it is not running.
    pub(super) fn restore(&self, backup: &Path) -> io::Result<()> {
        let mut restore = Command::new(&self.program);
        restore.env_clear().arg("restore").arg(backup).arg("--data").arg(self.data());
        let Output { status, stderr, .. } = restore.output()?;
        let failure = || io::Error::other(String::from_utf8_lossy(&stderr).trim().to_owned());
        status.success().then_some(()).ok_or_else(failure)
    }

    /// Lets new connections through.
    pub(super) fn open(&self) {
        self.front.retarget(self.address);
        self.link.retarget(self.address);
    }

    /// SIGKILL. Returns once it is dead, with an error if it was already.
    pub(super) fn kill(&mut self) -> io::Result<()> {
        self.address = None;
        self.open();
        let survived = self.check_survival();
        self.process = None;
        survived
    }

    /// SIGTERM. Returns once it has ended, with an error unless that was in good order.
    pub(super) fn terminate(&mut self) -> io::Result<()> {
        self.address = None;
        self.open();
        let process = self.process()?;
        process.signal(Signal::TERM)?;
        let status = wait_for(TIMEOUT, || process.exit_status().transpose()).transpose()?;
        self.process = None;
        let failure = || io::Error::other("a replica did not shut down in good order");
        status.filter(|status| status.success()).map(drop).ok_or_else(failure)
    }

    /// An error if it has ended without being told to.
    pub(super) fn check_survival(&mut self) -> io::Result<()> {
        match self.process.as_mut().map_or(Ok(None), Process::exit_status)? {
            Some(status) => {
                Err(io::Error::other(format!("its control plane ended by itself ({status})")))
            }
            None => Ok(()),
        }
    }

    pub(super) fn process(&mut self) -> io::Result<&mut Process> {
        self.process.as_mut().ok_or_else(|| io::Error::other("its control plane is not running"))
    }
}
