//! A `haltgate serve` process and its data folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::thread;
use std::time::Duration;

use gate_core::{Config, Gate};
use tempfile::TempDir;

use super::{
    Api, Finished, Preload, Process, Proxy, Socket, TIMEOUT, Worker, haltgate, request, run,
    wait_until,
};

/// Each start takes a new port, so gates connect through a proxy whose address stays the same.
#[derive(Debug)]
pub struct Plane {
    pub lease: Duration,
    /// More arguments for `serve`.
    pub options: Vec<String>,
    /// The data folder that has the first tokens.
    pub tokens: PathBuf,
    process: Option<Process>,
    url: String,
    front: Proxy,
    folder: TempDir,
}

impl Plane {
    pub fn start(lease: Duration) -> Self {
        let mut plane = Self::new(lease);
        plane.launch(&mut plane.serve());
        plane
    }

    pub fn on_faulty_disk(lease: Duration) -> (Self, Preload) {
        let (mut plane, disk) = (Self::new(lease), Preload::disk());
        plane.launch(disk.govern(&mut plane.serve()));
        (plane, disk)
    }

    /// Returns once it is stuck in a write to that disk, with the request that made it write.
    pub fn stall(&self, disk: &Preload) -> Socket {
        disk.set(-1);
        let write = request("POST /v1/fleet/resume", &self.token("admin"), "");
        let write = Socket::send(&self.url, write);
        wait_until("the stall", || self.log().contains("the disk is stalled"));
        write
    }

    /// One that has yet to be launched.
    pub fn new(lease: Duration) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (options, tokens) = (Vec::new(), folder.path().join("data"));
        Self {
            lease,
            options,
            tokens,
            process: None,
            url: String::new(),
            front: Proxy::to(None).unwrap(),
            folder,
        }
    }

    /// The command that serves this data folder.
    pub fn serve(&self) -> Command {
        let mut command = haltgate();
        command.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(self.data());
        command.args(["--lease", &format!("{}ms", self.lease.as_millis())]).args(&self.options);
        command
    }

    pub fn launch(&mut self, serve: &mut Command) {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let process = Process::spawn(serve.stderr(log));
        self.url = process.read_after("listening on ");
        self.front.retarget(Some(self.url.split_once("://").unwrap().1.parse().unwrap()));
        self.process = Some(process);
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        self.front.retarget(None);
        self.process = None;
    }

    /// SIGTERM.
    pub fn terminate(&mut self) -> ExitStatus {
        self.front.retarget(None);
        self.process.take().unwrap().terminate()
    }

    /// Kills it, if it is running, and starts it again.
    pub fn restart(&mut self) {
        self.kill();
        self.launch(&mut self.serve());
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// A place for a test's own file, outside the data folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn data(&self) -> PathBuf {
        self.path("data")
    }

    pub fn database(&self) -> PathBuf {
        self.data().join("haltgate.db")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// The `admin` or `gate` token of the first start.
    pub fn token(&self, name: &str) -> String {
        fs::read_to_string(self.tokens.join(format!("{name}.token"))).unwrap().trim().to_owned()
    }

    /// Good until the next restart, like [`caller`](Self::caller).
    pub fn admin(&self) -> Api {
        self.caller(&self.token("admin"))
    }

    pub fn caller(&self, token: &str) -> Api {
        Api::new(&self.url, Some(token))
    }

    /// The command line, as the administrator.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = haltgate();
        command.env("HALTGATE_URL", &self.url).env("HALTGATE_TOKEN", self.token("admin"));
        command.args(arguments);
        command
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> Finished {
        run(&mut self.command(arguments))
    }

    /// A link for some gates to use, which can fail while others' do not.
    pub fn link(&self) -> Proxy {
        Proxy::to(Some(self.front.address())).unwrap()
    }

    pub fn config(&self, name: &str) -> Config {
        let mut config = Config::new(self.front.url(), self.token("gate"));
        config.name = name.to_owned();
        config.timeout = TIMEOUT;
        config
    }

    pub fn config_over(&self, link: &Proxy, name: &str) -> Config {
        let mut config = self.config(name);
        config.url = link.url();
        config
    }

    /// One that reads that token from the file `NAME.token`.
    pub fn config_with_token_file(&self, name: &str, token: &str) -> Config {
        let file = self.path(&format!("{name}.token"));
        fs::write(&file, token).unwrap();
        let mut config = Config::with_token_file(self.front.url(), file).unwrap();
        (config.name, config.timeout) = (name.to_owned(), TIMEOUT);
        config
    }

    /// A gate in this process.
    pub fn gate(&self, name: &str) -> Gate {
        Gate::connect(self.config(name)).unwrap()
    }

    /// A gate in a process of its own.
    pub fn worker(&self, name: &str) -> Worker {
        Worker::start(&mut Worker::command(&self.config(name)))
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("the control plane's log:\n{}", self.log());
        }
    }
}
