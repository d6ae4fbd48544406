//! The floor for any control plane: a process that copies bytes from one socket to another.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;

use lab::bench::{Slot, Timing};

use super::listeners::{self, Listeners, Order, Source};
use super::{Listener, MESSAGE_BYTES, Peer, Sender, connect};
use crate::ALONE;

pub struct Relay;

impl Relay {
    pub fn peer() -> io::Result<Peer> {
        let relay = listeners::spawn()?;
        let address = relay.ask(&Order::Relay)?;
        let listeners = Listeners::start(&Source::Relay(address), ALONE)?;
        Ok(Peer::new(|| connect(address), listeners)?.keeping(relay))
    }
}

/// The first to connect hears what all the later ones send.
pub(super) fn serve() -> io::Result<SocketAddr> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let address = port.local_addr()?;
    thread::spawn(move || -> io::Result<()> {
        let (listener, _) = port.accept()?;
        listener.set_nodelay(true)?;
        for sender in port.incoming() {
            let (mut sender, mut listener) = (sender?, listener.try_clone()?);
            thread::spawn(move || -> io::Result<()> {
                loop {
                    listener.write_all(&sender.receive()?)?;
                }
            });
        }
        Ok(())
    });
    Ok(address)
}

impl Sender for TcpStream {
    fn send(&mut self, message: &str, slot: Slot) -> io::Result<Timing> {
        Ok(slot.time(|| self.write_all(message.as_bytes()))?.0)
    }
}

impl Listener for TcpStream {
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut message = vec![0; MESSAGE_BYTES];
        self.read_exact(&mut message).map(|()| message)
    }
}
