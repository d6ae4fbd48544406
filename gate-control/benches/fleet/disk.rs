//! A disk whose syncs can be stalled or failed, for one control plane. It needs a C compiler.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{io, thread};

use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(10);
const WRAPPER: &str = r#"#!/bin/sh
[ "$1" = serve ] && export LD_PRELOAD="${0%/*}/disk.so"
exec "${0%/*}/haltgate" "$@"
"#;

pub struct Disk(TempDir);

/// Syncs go on when it is dropped.
pub struct Stall(PathBuf);

impl Disk {
    pub fn under(haltgate: &Path) -> io::Result<Self> {
        let disk = Self(tempfile::tempdir()?);
        fs::write(disk.path("disk.c"), include_str!("disk.c"))?;
        let mut compiler = Command::new("cc");
        compiler.current_dir(&disk.0).args(["-shared", "-fPIC", "-o", "disk.so", "disk.c"]);
        if !compiler.arg(format!("-DCONTROL=\"{}\"", disk.0.path().display())).status()?.success() {
            return Err(io::Error::other("`cc` failed"));
        }
        symlink(path::absolute(haltgate)?, disk.path("haltgate"))?;
        fs::write(disk.program(), WRAPPER)?;
        fs::set_permissions(disk.program(), Permissions::from_mode(0o700))?;
        Ok(disk)
    }

    /// A `haltgate` that serves from this disk.
    pub fn program(&self) -> PathBuf {
        self.path("wrapper")
    }

    pub fn stall(&self) -> io::Result<Stall> {
        File::create(self.path("stall")).map(|_| Stall(self.path("stall")))
    }

    /// Returns once a sync has run into the stall.
    pub fn await_sync(&self) -> io::Result<()> {
        let start = Instant::now();
        while !self.path("waiting").exists() {
            if start.elapsed() > TIMEOUT {
                return Err(io::Error::other("the control plane made no sync"));
            }
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// For good.
    pub fn fail(&self) -> io::Result<()> {
        File::create(self.path("fail")).map(drop)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
