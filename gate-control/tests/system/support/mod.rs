//! What the tests share: processes, a proxy, and ways to wait.

mod api;
#[cfg(feature = "etcd")]
mod etcd;
mod plane;
mod preload;
mod process;
mod wire;
mod worker;

use std::fmt::Debug;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use gate_core::{Gate, Permit, Reason, Verdict};
pub use lab::chaos::Proxy;

pub use self::api::{Answer, Api, action, grant_path};
#[cfg(feature = "etcd")]
pub use self::etcd::Etcd;
pub use self::plane::Plane;
pub use self::preload::Preload;
pub use self::process::{Finished, Process, haltgate, run};
pub use self::wire::{Socket, Stream, allow_many_sockets, request};
pub use self::worker::{Tally, Worker};

/// How long anything may take before a test gives up on it.
pub const TIMEOUT: Duration = Duration::from_secs(40);
/// For tests that wait for a lease to run out.
pub const SHORT_LEASE: Duration = Duration::from_millis(500);
/// For tests that a spurious `stale` would break.
pub const LONG_LEASE: Duration = Duration::from_secs(10);
/// The model that requests name, unless a test is about models.
pub const MODEL: &str = "small";

/// Looks until what it sees is acceptable, and returns that.
#[track_caller]
pub fn wait_for<T: Debug>(
    what: &str,
    mut look: impl FnMut() -> T,
    accept: impl Fn(&T) -> bool,
) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let seen = look();
        if accept(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}; last saw {seen:?}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_for(what, condition, |&holds| holds);
}

#[track_caller]
pub fn wait_for_verdict(permit: &Permit, expected: Verdict) {
    _ = wait_for(&expected.to_string(), || permit.check(), |&verdict| verdict == expected);
}

/// Admits `key` as soon as the gate has a lease.
#[track_caller]
pub fn admit(gate: &Gate, key: &str) -> Permit {
    let fresh = |admission: &Result<Permit, Reason>| !matches!(admission, Err(Reason::Stale));
    wait_for("a lease", || gate.admit(key, MODEL).map_err(|denied| denied.reason()), fresh).unwrap()
}

/// Why `key` is not admitted, if it is not.
pub fn refusal(gate: &Gate, key: &str) -> Option<Reason> {
    gate.admit(key, MODEL).err().map(|denied| denied.reason())
}

/// Spends as an engine does, sitting out refills and outages. Returns `Allow` or a final `Deny`.
pub fn spend(permit: &Permit, tokens: u64) -> Verdict {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let verdict = permit.spend(tokens);
        if verdict.is_allowed() || verdict.is_final() {
            return verdict;
        }
        assert!(Instant::now() < deadline, "a spend of {tokens} is stuck at {verdict}");
        _ = permit.wait(Duration::from_secs(1));
    }
}

/// Spends one token at a time until the budget is exhausted, and returns how many were allowed.
pub fn drain(permit: &Permit) -> u64 {
    let mut allowed = 0;
    while spend(permit, 1).is_allowed() {
        allowed += 1;
        assert!(allowed < 1_000_000, "no budget applies");
    }
    assert_eq!(permit.check(), Verdict::Deny(Reason::Exhausted));
    allowed
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

/// The names of the files in or below `folder` that contain `text`.
pub fn files_containing(folder: &Path, text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files_containing(&path, text));
        } else if String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(text) {
            found.push(path.file_name().unwrap().to_string_lossy().into_owned());
        }
    }
    found
}
