//! Child processes, which never outlive the test that started them.

use std::fs;
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, MutexGuard};

use lab::chaos;
use rustix::process::Signal;
use serde_json::Value;

use super::{TIMEOUT, wait_for};

/// A running child, killed on drop. Whatever goes wrong with it fails the test.
#[derive(Debug)]
pub struct Process(Mutex<chaos::Process>);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self(Mutex::new(chaos::Process::spawn(command).unwrap()))
    }

    pub fn id(&self) -> u32 {
        self.child().id()
    }

    pub fn write_line(&self, line: &str) {
        self.child().write_line(line).unwrap();
    }

    /// What follows `marker` in the next line of output that has it.
    #[track_caller]
    pub fn read_after(&self, marker: &str) -> String {
        let found = self.lines().find_map(|line| Some(line.split_once(marker)?.1.to_owned()));
        found.unwrap_or_else(|| panic!("the process never printed {marker:?}"))
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.child().freeze().unwrap();
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        self.child().signal(signal).unwrap();
    }

    pub fn terminate(self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// The status with which it ends of its own accord.
    #[track_caller]
    pub fn wait(self) -> ExitStatus {
        let status = || self.child().exit_status().unwrap();
        wait_for("the process to exit", status, Option::is_some).unwrap()
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        std::iter::from_fn(|| self.child().read_line(TIMEOUT).expect("the process is silent"))
    }

    fn child(&self) -> MutexGuard<'_, chaos::Process> {
        self.0.lock().unwrap()
    }
}

/// What a command left behind.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:?}");
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    /// Asserts an orderly failure whose message has all of `words`, in any letter case.
    #[track_caller]
    pub fn fails_saying(self, words: &[&str]) -> Self {
        assert!(self.code.is_some_and(|code| code != 0), "{self:?}");
        let message = self.stderr.to_lowercase();
        assert!(!message.contains("panicked"), "{self:?}");
        for word in words {
            assert!(message.contains(&word.to_lowercase()), "{word:?} is not in {self:?}");
        }
        self
    }
}

/// The binary, with none of the developer's own settings.
pub fn haltgate() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_haltgate"));
    command.env_clear();
    command
}

/// Runs a command that should end by itself.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    let stderr = tempfile::NamedTempFile::new().unwrap();
    let process = Process::spawn(command.stderr(stderr.reopen().unwrap()));
    Finished {
        stdout: process.lines().map(|line| line + "\n").collect(),
        code: process.wait().code(),
        stderr: fs::read_to_string(stderr.path()).unwrap(),
    }
}
