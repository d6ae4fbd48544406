//! The control plane under measurement: how it is reached, and one of our own.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use client::Client;
use gate_core::Config;
use tempfile::TempDir;

use crate::chaos::Process;
use crate::chaos::serving::{self, ANY_PORT};

#[derive(Clone, Debug)]
pub struct Access {
    /// Creates and stops grants.
    pub operator: Config,
    pub gate: Config,
    /// Where the operator's URL leads, if that is to plain HTTP with nothing in between.
    pub direct: Option<SocketAddr>,
}

impl Access {
    pub fn client(&self) -> io::Result<Client> {
        Client::new(&self.operator).map_err(io::Error::other)
    }
}

/// `haltgate serve` on loopback. Dropping it kills the process and removes its folder.
#[derive(Debug)]
pub struct OwnPlane {
    process: Option<Process>,
    address: SocketAddr,
    program: PathBuf,
    options: Vec<String>,
    folder: TempDir,
}

impl OwnPlane {
    /// `options` are passed on to `serve`.
    pub fn start(program: &Path, options: Vec<String>) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("haltgate-bench-").tempdir()?;
        let (process, address) = serving::serve(program, folder.path(), ANY_PORT, &options)?;
        Ok(Self { process: Some(process), address, program: program.to_owned(), options, folder })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its data folder.
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn access(&self) -> io::Result<Access> {
        let config = |role| {
            serving::token(self.folder.path(), role).map(|token| Config::new(self.url(), token))
        };
        Ok(Access { operator: config("admin")?, gate: config("gate")?, direct: Some(self.address) })
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Stops it for that long, as a stalled machine would.
    pub fn freeze_for(&mut self, time: Duration) -> io::Result<()> {
        let process = self.process.as_mut().ok_or(io::ErrorKind::NotFound)?;
        process.freeze()?;
        thread::sleep(time);
        process.thaw()
    }

    /// Until it is restarted.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it, and starts it again on the same port.
    pub fn restart(&mut self) -> io::Result<()> {
        self.kill();
        let listen = self.address.to_string();
        let served = serving::serve(&self.program, self.folder.path(), &listen, &self.options)?;
        self.process = Some(served.0);
        Ok(())
    }
}
