//! One kept HTTP connection that adds next to nothing to what is measured: a request is one write
//! of ready bytes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use model::api::{ErrorBody, IDEMPOTENCY_KEY};

use super::TIMEOUT;

/// It connects when it is first used, and again after it has broken.
pub(super) struct Connection {
    address: SocketAddr,
    token: String,
    stream: Option<BufReader<TcpStream>>,
}

impl Connection {
    pub(super) fn new(address: SocketAddr, token: &str) -> Self {
        Self { address, token: token.to_owned(), stream: None }
    }

    /// `route` is a method and a path, and `headers` are whole lines.
    pub(super) fn request(&self, route: &str, headers: &str, body: &str) -> String {
        let (Self { address, token, .. }, length) = (self, body.len());
        format!(
            "{route} HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {token}\r\n\
             content-length: {length}\r\n{headers}\r\n{body}"
        )
    }

    /// Reads no more of HTTP than our own server writes: every answer states its length.
    pub(super) fn exchange(&mut self, request: &str) -> io::Result<Vec<u8>> {
        let mut stream = self.stream.take().map_or_else(|| connect(self.address), Ok)?;
        stream.get_mut().write_all(request.as_bytes())?;
        let mut head = String::with_capacity(256);
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head)? == 0 {
                return Err(io::Error::other("the control plane closed the connection"));
            }
        }
        let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        stream.read_exact(&mut body)?;
        self.stream = Some(stream);
        if !head.starts_with("HTTP/1.1 2") {
            return Err(io::Error::other(serde_json::from_slice::<ErrorBody>(&body)?.error));
        }
        Ok(body)
    }
}

/// A header line with a new key. Our clients send one with each write, and it has to be recorded.
pub(super) fn idempotency_header() -> io::Result<String> {
    Ok(format!("{IDEMPOTENCY_KEY}: {:032x}\r\n", getrandom::u64().map_err(io::Error::other)?))
}

fn connect(address: SocketAddr) -> io::Result<BufReader<TcpStream>> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(BufReader::new(stream))
}
