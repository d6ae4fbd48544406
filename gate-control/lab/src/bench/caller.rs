//! One kept connection that sends stops.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use client::Client;
use model::api::{Action, ActionRequest, ErrorBody, IDEMPOTENCY_KEY, Receipt};

use super::{Access, Slot, TIMEOUT, Timing};

pub(super) enum Caller {
    /// Adds next to nothing to what is measured: a request is one write of ready bytes.
    Bare(Bare),
    /// For TLS, proxies and lists of replicas.
    Client(Client),
}

pub(super) struct Bare {
    address: SocketAddr,
    token: String,
    stream: BufReader<TcpStream>,
}

impl Caller {
    pub(super) fn new(access: &Access) -> io::Result<Self> {
        let Some(address) = access.direct else { return access.client().map(Self::Client) };
        let token = access.operator.token.clone();
        Ok(Self::Bare(Bare { address, token, stream: connect(address)? }))
    }

    /// Makes sure of the connection, which the control plane closes if it is left idle.
    pub(super) fn warm_up(&mut self) -> io::Result<()> {
        match self {
            Self::Client(client) => client.whoami().map(drop).map_err(io::Error::other),
            Self::Bare(bare) => {
                let request = bare.request("GET /v1/whoami", "");
                if bare.exchange(&request).is_err() {
                    bare.stream = connect(bare.address)?;
                    bare.exchange(&request)?;
                }
                Ok(())
            }
        }
    }

    pub(super) fn stop(
        &mut self,
        name: &str,
        action: Action,
        slot: Slot,
    ) -> io::Result<(Timing, Receipt)> {
        match self {
            Self::Client(client) => slot.time(|| {
                client.act(name, action, &ActionRequest::default()).map_err(io::Error::other)
            }),
            Self::Bare(bare) => {
                // Every real client sends a key, and the control plane has to record it.
                let key = format!(
                    "{IDEMPOTENCY_KEY}: {:032x}\r\n",
                    getrandom::u64().map_err(io::Error::other)?
                );
                let request =
                    bare.request(&format!("POST /v1/grants/{name}/{}", action.as_str()), &key);
                let (timing, body) = slot.time(|| bare.exchange(&request))?;
                Ok((timing, serde_json::from_slice(&body)?))
            }
        }
    }
}

impl Bare {
    fn request(&self, route: &str, headers: &str) -> String {
        let Self { address, token, .. } = self;
        format!(
            "{route} HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n\
             content-length: 0\r\n{headers}\r\n"
        )
    }

    /// Reads no more of HTTP than our own server writes: every answer states its length.
    fn exchange(&mut self, request: &str) -> io::Result<Vec<u8>> {
        self.stream.get_mut().write_all(request.as_bytes())?;
        let mut head = String::with_capacity(256);
        while !head.ends_with("\r\n\r\n") {
            if self.stream.read_line(&mut head)? == 0 {
                return Err(io::Error::other("the control plane closed the connection"));
            }
        }
        let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        self.stream.read_exact(&mut body)?;
        if !head.starts_with("HTTP/1.1 2") {
            return Err(io::Error::other(serde_json::from_slice::<ErrorBody>(&body)?.error));
        }
        Ok(body)
    }
}

fn connect(address: SocketAddr) -> io::Result<BufReader<TcpStream>> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(BufReader::new(stream))
}
