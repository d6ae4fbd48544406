//! What passes between a gate's stream and the driver.

use gate_protocol::wire::{self, Report, Up, up};
use state::ledger::Digest;
use state::plane::{Dismissal, Frame};
use tokio::sync::mpsc;

/// The most weight that one gate has queued: one full piece of a report, or 16 small messages.
pub(super) const GATE_WINDOW: u32 = 1024;
const PIECE_ACCOUNTS: usize = 512;
const PIECE_IMPACTS: usize = 32;

pub type Downlink = mpsc::Sender<Result<Frame, Dismissal>>;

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
            Self::Message(Up { kind: Some(up::Kind::Report(Report { accounts, impacts })) }) => {
                let accounts = accounts.chunks(PIECE_ACCOUNTS).map(|piece| (piece, &[][..]));
                let impacts = impacts.chunks(PIECE_IMPACTS).map(|piece| (&[][..], piece));
                let pieces = accounts.chain(impacts).map(|(accounts, impacts)| {
                    let report = Report { accounts: accounts.to_vec(), impacts: impacts.to_vec() };
                    Self::Message(Up { kind: Some(up::Kind::Report(report)) })
                });
                pieces.collect()
            }
            whole => vec![whole],
        }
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
