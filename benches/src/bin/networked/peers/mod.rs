//! Other systems, timed as Haltgate is: the same schedule, kept connections, and listeners in
//! other processes that sleep on their sockets. Only etcd's time includes a client library.

mod etcd;
mod listeners;
mod relay;
mod valkey;

use std::any::Any;
use std::io;
use std::net::{SocketAddr, TcpStream};

use lab::bench::{LANES, Sample, Schedule, Slot, Timing};

pub use self::etcd::Etcd;
use self::listeners::Listeners;
pub use self::listeners::{SUBCOMMAND, serve};
pub use self::relay::Relay;
pub use self::valkey::Valkey;

/// About the size of the change that a gate is sent.
const MESSAGE_BYTES: usize = 64;

pub struct Peer {
    lanes: [Box<dyn Sender>; LANES],
    listeners: Listeners,
    /// Last, so that it outlives its clients.
    _server: Box<dyn Any>,
}

/// One kept connection.
trait Sender: Send {
    fn send(&mut self, message: &str, slot: Slot) -> io::Result<Timing>;
}

/// Blocks until the next message.
trait Listener: Send {
    fn receive(&mut self) -> io::Result<Vec<u8>>;
}

impl Peer {
    fn new<S: Sender + 'static>(
        connect: impl Fn() -> io::Result<S>,
        listeners: Listeners,
    ) -> io::Result<Self> {
        let lane = || connect().map(|sender| Box::new(sender) as Box<dyn Sender>);
        let lanes = [lane()?, lane()?, lane()?, lane()?];
        Ok(Self { lanes, listeners, _server: Box::new(()) })
    }

    fn keeping(self, server: impl Any) -> Self {
        Self { _server: Box::new(server), ..self }
    }

    pub fn round(&mut self, schedule: Schedule) -> io::Result<Vec<Sample>> {
        let timings = schedule.run(&mut self.lanes, |lane, slot| {
            lane.send(&format!("{:0MESSAGE_BYTES$}", slot.number), slot)
        })?;
        Sample::pair(&timings, &self.listeners.arrivals(schedule.calls)?)
    }
}

fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Says which program is missing, which the system's error does not.
fn needs(program: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("cannot run {program} from the PATH: {error}"))
}
