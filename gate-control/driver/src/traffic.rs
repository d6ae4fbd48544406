//! What passes between a gate's stream and the driver.

use std::collections::VecDeque;
use std::task::{Context, Poll, ready};

use gate_protocol::wire::{self, Report, Up, down, up};
use ledger::Digest;
use plane::{Dismissal, Frame};
use tokio::sync::mpsc;

/// The most weight that one gate has queued: one full piece of a report, or 16 small messages.
pub(super) const GATE_WINDOW: u32 = 1024;
/// And behind that, while the driver is held up: ten seconds of a busy gate's reports.
pub(super) const GATE_BACKLOG: u32 = 64 * GATE_WINDOW;
const PIECE_ACCOUNTS: usize = 512;
const PIECE_IMPACTS: usize = 32;

pub type Downlink = mpsc::Sender<Result<Frame, Dismissal>>;
/// A stream ends when the driver lets go of it, so others keep only this.
pub(super) type WeakDownlink = mpsc::WeakSender<Result<Frame, Dismissal>>;

/// Sends from outside the driver, and says whether it could. The other half of the room is the
/// driver's, which ends a stream that has none.
pub(super) fn offer(link: &WeakDownlink, message: down::Kind) -> bool {
    let link = link.upgrade().filter(|link| link.capacity() > link.max_capacity() / 2);
    link.is_some_and(|link| link.try_send(Ok(message.into())).is_ok())
}

/// The other end of a [`Downlink`], at which a hold overtakes all that still waits for the gate.
///
/// It only moves forward, so it still comes before the update that settles it.
#[derive(Debug)]
pub struct Outgoing {
    queue: mpsc::Receiver<Result<Frame, Dismissal>>,
    taken: VecDeque<Result<Frame, Dismissal>>,
    /// Nothing may come before the first message.
    has_begun: bool,
}

impl Outgoing {
    pub fn new(queue: mpsc::Receiver<Result<Frame, Dismissal>>) -> Self {
        Self { queue, taken: VecDeque::new(), has_begun: false }
    }

    /// Whether the driver has let go of it for want of room.
    pub fn has_overflowed(&self) -> bool {
        self.queue.capacity() == 0 && self.queue.is_closed()
    }

    pub fn poll_next(&mut self, task: &mut Context<'_>) -> Poll<Option<Result<Frame, Dismissal>>> {
        if self.taken.is_empty() && !self.queue.is_closed() {
            self.taken.extend(ready!(self.queue.poll_recv(task)));
        }
        let room = self.queue.max_capacity().saturating_sub(self.taken.len());
        self.taken.extend((0..room).map_while(|_| self.queue.try_recv().ok()));
        let hold = self.taken.iter().position(|it| it.as_ref().is_ok_and(Frame::is_hold));
        let has_begun = std::mem::replace(&mut self.has_begun, true);
        Poll::Ready(self.taken.remove(hold.filter(|_| has_begun).unwrap_or(0)))
    }
}

#[derive(Debug)]
pub enum Traffic {
    Hello { credential: Digest, hello: wire::Hello, downlink: Downlink },
    Message(Up),
    Disconnected,
}

impl Traffic {
    /// Cuts a long report up, so that other gates are served in between. Its items stand alone.
    pub(super) fn into_pieces(self) -> Vec<Self> {
        match self {
            Self::Message(Up {
                kind: Some(up::Kind::Report(Report { accounts, impacts, .. })),
            }) if accounts.len() > PIECE_ACCOUNTS || impacts.len() > PIECE_IMPACTS => {
                let accounts = accounts.chunks(PIECE_ACCOUNTS).map(|piece| (piece, &[][..]));
                let impacts = impacts.chunks(PIECE_IMPACTS).map(|piece| (&[][..], piece));
                let pieces = accounts.chain(impacts).map(|(accounts, impacts)| {
                    let report = Report {
                        accounts: accounts.to_vec(),
                        impacts: impacts.to_vec(),
                        ..Report::default()
                    };
                    Self::Message(Up { kind: Some(up::Kind::Report(report)) })
                });
                pieces.collect()
            }
            whole => vec![whole],
        }
    }

    /// Whether it can change which of a gate's streams is its latest, or end that one's lease.
    pub(super) fn moves_a_lease(&self) -> bool {
        matches!(self, Self::Hello { .. } | Self::Message(Up { kind: Some(up::Kind::Goodbye(_)) }))
    }

    /// Roughly its cost to the driver, in accounts. An impact reads and writes the store.
    pub(super) fn weight(&self) -> u32 {
        let items = match self {
            Self::Message(message) if let Some(up::Kind::Report(report)) = &message.kind => {
                report.accounts.len() + 16 * report.impacts.len()
            }
            _ => 0,
        };
        u32::try_from(items + 64).map_or(GATE_WINDOW, |weight| weight.min(GATE_WINDOW))
    }
}
