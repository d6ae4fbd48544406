//! Passes holds straight to the other replicas, in a datagram each, since the way through etcd is as
//! slow as the commit.
//!
//! A replica publishes its address and a key through the store, and takes only datagrams that are
//! signed with that key. One that is lost, as to a firewall, costs only time.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use axum::http::Uri;
use driver::{EarlyHolds, PeerLink};
use gate_protocol::{Instant, wire};
use hmac::{Hmac, KeyInit, Mac};
use prost::Message;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

const SIGNATURE_BYTES: usize = 32;
const DATAGRAM_BYTES: usize = 128;

/// Random, for one run of one replica.
type Key = [u8; 32];

pub(super) struct Datagrams {
    socket: UdpSocket,
    own: Contact,
    sender: u64,
    peers: Mutex<Peers>,
}

#[derive(Serialize, Deserialize)]
struct Contact {
    address: SocketAddr,
    key: Key,
}

#[derive(Default)]
struct Peers {
    /// With when each is forgotten.
    addresses: HashMap<Key, (SocketAddr, Instant)>,
    sent: u64,
}

/// It follows its signature.
#[derive(Message)]
struct Datagram {
    #[prost(fixed64, tag = 1)]
    sender: u64,
    /// Grows with each, so that none counts twice.
    #[prost(uint64, tag = 2)]
    sequence: u64,
    #[prost(message, tag = 3)]
    hold: Option<wire::Hold>,
}

impl Datagrams {
    /// Opens the UDP port of the same number as `listen`. Call within the runtime that is to read it.
    pub(super) fn start(
        listen: SocketAddr,
        etcd_urls: &[String],
        early_holds: &Arc<EarlyHolds>,
    ) -> io::Result<()> {
        let socket = UdpSocket::bind(listen)?;
        socket.set_nonblocking(true)?;
        let incoming = tokio::net::UdpSocket::from_std(socket.try_clone()?)?;
        let mut own = Contact { address: reachable(listen, etcd_urls)?, key: Key::default() };
        getrandom::fill(&mut own.key).map_err(io::Error::other)?;
        let sender = getrandom::u64().map_err(io::Error::other)?;
        tokio::spawn(receive(incoming, own.key, Arc::clone(early_holds)));
        early_holds.link_to_peers(Arc::new(Self { socket, own, sender, peers: Mutex::default() }));
        Ok(())
    }

    /// Those that have lately been heard of.
    fn peers(&self) -> MutexGuard<'_, Peers> {
        let (mut peers, now) =
            (self.peers.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        peers.addresses.retain(|_, (_, until)| now < *until);
        peers
    }
}

impl PeerLink for Datagrams {
    fn contact(&self) -> String {
        serde_json::to_string(&self.own).unwrap_or_default()
    }

    fn meet(&self, contact: &str, time: Duration) {
        if let Ok(Contact { address, key }) = serde_json::from_str(contact) {
            self.peers().addresses.insert(key, (address, Instant::now() + time));
        }
    }

    fn pass_on(&self, hold: wire::Hold) {
        let peers = &mut *self.peers();
        peers.sent += 1;
        let body = Datagram { sender: self.sender, sequence: peers.sent, hold: Some(hold) };
        let body = body.encode_to_vec();
        for (key, (address, _)) in &peers.addresses {
            _ = self.socket.send_to(&sign(key, &body), address);
        }
    }
}

impl fmt::Debug for Datagrams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Datagrams").field("address", &self.own.address).finish_non_exhaustive()
    }
}

/// Lets each signed hold through once.
struct Screen {
    key: Key,
    /// The last sequence of each run of another replica.
    seen: HashMap<u64, u64>,
}

impl Screen {
    fn admit(&mut self, bytes: &[u8]) -> Option<wire::Hold> {
        let (signature, body) = bytes.split_at_checked(SIGNATURE_BYTES)?;
        mac(&self.key, body).verify_slice(signature).ok()?;
        let Datagram { sender, sequence, hold } = Datagram::decode(body).ok()?;
        let last = self.seen.entry(sender).or_default();
        (sequence > *last).then(|| *last = sequence).and(hold)
    }
}

async fn receive(socket: tokio::net::UdpSocket, key: Key, early_holds: Arc<EarlyHolds>) {
    let (mut screen, mut buffer) = (Screen { key, seen: HashMap::new() }, [0; DATAGRAM_BYTES]);
    loop {
        if let Ok(length) = socket.recv(&mut buffer).await
            && let Some(hold) = screen.admit(&buffer[..length])
        {
            early_holds.push_for_peer(hold, Instant::now());
        }
    }
}

fn sign(key: &Key, body: &[u8]) -> Vec<u8> {
    [&mac(key, body).finalize().into_bytes()[..], body].concat()
}

fn mac(key: &Key, body: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length").chain_update(body)
}

/// A wildcard stands for the address by which this machine reaches etcd. Finding it sends nothing.
fn reachable(listen: SocketAddr, etcd_urls: &[String]) -> io::Result<SocketAddr> {
    if !listen.ip().is_unspecified() {
        return Ok(listen);
    }
    let towards = |url: &String| {
        let (uri, probe) = (url.parse::<Uri>().ok()?, UdpSocket::bind((listen.ip(), 0)).ok()?);
        probe
            .connect((uri.host()?.trim_matches(['[', ']']), uri.port_u16().unwrap_or(443)))
            .ok()?;
        Some(SocketAddr::new(probe.local_addr().ok()?.ip().to_canonical(), listen.port()))
    };
    etcd_urls.iter().find_map(towards).ok_or_else(|| io::Error::other("no route to etcd"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_counts_once_and_only_with_its_signature() {
        let (key, hold) = ([7; 32], wire::Hold { operation: 1, grant: Some(2) });
        let body = |sequence| Datagram { sender: 3, sequence, hold: Some(hold) }.encode_to_vec();
        let mut screen = Screen { key, seen: HashMap::new() };
        let mut altered = sign(&key, &body(5));
        *altered.last_mut().unwrap() ^= 1;

        for forged in [sign(&[8; 32], &body(5)), altered, body(5), Vec::new()] {
            assert_eq!(screen.admit(&forged), None);
        }
        let admitted = [2, 2, 1, 3].map(|sequence| screen.admit(&sign(&key, &body(sequence))));
        assert_eq!(admitted, [Some(hold), None, None, Some(hold)]);
    }
}
