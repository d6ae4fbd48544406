//! A real etcd with its default durability, over gRPC. Each client has a runtime on its own thread,
//! as a gate's link has, so nothing passes between threads.
//!
//! The few fields that are used are declared here, so that building needs no `protoc`.

use std::collections::VecDeque;
use std::io;

use lab::bench::{Slot, Timing};
use lab::chaos::Cluster;
use prost::Message;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_stream::StreamExt;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use super::listeners::{Listeners, Source};
use super::{Listener, Peer, Sender, needs};
use crate::ALONE;

const PROGRAM: &str = "etcd";
const KEY: &[u8] = b"/peer/stops";

pub struct Etcd {
    pub urls: Vec<String>,
    _cluster: Cluster,
    _folder: TempDir,
}

impl Etcd {
    pub fn start(members: usize) -> io::Result<Self> {
        let program = Cluster::find_program().ok_or_else(|| io::ErrorKind::NotFound.into());
        let (program, folder) = (program.map_err(needs(PROGRAM))?, tempfile::tempdir()?);
        let cluster = Cluster::start(&program, folder.path(), members)?;
        Ok(Self { urls: cluster.urls(), _cluster: cluster, _folder: folder })
    }

    /// Puts go to the first member, and the watcher is on the last.
    pub fn peer(self) -> io::Result<Peer> {
        let urls = &self.urls;
        let listeners = Listeners::start(&Source::Etcd(urls[urls.len() - 1].clone()), ALONE)?;
        Ok(Peer::new(|| Client::open(&urls[0]), listeners)?.keeping(self))
    }
}

struct Client {
    grpc: Grpc<Channel>,
    runtime: Runtime,
}

impl Client {
    fn open(url: &str) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let endpoint = Endpoint::from_shared(url.to_owned()).map_err(io::Error::other)?;
        let channel = runtime.block_on(endpoint.connect()).map_err(io::Error::other)?;
        Ok(Self { grpc: Grpc::new(channel), runtime })
    }
}

impl Sender for Client {
    fn send(&mut self, message: &str, slot: Slot) -> io::Result<Timing> {
        let Self { grpc, runtime } = self;
        let request = Request::new(Put { key: KEY.to_vec(), value: message.into() });
        let path = PathAndQuery::from_static("/etcdserverpb.KV/Put");
        runtime.block_on(grpc.ready()).map_err(io::Error::other)?;
        let put = grpc.unary::<_, (), _>(request, path, ProstCodec::default());
        Ok(slot.time(|| runtime.block_on(put).map_err(io::Error::other))?.0)
    }
}

pub(super) struct Watcher {
    responses: Streaming<WatchResponse>,
    events: VecDeque<Event>,
    client: Client,
}

impl Watcher {
    pub(super) fn open(url: &str) -> io::Result<Self> {
        let mut client = Client::open(url)?;
        let create = WatchRequest { create: Some(WatchCreate { key: KEY.to_vec() }) };
        let requests = Request::new(tokio_stream::once(create).chain(tokio_stream::pending()));
        let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
        let Client { grpc, runtime } = &mut client;
        runtime.block_on(grpc.ready()).map_err(io::Error::other)?;
        let responses = runtime.block_on(grpc.streaming(requests, path, ProstCodec::default()));
        let responses = responses.map_err(io::Error::other)?.into_inner();
        let mut watcher = Self { responses, events: VecDeque::new(), client };
        // The first response says that the watch is in place.
        watcher.read()?;
        Ok(watcher)
    }

    fn read(&mut self) -> io::Result<()> {
        let response = self.client.runtime.block_on(self.responses.message());
        let response = response.map_err(io::Error::other)?.ok_or(io::ErrorKind::UnexpectedEof)?;
        self.events.extend(response.events);
        Ok(())
    }
}

impl Listener for Watcher {
    fn receive(&mut self) -> io::Result<Vec<u8>> {
        loop {
            match self.events.pop_front() {
                Some(event) => return Ok(event.pair.unwrap_or_default().value),
                None => self.read()?,
            }
        }
    }
}

#[derive(Message)]
struct Put {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct WatchRequest {
    #[prost(message, tag = "1")]
    create: Option<WatchCreate>,
}

#[derive(Message)]
struct WatchCreate {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(message, repeated, tag = "11")]
    events: Vec<Event>,
}

#[derive(Message)]
struct Event {
    #[prost(message, tag = "2")]
    pair: Option<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes, tag = "5")]
    value: Vec<u8>,
}
