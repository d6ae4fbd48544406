//! Child processes that can be frozen and killed, and never outlive whoever started them.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// A running child, with a line-by-line channel to it. It is killed on drop and, on Linux, when
/// the thread that started it ends in any way.
#[derive(Debug)]
pub struct Process {
    child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        die_with_parent(command);
        // A group of its own keeps the terminal's Ctrl-C and `fg` from it.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (sender, lines) = mpsc::channel();
        let mut process = Self { child: command.spawn()?, lines };
        let stdout = BufReader::new(process.child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        thread::Builder::new().spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        })?;
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn write_line(&self, line: &str) -> io::Result<()> {
        writeln!(self.child.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?, "{line}")
    }

    /// The next line of its output, or `None` at the end.
    pub fn read_line(&self, timeout: Duration) -> io::Result<Option<String>> {
        match self.lines.recv_timeout(timeout) {
            Ok(line) => Ok(Some(line)),
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&mut self) -> io::Result<()> {
        self.signal(Signal::STOP)?;
        // NOWAIT leaves the reaping to `child`, which would otherwise keep an id that is free.
        let changes = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        match waitid(WaitId::Pid(Pid::from_child(&self.child)), changes)? {
            Some(status) if status.stopped() => Ok(()),
            _ => Err(ended()),
        }
    }

    pub fn thaw(&mut self) -> io::Result<()> {
        self.signal(Signal::CONT)
    }

    /// Sends nothing to a child that has ended, since its id may be another's by now.
    pub fn signal(&mut self, signal: Signal) -> io::Result<()> {
        match self.exit_status()? {
            Some(_) => Err(ended()),
            None => Ok(kill_process(Pid::from_child(&self.child), signal)?),
        }
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn ended() -> io::Error {
    io::Error::other("a process ended by itself")
}

/// The kernel sends the signal, so this holds if the parent is killed, or the child is frozen.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn die_with_parent(command: &mut Command) {
    use rustix::process::{getpid, getppid, set_parent_process_death_signal};

    let parent = getpid();
    let arrange = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // A parent that died before that call sends nothing.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: between fork and exec it makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
}
