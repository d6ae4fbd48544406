//! MCP over a pair of pipes: one message on each line.

use std::io::{self, Read, Write};
use std::iter;

use bytes::BytesMut;
use model::limits::AGENT_MESSAGE_BYTES;
use parking_lot::Mutex;
use rmcp::transport::async_rw::{JsonRpcMessageCodec, JsonRpcMessageCodecError};
use tokio_util::codec::Decoder;

use super::{Inlet, Message, Outlet};

pub(super) fn outlet(pipe: impl Write + Send + 'static) -> Outlet {
    let pipe = Mutex::new(pipe);
    Box::new(move |Message(message)| {
        let (line, mut pipe) = (format!("{message}\n"), pipe.lock());
        let _ = pipe.write_all(line.as_bytes()).and_then(|()| pipe.flush());
    })
}

pub(super) fn inlet(mut pipe: impl Read + Send + 'static) -> Inlet {
    let mut codec = JsonRpcMessageCodec::new_with_max_length(AGENT_MESSAGE_BYTES.count());
    let (mut unread, mut block) = (BytesMut::new(), vec![0; 64 << 10]);
    Box::new(iter::from_fn(move || {
        loop {
            match codec.decode(&mut unread) {
                Ok(Some(message)) => return Some(Ok(Message(message))),
                // Servers print their logs here by mistake, and clients pass over them.
                Err(JsonRpcMessageCodecError::Serde(_)) => {}
                Err(_) => {
                    return Some(Err(io::Error::other(AGENT_MESSAGE_BYTES.exceeded("a message"))));
                }
                Ok(None) => match pipe.read(&mut block) {
                    Ok(0) => return None,
                    Ok(length) => unread.extend_from_slice(&block[..length]),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Some(Err(error)),
                },
            }
        }
    }))
}
