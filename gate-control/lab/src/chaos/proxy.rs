//! A loopback TCP proxy that can lose, delay or cut what passes through it.
//!
//! A fault is in force when its call returns: bytes that are sent later cannot get through.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

/// Reads that one direction holds back while it delays.
const HELD_READS: usize = 4096;

/// Dropping it closes its port and every connection.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    state: watch::Sender<State>,
    _runtime: Runtime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a client to the target.
    Up,
    Down,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    target: Option<SocketAddr>,
    /// For each direction, odd while it loses. A stream with a hole in it is of no use, so a
    /// connection forwards only within the era in which it was made.
    eras: [u64; 2],
    delays: [Duration; 2],
    severings: u64,
}

impl Proxy {
    /// With no target, connections are closed at once.
    pub fn to(target: Option<SocketAddr>) -> io::Result<Self> {
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let _context = runtime.enter();
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let (address, state) = (socket.local_addr()?, State { target, ..State::default() });
        let state = watch::Sender::new(state);
        runtime.spawn(accept(socket.listen(1024)?, state.subscribe()));
        Ok(Self { address, state, _runtime: runtime })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Applies to new connections.
    pub fn retarget(&self, target: Option<SocketAddr>) {
        self.state.send_modify(|state| state.target = target);
    }

    /// From now on, takes all bytes in that direction, passes none on, and closes nothing.
    pub fn lose(&self, direction: Direction) {
        self.state.send_modify(|state| state.eras[direction as usize] |= 1);
    }

    /// Loses both directions.
    pub fn swallow(&self) {
        self.lose(Direction::Up);
        self.lose(Direction::Down);
    }

    /// What is being held back still arrives, whatever fault follows.
    pub fn delay(&self, direction: Direction, delay: Duration) {
        self.state.send_modify(|state| state.delays[direction as usize] = delay);
    }

    /// Closes every connection.
    pub fn sever(&self) {
        self.state.send_modify(|state| state.severings += 1);
    }

    /// Ends losses and delays. Connections that were losing stay dead, and open.
    pub fn heal(&self) {
        self.state.send_modify(|state| {
            state.eras = state.eras.map(|era| era.next_multiple_of(2));
            state.delays = Default::default();
        });
    }
}

async fn accept(listener: TcpListener, state: watch::Receiver<State>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => _ = tokio::spawn(connect(client, state.clone())),
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn connect(mut client: TcpStream, state: watch::Receiver<State>) -> io::Result<()> {
    let start = *state.borrow();
    let mut server = TcpStream::connect(start.target.ok_or(io::ErrorKind::NotConnected)?).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let delay_in = |direction: Direction| {
        let (index, state) = (direction as usize, &state);
        move || {
            let now = state.borrow();
            let forwards = start.eras[index].is_multiple_of(2)
                && (now.eras[index], now.severings) == (start.eras[index], start.severings);
            forwards.then(|| now.delays[index])
        }
    };
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let up = pump(from_client, to_server, delay_in(Direction::Up));
    let down = pump(from_server, to_client, delay_in(Direction::Down));
    let mut changes = state.clone();
    tokio::select! {
        _ = async { tokio::join!(up, down) } => {}
        _ = changes.wait_for(|now| now.severings != start.severings) => {}
    }
    Ok(())
}

/// `delay` is asked after each read, and gives `None` for what is to be lost.
async fn pump(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, delay: impl Fn() -> Option<Duration>) {
    let (hold, mut held) = mpsc::channel(HELD_READS);
    let read = async move {
        let mut buffer = [0; 16 << 10];
        loop {
            let length = from.read(&mut buffer).await.unwrap_or(0);
            if let Some(delay) = delay() {
                _ = hold.send((Instant::now() + delay, buffer[..length].to_vec())).await;
            }
            if length == 0 {
                break;
            }
        }
    };
    let write = async {
        while let Some((due, bytes)) = held.recv().await {
            // A timer would round even no delay up to a millisecond.
            if due > Instant::now() {
                sleep_until(due).await;
            }
            _ = if bytes.is_empty() { to.shutdown().await } else { to.write_all(&bytes).await };
        }
    };
    tokio::join!(read, write);
}
