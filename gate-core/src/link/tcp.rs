//! Finds the address of a name that accepts a connection, as RFC 8305 does.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// How long an address is tried alone. A dead one then costs a running lease only this much.
const HEAD_START: Duration = Duration::from_millis(100);
/// For each address. Starting afresh finds a healed network sooner than TCP's own back-off would.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Tries the addresses in order, each beside those that have yet to answer, and takes the first
/// that does. Failing all, it gives the last failure.
pub(super) async fn connect_to_any(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut addresses = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::other("the name has no address");
    loop {
        if let Some(address) = addresses.next() {
            attempts.spawn(connect(address));
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt {
                Some(Ok(Ok(stream))) => return Ok(stream),
                Some(Ok(Err(error))) => failure = error,
                Some(Err(error)) => failure = error.into(),
                None => return Err(failure),
            },
            () = sleep(HEAD_START), if addresses.len() > 0 => {}
        }
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("{address} does not answer"));
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.map_err(silent)??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use std::any::Any;
    use std::time::Instant;

    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    fn bound() -> (TcpSocket, SocketAddr) {
        let socket = TcpSocket::new_v4().expect("a socket");
        socket.bind(([127, 0, 0, 1], 0).into()).expect("a port");
        let address = socket.local_addr().expect("an address");
        (socket, address)
    }

    /// A listener whose accept queue is full drops new connections' packets.
    async fn dropping() -> (impl Any, SocketAddr) {
        let (socket, address) = bound();
        let (listener, mut queued) = (socket.listen(1).expect("a listener"), Vec::new());
        while let Ok(stream) = timeout(HEAD_START, TcpStream::connect(address)).await {
            queued.push(stream.expect("a connection"));
        }
        ((listener, queued), address)
    }

    #[tokio::test]
    async fn addresses_that_drop_or_refuse_are_passed_without_their_time_out() {
        let ((_full, dropping), (_closed, refusing)) = (dropping().await, bound());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (live, began) = (listener.local_addr().unwrap(), Instant::now());
        let stream = connect_to_any(vec![dropping, refusing, dropping, live]).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), live);
        assert!(began.elapsed() < CONNECT_TIMEOUT);
    }

    #[tokio::test]
    async fn address_that_drops_is_named() {
        let (_full, dropping) = dropping().await;
        let error = connect_to_any(vec![dropping]).await.unwrap_err();
        assert_eq!(error.to_string(), format!("{dropping} does not answer"));
    }
}
