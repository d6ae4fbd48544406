//! A real Valkey with persistence off, and the leanest client that it could have.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use lab::bench::{Layout, Slot, Timing};
use lab::chaos::Process;

use super::listeners::{Listeners, Source};
use super::{Listener, Peer, Sender, connect, needs};

const PROGRAM: &str = "valkey-server";
const CHANNEL: &str = "stops";

pub struct Valkey {
    address: SocketAddr,
    _process: Process,
}

impl Valkey {
    pub fn start() -> io::Result<Self> {
        // It cannot choose a port itself. If this one is taken meanwhile, it exits.
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut command = Command::new(PROGRAM);
        command.args(["--bind", "127.0.0.1", "--save", "", "--dbfilename", "none.rdb", "--port"]);
        let process = Process::spawn(command.arg(address.port().to_string()));
        let process = process.map_err(needs(PROGRAM))?;
        while let Some(line) = process.read_line(Duration::from_secs(30))? {
            if line.contains("Ready to accept connections") {
                return Ok(Self { address, _process: process });
            }
        }
        Err(io::Error::other("Valkey ended before it was ready"))
    }

    pub fn connect(&self) -> io::Result<Connection> {
        Connection::open(self.address)
    }

    pub fn peer(self, subscribers: Layout) -> io::Result<Peer> {
        let listeners = Listeners::start(&Source::Valkey(self.address), subscribers)?;
        Ok(Peer::new(|| self.connect(), listeners)?.keeping(self))
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    fn open(address: SocketAddr) -> io::Result<Self> {
        Ok(Self(BufReader::new(connect(address)?)))
    }

    pub(super) fn subscribed(address: SocketAddr) -> io::Result<Self> {
        let mut connection = Self::open(address)?;
        connection.exchange(&encode(&["SUBSCRIBE", CHANNEL]))?;
        Ok(connection)
    }

    pub fn set(&mut self, key: &str, value: &str) -> io::Result<()> {
        self.exchange(&encode(&["SET", key, value]))
    }

    pub fn getter(&mut self, key: &str) -> impl FnMut() -> io::Result<()> {
        let request = encode(&["GET", key]);
        move || self.exchange(&request)
    }

    fn exchange(&mut self, request: &str) -> io::Result<()> {
        self.0.get_mut().write_all(request.as_bytes())?;
        self.receive().map(drop)
    }
}

impl Sender for Connection {
    fn send(&mut self, message: &str, slot: Slot) -> io::Result<Timing> {
        let request = encode(&["PUBLISH", CHANNEL, message]);
        Ok(slot.time(|| self.exchange(&request))?.0)
    }
}

impl Listener for Connection {
    /// One RESP value. Of an array it returns the last item, which for a message is its text.
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let unexpected = || io::Error::other(format!("Valkey answered {line:?}"));
        let (kind, rest) = line.trim_end().split_at_checked(1).ok_or_else(unexpected)?;
        match (kind, rest.parse::<usize>()) {
            ("+" | ":", _) => Ok(Vec::new()),
            ("*", Ok(items)) => (0..items).try_fold(Vec::new(), |_, _| self.receive()),
            ("$", Ok(length)) => {
                let mut text = vec![0; length + "\r\n".len()];
                self.0.read_exact(&mut text)?;
                text.truncate(length);
                Ok(text)
            }
            _ => Err(unexpected()),
        }
    }
}

fn encode(words: &[&str]) -> String {
    let items = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*{}\r\n{}", words.len(), items.collect::<String>())
}
