//! Child processes, which never outlive the test that started them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{fs, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;

use super::{PATIENCE, wait_for};

/// A running child, killed on drop.
#[derive(Debug)]
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    pub fn write_line(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// What follows `marker` in the next line of output that has it.
    #[track_caller]
    pub fn read_after(&self, marker: &str) -> String {
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => {
                    if let Some((_, rest)) = line.split_once(marker) {
                        return rest.to_owned();
                    }
                }
                Err(error) => panic!("the process never printed {marker:?}: {error}"),
            }
        }
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let (_, status) = waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped());
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn terminate(self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// The status with which it ends of its own accord.
    #[track_caller]
    pub fn wait(mut self) -> ExitStatus {
        wait_for("the process to exit", || self.child.try_wait().unwrap(), Option::is_some).unwrap()
    }

    /// The id is still this child's, since whatever reaps it consumes `self`.
    fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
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
    let mut process = Process::spawn(command.stderr(stderr.reopen().unwrap()));
    let lines = std::mem::replace(&mut process.lines, mpsc::channel().1);
    Finished {
        code: process.wait().code(),
        stdout: lines.iter().map(|line| line + "\n").collect(),
        stderr: fs::read_to_string(stderr.path()).unwrap(),
    }
}
