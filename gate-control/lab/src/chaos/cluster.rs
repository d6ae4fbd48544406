//! An etcd cluster of our own on loopback, whose members can be killed, frozen and restarted.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use super::{Process, TIMEOUT};

const POLL_PERIOD: Duration = Duration::from_millis(20);
/// A frozen member accepts connections, and then says nothing.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

/// Its members are killed on drop and, on Linux, when the thread that started them ends.
#[derive(Debug)]
pub struct Cluster {
    program: PathBuf,
    folder: PathBuf,
    /// For every member.
    options: Vec<OsString>,
    members: Vec<Member>,
}

#[derive(Debug)]
struct Member {
    clients: SocketAddr,
    peers: SocketAddr,
    /// Plain HTTP, whatever clients must use.
    metrics: SocketAddr,
    process: Option<Process>,
    is_frozen: bool,
}

impl Cluster {
    /// The `etcd` that `HALTGATE_ETCD_BINARY` names, or else the one on the `PATH`.
    pub fn find_program() -> Option<PathBuf> {
        let on_path = || {
            let folders = env::var_os("PATH")?;
            env::split_paths(&folders).map(|folder| folder.join("etcd")).find(|it| it.is_file())
        };
        env::var_os("HALTGATE_ETCD_BINARY").map(PathBuf::from).or_else(on_path)
    }

    /// Starts that many members with etcd's default timing, keeping their data and logs in
    /// `folder`. Returns once they have a leader.
    pub fn start(program: &Path, folder: &Path, size: usize) -> io::Result<Self> {
        Self::start_with(program, folder, size, [""; 0])
    }

    /// Passes `options` to each member. With `--cert-file`, clients must use TLS.
    pub fn start_with(
        program: &Path,
        folder: &Path,
        size: usize,
        options: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let mut cluster = Self {
            program: program.to_owned(),
            folder: folder.to_owned(),
            options: options.into_iter().map(|option| option.as_ref().to_owned()).collect(),
            members: Member::allot(size)?,
        };
        (0..size).try_for_each(|index| cluster.launch(index))?;
        cluster.await_leader().map(|()| cluster)
    }

    /// Each member's client URL, in order.
    pub fn urls(&self) -> Vec<String> {
        let is_tls = self.options.iter().any(|it| it.to_string_lossy().starts_with("--cert-file"));
        let scheme = if is_tls { "https" } else { "http" };
        self.addresses().iter().map(|address| format!("{scheme}://{address}")).collect()
    }

