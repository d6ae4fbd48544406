//! What leaves a step once it is committed: messages to gates and replicas, and callers' answers.

use std::collections::BTreeMap;

use gate_protocol::Instant;
use ledger::Entry;
use model::api::{Code, Outcome};
use model::problem;
use plane::{Dismissal, Output, ReceiptRecord, Room, WaitId, Written};
use store::{Reader, Storage, StoreError};

use super::{Result, StepLoop};
use crate::host::CompletedStop;
use crate::jobs::{Committed, PendingWrite, outcome_unknown};
use crate::{Host, PeerLink};

const OWN_RECEIPTS: usize = 4096;

/// The waits that have ended in one step.
pub(super) type Receipts = Vec<(WaitId, ReceiptRecord)>;

/// What the driver knows of a write until its receipt is complete, even if its caller has left.
pub(super) struct Awaited {
    written: Written,
    /// When it arrived, if it is a stop and no repeat.
    stop_arrived: Option<Instant>,
}

impl StepLoop {
    /// `entries` are this step's. A repeat's entry is an earlier one.
    pub(super) fn await_gates(
        &mut self,
        store: &dyn Reader,
        entries: &[Entry],
        write: PendingWrite,
        written: problem::Result<Written>,
        now: Instant,
    ) -> Result<()> {
        let found = match written {
            Ok(written) => find_entry(store, entries, written.revision)?.map(|it| (it, written)),
            Err(problem) => Err(problem),
        };
        match found {
            Ok((entry, written)) => {
                let is_new_stop = entry.is_stop() && !written.is_repeat;
                let id = self.plane.await_gates(&entry, written, write.arrived, now);
                self.awaited.insert(
                    id,
                    Awaited { written, stop_arrived: is_new_stop.then_some(write.arrived) },
                );
                self.waiting.insert(id, (entry, write));
            }
            Err(problem) => write.refuse(problem),
        }
        Ok(())
    }

    /// Sends gates all that is committed. Only then do renewals go on.
    pub(super) fn deliver(&mut self, host: &dyn Host, receipts: &mut Receipts) {
        self.pause_renewals();
        for output in self.plane.poll_outputs(host.now()) {
            match output {
                Output::Send(id, message) => {
                    // After a message that did not fit, nothing more may follow on that stream.
                    if self
                        .downlinks
                        .get(&id)
                        .is_none_or(|link| link.try_send(Ok(message)).is_err())
                    {
                        self.disconnect(id);
                    }
                }
                Output::Synced(id) => {
                    if let Some(link) = self.downlinks.get(&id) {
                        self.renewals.early_holds().listen(id, link);
                    }
                }
                Output::Dismiss(id, dismissal) => {
                    if dismissal != Dismissal::Closed {
                        tracing::warn!(?dismissal, "ended a gate's stream");
                    }
                    if let Some(link) = self.downlinks.get(&id) {
                        _ = link.try_send(Err(dismissal));
                    }
                    self.disconnect(id);
                }
                Output::Complete(id, record) => receipts.push((id, record)),
                Output::Impact(gate, impact) => {
                    let is_known = impact.revision <= self.position.head.0;
                    if is_known
                        && self.may_update(impact.revision)
                        && self.plane.room != Room::Stops
                    {
                        self.late_impacts.note(gate, impact);
                    }
                }
            }
        }
        self.resume_renewals();
    }

    pub(super) fn tell_peers(&mut self, store: &mut dyn Storage, now: Instant) -> Result<()> {
        let early_holds = self.renewals.early_holds();
        for mut notice in self.plane.poll_notices(early_holds.take_withdrawn(), now) {
            notice.contact = early_holds.peer_link().map(PeerLink::contact);
            store.post(serde_json::to_vec(&notice)?);
        }
        Ok(())
    }

