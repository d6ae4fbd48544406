//! Libraries that make one process's clock or disk misbehave, which takes no privileges.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

/// Steered by one number, which is 0 at first.
#[derive(Debug)]
pub struct Preload(TempDir);

impl Preload {
    /// The number is an offset in seconds.
    pub fn wall_clock() -> Self {
        Self::build(include_str!("wall_clock.c"))
    }

    /// The number is the size past which a file gets `ENOSPC`. A negative one holds all writes.
    pub fn disk() -> Self {
        Self::build(include_str!("disk.c"))
    }

    /// The same, on a file system where room can be kept in reserve.
    pub fn disk_that_allocates() -> Self {
        Self::build(concat!("#define ALLOCATES\n", include_str!("disk.c")))
    }

    pub fn govern<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let path = |name| self.0.path().join(name);
        command.env("LD_PRELOAD", path("library.so")).env("CONTROL_FILE", path("number"))
    }

    pub fn set(&self, number: i64) {
        fs::write(self.0.path().join("next"), number.to_string()).unwrap();
        fs::rename(self.0.path().join("next"), self.0.path().join("number")).unwrap();
    }

    fn build(source: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("library.c"), source).unwrap();
        let mut compiler = Command::new("cc");
        compiler.current_dir(&folder).args(["-shared", "-fPIC", "-o", "library.so", "library.c"]);
        assert!(compiler.status().unwrap().success());
        Self(folder)
    }
}