    /// Where each member listens for clients, to put a proxy in front of it.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.members.iter().map(|member| member.clients).collect()
    }

    /// Of the members that have been started and not killed.
    pub fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.members.iter().filter_map(|member| member.process.as_ref().map(Process::id))
    }

    /// What one member's database holds, without the room that compaction has freed.
    pub fn bytes_in_use(&mut self) -> io::Result<u64> {
        let name = "etcd_mvcc_db_total_size_in_use_in_bytes";
        let bytes = self.wait("did not tell its size", |members| members.first()?.metric(name))?;
        // A size is whole and not negative, though the format makes it a float.
        #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
        Ok(bytes as u64)
    }

    /// SIGKILL. Returns once it is dead.
    pub fn kill(&mut self, index: usize) {
        (self.members[index].process, self.members[index].is_frozen) = (None, false);
    }

    pub fn freeze(&mut self, index: usize) -> io::Result<()> {
        self.members[index].process()?.freeze()?;
        self.members[index].is_frozen = true;
        Ok(())
    }

    pub fn thaw(&mut self, index: usize) -> io::Result<()> {
        self.members[index].is_frozen = false;
        self.members[index].process()?.thaw()
    }

    /// Starts a member again on its ports and data, killing it first if need be. It does not wait,
    /// since there may be no quorum yet: see [`Self::await_leader`].
    pub fn restart(&mut self, index: usize) -> io::Result<()> {
        self.kill(index);
        self.launch(index)
    }

    /// Waits until a running member says that it leads.
    pub fn leader(&mut self) -> io::Result<usize> {
        self.wait("elected no leader", |members| {
            members.iter().position(|it| it.is_running() && it.says("etcd_server_is_leader"))
        })
    }

    /// Waits until every running member has a leader.
    pub fn await_leader(&mut self) -> io::Result<()> {
        self.wait("found no leader", |members| {
            let mut running = members.iter().filter(|member| member.is_running());
            running.all(|member| member.says("etcd_server_has_leader")).then_some(())
        })
    }

    fn wait<T>(&mut self, failure: &str, find: impl Fn(&[Member]) -> Option<T>) -> io::Result<T> {
        let began = Instant::now();
        while began.elapsed() < TIMEOUT {
            if let Some(found) = find(&self.members) {
                return Ok(found);
            }
            for index in 0..self.members.len() {
                if let Some(process) = &mut self.members[index].process
                    && process.exit_status()?.is_some()
                {
                    let log = fs::read_to_string(self.log(index))?;
                    let cause = log.lines().next_back().unwrap_or_default();
                    return Err(io::Error::other(format!("etcd ended by itself: {cause}")));
                }
            }
            thread::sleep(POLL_PERIOD);
        }
        Err(io::Error::other(format!("etcd {failure}")))
    }

    fn launch(&mut self, index: usize) -> io::Result<()> {
        let peer = |(index, member): (usize, &Member)| format!("m{index}=http://{}", member.peers);
        let all = self.members.iter().enumerate().map(peer).collect::<Vec<_>>().join(",");
        let (url, Member { peers, metrics, .. }) = (&self.urls()[index], &self.members[index]);
        let mut etcd = Command::new(&self.program);
        // etcd 3.4 refuses to run on Arm unless it is told to.
        etcd.env_clear().env("ETCD_UNSUPPORTED_ARCH", "arm64");
        etcd.stderr(File::create(self.log(index))?);
        etcd.arg("--data-dir").arg(self.folder.join(format!("m{index}")));
        etcd.args([
            format!("--name=m{index}"),
            format!("--initial-cluster={all}"),
            format!("--listen-client-urls={url}"),
            format!("--advertise-client-urls={url}"),
            format!("--listen-peer-urls=http://{peers}"),
            format!("--initial-advertise-peer-urls=http://{peers}"),
            format!("--listen-metrics-urls=http://{metrics}"),
            // The default from 3.5 on. Without it, a member that comes back deposes the leader.
            "--pre-vote=true".to_owned(),
        ]);
        self.members[index].process = Some(Process::spawn(etcd.args(&self.options))?);
        Ok(())
    }

    fn log(&self, index: usize) -> PathBuf {
        self.folder.join(format!("m{index}.log"))
    }
}

impl Member {
    /// Members must know each other's ports beforehand, and keep them over a restart. So these lie
    /// below the range from which the system hands out ports, where nothing takes them by chance.
    fn allot(size: usize) -> io::Result<Vec<Self>> {
        let first = u16::from_be_bytes(model::secret::random()?);
        let ports = (0..20_000).map(|step| 12_000 + (first % 20_000 + step) % 20_000);
        let mut free = ports.filter_map(|port| {
            TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?.local_addr().ok()
        });
        let mut next = || free.next().ok_or(io::ErrorKind::AddrInUse);
        let member = |_| {
            let (clients, peers, metrics) = (next()?, next()?, next()?);
            Ok(Self { clients, peers, metrics, process: None, is_frozen: false })
        };
        (0..size).map(member).collect()
    }

    fn process(&mut self) -> io::Result<&mut Process> {
        self.process.as_mut().ok_or_else(|| io::Error::other("that etcd member is not running"))
    }

    fn is_running(&self) -> bool {
        self.process.is_some() && !self.is_frozen
    }

    /// Whether that metric is 1.
    fn says(&self, name: &str) -> bool {
        self.metric(name) == Some(1.0)
    }

    fn metric(&self, name: &str) -> Option<f64> {
        let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(PROBE_TIMEOUT));
        let agent = config.build().new_agent();
        let response = agent.get(format!("http://{}/metrics", self.metrics)).call();
        let metrics = response.and_then(|mut response| response.body_mut().read_to_string());
        metrics
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }
}