    /// Answers the callers whose wait is over.
    pub(super) fn issue(
        &mut self,
        store: &mut dyn Storage,
        host: &dyn Host,
        mut completed: Receipts,
    ) -> Result<()> {
        // Handed over first, so that the caller can read its receipt back.
        let changed = self.changed_receipts(store.reader(), &mut completed);
        let saved = changed.map(|all| (!all.is_empty()).then(|| store.save_receipts(all)));
        let now = host.now().clock;
        for (id, record) in completed {
            if let Some(arrived) = self.awaited.remove(&id).and_then(|it| it.stop_arrived) {
                let count =
                    |outcome| record.gates.iter().filter(|it| it.outcome == outcome).count() as u64;
                let (confirmed, fenced) =
                    (count(Outcome::Confirmed) + record.gates_unlisted, count(Outcome::Fenced));
                host.note_stop(CompletedStop { confirmed, fenced, took: now.since(arrived) });
            }
            self.answer(id, record);
        }
        saved?;
        self.answer_unfinished(|write| write.give_up_at.is_some_and(|at| now >= at));
        Ok(())
    }

    /// The receipts to store. A repeat in `completed` is given the first receipt, if there is one.
    fn changed_receipts(
        &mut self,
        store: &dyn Reader,
        completed: &mut Receipts,
    ) -> Result<BTreeMap<u64, ReceiptRecord>> {
        let mut changed = BTreeMap::<_, ReceiptRecord>::new();
        let known = |changed: &BTreeMap<_, ReceiptRecord>, revision| match changed.get(&revision) {
            None => store.receipt(revision),
            record => Ok(record.cloned()),
        };
        for (id, record) in completed {
            let Some(&Awaited { written, .. }) = self.awaited.get(id) else { continue };
            if written.is_repeat
                && let Some(first) = known(&changed, record.revision)?
            {
                *record = first;
            } else if written.concerns_gates() || self.plane.is_shared() {
                // Any other says nothing that a lone control plane cannot work out again.
                self.own(record.revision);
                changed.insert(record.revision, record.clone());
            }
        }
        for (revision, impacts) in self.late_impacts.take_some() {
            if let Some(mut record) = known(&changed, revision)? {
                record.note_impacts(impacts);
                changed.insert(revision, record);
            }
        }
        Ok(changed)
    }

    /// Answers with the receipt so far. The plane goes on waiting, and the receipt is kept.
    pub(super) fn answer_unfinished(&mut self, is_due: impl Fn(&PendingWrite) -> bool) {
        let due = self.waiting.iter().filter(|(_, (_, write))| is_due(write));
        let records = due.filter_map(|(id, (entry, _))| {
            Some((*id, self.plane.unfinished(entry.header.revision)?))
        });
        for (id, record) in records.collect::<Vec<_>>() {
            self.answer(id, record);
        }
    }

    /// `outcomes` is empty if the store failed before these were attempted.
    pub(super) fn fail_writes(
        &mut self,
        writes: Vec<PendingWrite>,
        outcomes: &[problem::Result<Written>],
        error: &StoreError,
    ) {
        for (index, write) in writes.into_iter().enumerate() {
            (write.reply)(Err(outcome_unknown(error)));
            if outcomes.get(index).is_none_or(|it| it.is_ok()) && write.request.command.is_stop() {
                self.unstored.push(write.request);
            }
        }
    }

    fn answer(&mut self, id: WaitId, record: ReceiptRecord) {
        if let Some((entry, write)) = self.waiting.remove(&id) {
            let nonce =
                entry.header.write.as_ref().map_or(write.request.nonce, |first| first.nonce);
            (write.reply)(Ok(Committed {
                ledger: self.plane.ledger(),
                entry: &entry,
                record,
                nonce,
            }));
        }
    }

    fn own(&mut self, receipt: u64) {
        if self.own_receipts.len() == OWN_RECEIPTS {
            self.own_receipts.pop_first();
        }
        self.own_receipts.insert(receipt);
    }

    fn may_update(&self, receipt: u64) -> bool {
        !self.plane.is_shared() || self.own_receipts.contains(&receipt)
    }
}

fn find_entry(
    store: &dyn Reader,
    entries: &[Entry],
    revision: u64,
) -> Result<problem::Result<Entry>> {
    if let Some(entry) = entries.iter().find(|entry| entry.header.revision == revision) {
        return Ok(Ok(entry.clone()));
    }
    match store.entry(revision)? {
        Some(entry) => Ok(Ok(entry)),
        None if revision <= store.start()?.0 => Ok(Err(Code::Conflict.because(format!(
            "this idempotency key was used at revision {revision}, which the audit trail no \
             longer keeps; for a new write, use a new key"
        )))),
        None => Err(StoreError::Damaged("a committed entry is missing".to_owned())),
    }
}
