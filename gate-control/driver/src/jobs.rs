//! What callers ask of the driver, and how it answers them.

use gate_protocol::Instant;
use ledger::{ApprovalAction, Command, Digest, Entry, EvictedGrant, EvictedKey, Ledger, Request};
use model::limits;
use model::problem::{Code, Problem, Result};
use plane::{Now, Plane, ReceiptRecord, Written};
use store::Reader;
use tokio::sync::oneshot;

use super::early_holds::EarlyHold;
use super::view::View;

/// Called once the step's append has succeeded or failed.
pub type Reply = Box<dyn FnOnce(Result<()>) + Send>;

/// It runs again whenever another replica appends first, and only its last reply is called.
pub type PlaneEdit = Box<dyn FnMut(&mut Plane, &dyn Reader, Now) -> Reply + Send>;
type WriteReply = Box<dyn FnOnce(Result<Committed<'_>>) + Send>;
pub type Read = Box<dyn FnOnce(&View<'_>) + Send>;

#[expect(missing_debug_implementations, reason = "it holds closures")]
pub enum Job {
    Write(Box<PendingWrite>),
    /// One that may be large, so that no more should be synced with it.
    PlaneEdit(PlaneEdit),
    SmallEdit(PlaneEdit),
    Read(Read),
    /// Lets waiting writes finish, then ends the driver.
    Stop,
}

#[expect(missing_debug_implementations, reason = "it holds a closure")]
pub struct PendingWrite {
    pub request: Request,
    pub(super) arrived: Instant,
    pub(super) give_up_at: Option<Instant>,
    pub(super) reply: WriteReply,
    /// Present while gates hold for this write.
    pub early_hold: Option<EarlyHold>,
}

/// A write that is committed, when its wait for the gates is over.
#[derive(Debug)]
pub struct Committed<'a> {
    pub ledger: &'a Ledger,
    pub entry: &'a Entry,
    pub record: ReceiptRecord,
    /// From the write's first attempt.
    pub nonce: Digest,
}

impl PendingWrite {
    /// Also returns where its answer arrives. `answer` runs on the driver's thread, and must be quick.
    pub fn new<T: Send + 'static>(
        request: Request,
        arrived: Instant,
        give_up_at: Option<Instant>,
        answer: impl FnOnce(Committed<'_>) -> T + Send + 'static,
    ) -> (Box<Self>, oneshot::Receiver<Result<T>>) {
        let (sender, receiver) = oneshot::channel();
        let reply =
            Box::new(move |outcome: Result<Committed<'_>>| _ = sender.send(outcome.map(answer)));
        (Box::new(Self { request, arrived, give_up_at, reply, early_hold: None }), receiver)
    }

    pub(super) fn refuse(self, problem: Problem) {
        (self.reply)(Err(problem));
    }

    /// One attempt at it, within a step.
    pub(super) fn apply(&self, plane: &mut Plane, store: &dyn Reader, now: Now) -> Result<Written> {
        self.early_hold.as_ref().map_or(Ok(()), EarlyHold::check)?;
        let evicted = find_evicted(store, &plane.ledger().evicted_keys(&self.request))?;
        plane.handle_write(&self.request, &evicted, now)
    }

    /// Whether it may hold megabytes, so that no more should be synced with it.
    pub(super) fn is_large(&self) -> bool {
        matches!(
            self.request.command,
            Command::Rules(_)
                | Command::Apply(_)
                | Command::Approval { wanted: ApprovalAction::SaveRun(_), .. }
        )
    }

    /// Writes pile up while a gate is silent, and the last places are kept for tokens. That is just
    /// when a stop is needed, so one needs no place; an agent's are bounded by what it can end.
    pub(super) fn check_room(&self, plane: &Plane) -> Result<()> {
        let is_token = plane.ledger().tree().with_digest(&self.request.credential).is_none();
        let limit = if is_token { limits::WAITING_WRITES } else { limits::WAITING_AGENT_WRITES };
        let needs_no_place = || match is_token {
            true => self.request.command.is_stop(),
            false => plane.ledger().would_end_something(&self.request),
        };
        if plane.waiting_writes() >= limit.count() && !needs_no_place() {
            return Err(limit.reached("the queue of writes that wait for a gate"));
        }
        Ok(())
    }
}

pub(super) fn find_evicted(store: &dyn Reader, keys: &[EvictedKey]) -> Result<Vec<EvictedGrant>> {
    Ok(if keys.is_empty() { Vec::new() } else { store.evicted(keys)? })
}

pub fn unavailable() -> Problem {
    Code::Unavailable.because(
        "the control plane is stopping, or cannot use its store; see its log, and try again",
    )
}

pub(super) fn outcome_unknown(cause: impl std::fmt::Display) -> Problem {
    Code::OutcomeUnknown.because(format!(
        "the write may or may not have been stored ({cause}); repeat it under the same idempotency key"
    ))
}
