//! Clients that speak the protocols by hand, so that they can be slow, greedy or wrong.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use gate_core::Config;
use gate_core::protocol::wire::{Confirm, Down, Heartbeat, Hello, Up, down, up};
use gate_core::protocol::{VERSION, follow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};

use super::{Answer, TIMEOUT};

/// A bare connection.
#[derive(Debug)]
pub struct Socket(pub TcpStream);

impl Socket {
    #[track_caller]
    pub fn send(url: &str, bytes: impl AsRef<[u8]>) -> Self {
        Self::try_send(url, bytes).unwrap()
    }

    pub fn try_send(url: &str, bytes: impl AsRef<[u8]>) -> io::Result<Self> {
        let mut stream = TcpStream::connect(url.split_once("://").unwrap().1)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(bytes.as_ref())?;
        Ok(Self(stream))
    }

    /// All that arrives before the other end closes, which it must.
    #[track_caller]
    pub fn rest(mut self) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset, "it was never closed");
        }
        String::from_utf8_lossy(&bytes).into()
    }

    #[track_caller]
    pub fn answer(self) -> Option<Answer> {
        let text = self.rest();
        let (head, body) = text.split_once("\r\n\r\n")?;
        Some(Answer { status: head.split(' ').nth(1)?.parse().unwrap(), text: body.to_owned() })
    }

    /// Whether bytes, or the end, have arrived.
    pub fn is_readable(&self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        let peeked = self.0.peek(&mut [0]);
        self.0.set_nonblocking(false).unwrap();
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

/// An HTTP/1 request, after whose answer the connection is closed. `line` is like `GET /healthz`.
pub fn request(line: &str, token: &str, body: &str) -> String {
    format!(
        "{line} HTTP/1.1\r\nhost: test\r\nconnection: close\r\nauthorization: Bearer {token}\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn allow_many_sockets() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

/// A gate's stream, with no gate behind it.
#[derive(Debug)]
pub struct Stream {
    pub up: mpsc::Sender<Up>,
    pub down: Streaming<Down>,
}

impl Stream {
    pub async fn connect(config: &Config) -> Channel {
        Endpoint::from_shared(config.url.clone()).unwrap().connect().await.unwrap()
    }

    pub async fn open(config: &Config) -> Self {
        Self::open_on(Self::connect(config).await, config, true).await.unwrap()
    }

    pub async fn open_on(channel: Channel, config: &Config, greets: bool) -> Result<Self, Status> {
        let (up, queue) = mpsc::channel(16);
        if greets {
            let (name, secret) = (config.name.clone(), config.name.clone().into_bytes());
            let hello = Hello { protocol: VERSION, secret, name, ..Hello::default() };
            up.try_send(Up { kind: Some(up::Kind::Hello(hello)) }).unwrap();
        }
        let mut request = Request::new(ReceiverStream::new(queue));
        let authorization = format!("Bearer {}", config.token).parse().unwrap();
        request.metadata_mut().insert("authorization", authorization);
        Ok(Self { up, down: follow(channel, request).await? })
    }

    /// Behaves until it has its first lease.
    pub async fn enrol(mut self) -> Self {
        self.send(up::Kind::Heartbeat(Heartbeat { nonce: 1 })).await;
        loop {
            match self.down.message().await.unwrap().unwrap().kind.unwrap() {
                down::Kind::Welcome(_) | down::Kind::Hold(_) => {}
                down::Kind::Update(update) => {
                    let revision = update.to.map_or(0, |to| to.revision);
                    self.send(up::Kind::Confirm(Confirm { revision })).await;
                }
                down::Kind::Lease(_) => return self,
            }
        }
    }

    /// Whether the stream is still open.
    pub async fn send(&self, kind: up::Kind) -> bool {
        self.up.send(Up { kind: Some(kind) }).await.is_ok()
    }

    /// Why the control plane ends it.
    pub async fn ending(mut self) -> Status {
        let ended = async {
            loop {
                match self.down.message().await {
                    Ok(message) => assert!(message.is_some(), "it ended without a reason"),
                    Err(status) => return status,
                }
            }
        };
        tokio::time::timeout(TIMEOUT, ended).await.unwrap()
    }
}
