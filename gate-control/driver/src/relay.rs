//! One gate's way to the driver. Its heartbeats are answered on the way, and what the driver cannot take
//! yet waits here, so that the stream is still read while the store is stalled.

use std::sync::Arc;

use gate_protocol::wire::{Heartbeat, Up, up};
use plane::SessionId;
use tokio::runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::host::read_clocks;
use super::queues::Senders;
use super::renewals::Renewals;
use super::traffic::{GATE_BACKLOG, GATE_WINDOW, Traffic};

#[derive(Debug)]
pub struct Relay {
    renewals: Arc<Renewals>,
    session: SessionId,
    /// Bounded by `room`.
    backlog: mpsc::UnboundedSender<(Traffic, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

impl Relay {
    pub(super) fn spawn(
        runtime: &runtime::Handle,
        senders: Senders,
        renewals: Arc<Renewals>,
        session: SessionId,
    ) -> Self {
        let (backlog, mut waiting) = mpsc::unbounded_channel::<(Traffic, _)>();
        let window = Arc::new(Semaphore::new(GATE_WINDOW as usize));
        runtime.spawn(async move {
            while let Some((piece, _room)) = waiting.recv().await
                && let Ok(turn) = Arc::clone(&window).acquire_many_owned(piece.weight()).await
            {
                // If the driver has ended, it has dropped the downlink, which ends the stream.
                _ = senders.traffic.send(((session, piece), turn)).await;
            }
        });
        Self { renewals, session, backlog, room: Arc::new(Semaphore::new(GATE_BACKLOG as usize)) }
    }

    /// Waits while too much of what this gate has sent is still to be taken.
    pub async fn send(&self, traffic: Traffic) {
        if let Traffic::Message(Up { kind: Some(up::Kind::Heartbeat(Heartbeat { nonce })) }) =
            traffic
            && self.renewals.renew(self.session, nonce, read_clocks())
        {
            return;
        }
        for piece in traffic.into_pieces() {
            if let Ok(room) = Arc::clone(&self.room).acquire_many_owned(piece.weight()).await {
                _ = self.backlog.send((piece, room));
            }
        }
    }
}
