//! A loopback TCP proxy that can change its target, or become a black hole.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    target: Mutex<Option<SocketAddr>>,
    /// Odd while swallowing. A connection forwards only within the era in which it was made.
    era: AtomicU64,
    /// Keeps every socket open, whatever its peer does, until the proxy is dropped.
    sockets: Mutex<Vec<Arc<TcpStream>>>,
}

impl Proxy {
    /// With no target, connections are closed at once.
    pub fn to(target: Option<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let shared = Arc::new(Shared { target: Mutex::new(target), ..Shared::default() });
        let weak = Arc::downgrade(&shared);
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept()
                && let Some(shared) = weak.upgrade()
            {
                connect(&shared, client);
            }
        });
        Self { address, shared }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn retarget(&self, target: Option<SocketAddr>) {
        *self.shared.target.lock().unwrap() = target;
    }

    /// From now on, takes all bytes, passes none on, and closes nothing.
    pub fn swallow(&self) {
        self.shared.era.fetch_or(1, SeqCst);
    }

    /// Serves new connections again. The old ones stay dead, and open.
    pub fn heal(&self) {
        assert_eq!(self.shared.era.fetch_add(1, SeqCst) % 2, 1);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.retarget(None);
        for socket in std::mem::take(&mut self.shared).sockets.lock().unwrap().iter() {
            _ = socket.shutdown(Shutdown::Both);
        }
        // Wakes the accepting thread, which finds the proxy gone.
        _ = TcpStream::connect(self.address);
    }
}

fn connect(shared: &Arc<Shared>, client: TcpStream) {
    let era = shared.era.load(SeqCst);
    let client = Arc::new(client);
    if era % 2 == 1 {
        return shared.sockets.lock().unwrap().push(client);
    }
    let target = shared.target.lock().unwrap();
    let Some(Ok(server)) = target.map(TcpStream::connect) else { return };
    let server = Arc::new(server);
    for (from, to) in [(Arc::clone(&client), Arc::clone(&server)), (server, client)] {
        _ = to.set_nodelay(true);
        shared.sockets.lock().unwrap().push(Arc::clone(&from));
        let shared = Arc::downgrade(shared);
        thread::spawn(move || pump(&shared, era, &from, &to));
    }
}

fn pump(shared: &Weak<Shared>, era: u64, mut from: &TcpStream, mut to: &TcpStream) {
    let forwards = || shared.upgrade().is_some_and(|shared| shared.era.load(SeqCst) == era);
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if forwards() && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    if forwards() {
        _ = to.shutdown(Shutdown::Both);
    }
}
