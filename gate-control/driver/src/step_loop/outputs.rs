//! What leaves a step once it is committed: messages to gates and replicas, and callers' answers.

use std::collections::BTreeMap;

use gate_protocol::Instant;
use model::api::{Code, Outcome};
use model::problem;
use state::ledger::Entry;
use state::plane::{Dismissal, Now, Output, ReceiptRecord, Room, WaitId, Written};
use store::{Storage, StoreError};

use super::{Result, StepLoop};
use crate::Host;
use crate::host::CompletedStop;
use crate::jobs::{Committed, PendingWrite, outcome_unknown};

const OWN_RECEIPTS: usize = 4096;

/// What one step learned about receipts.
#[derive(Default)]
pub(super) struct Receipts {
    changed: BTreeMap<u64, ReceiptRecord>,
    completed: Vec<(WaitId, ReceiptRecord)>,
}

impl Receipts {
    fn earlier(&mut self, store: &dyn Storage, revision: u64) -> Result<Option<ReceiptRecord>> {
        self.changed
            .remove(&revision)
            .map_or_else(|| store.receipt(revision), |record| Ok(Some(record)))
    }
}

impl StepLoop {
    /// `entries` are this step's. A repeat's entry is an earlier one.
    pub(super) fn await_gates(
        &mut self,
        store: &dyn Storage,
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
                self.stops.extend(is_new_stop.then_some((id, write.arrived)));
                self.waiting.insert(id, (entry, write));
            }
            Err(problem) => write.refuse(problem),
        }
        Ok(())
    }

    pub(super) fn deliver(
        &mut self,
        store: &dyn Storage,
        now: Instant,
        receipts: &mut Receipts,
    ) -> Result<()> {
        for output in self.plane.poll_outputs(now) {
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
                        self.early_holds.listen(link);
                    }
                }
                Output::Dismiss(id, dismissal) => {
                    if dismissal != Dismissal::Closed {
                        tracing::warn!(?dismissal, "ended a gate's stream");
                    }
                    if let Some(link) = self.downlinks.remove(&id) {
                        _ = link.try_send(Err(dismissal));
                    }
                }
                Output::Complete(id, record) => {
                    // A repeat gets the first receipt, if that was ever completed.
                    let earlier = receipts.earlier(store, record.revision)?;
                    if earlier.is_none() {
                        self.own(record.revision);
                    }
                    let record = earlier.unwrap_or(record);
                    if self.may_update(record.revision) {
                        receipts.changed.insert(record.revision, record.clone());
                    }
                    receipts.completed.push((id, record));
                }
                Output::Impact(gate, impact) => {
                    let is_known = impact.revision <= self.head.0;
                    if is_known
                        && self.may_update(impact.revision)
                        && self.plane.room != Room::Stops
                    {
                        self.late_impacts.note(gate, impact);
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_late_impacts(
        &mut self,
        store: &dyn Storage,
        receipts: &mut Receipts,
    ) -> Result<()> {
        for (revision, impacts) in self.late_impacts.take_some() {
            if let Some(mut record) = receipts.earlier(store, revision)? {
                record.note_impacts(impacts);
                receipts.changed.insert(revision, record);
            }
        }
        Ok(())
    }

    pub(super) fn tell_peers(&mut self, store: &mut dyn Storage, now: Instant) -> Result<()> {
        for notice in self.plane.poll_notices(now) {
            store.post(serde_json::to_vec(&notice)?);
        }
        Ok(())
    }

    /// Answers the callers whose wait is over, and returns when that was.
    pub(super) fn issue(
        &mut self,
        store: &mut dyn Storage,
        host: &dyn Host,
        Receipts { changed, completed }: Receipts,
    ) -> Result<Now> {
        // Stored first, so that the caller can read its receipt back.
        let saved = if changed.is_empty() { Ok(()) } else { store.save_receipts(&changed) };
        let now = host.now();
        for (id, record) in completed {
            let fenced = record.gates.iter().filter(|it| it.outcome == Outcome::Fenced).count();
            let confirmed = record.gates.len() - fenced;
            self.answer(id, record);
            if let Some(arrived) = self.stops.remove(&id) {
                host.note_stop(CompletedStop { confirmed, fenced, took: now.clock.since(arrived) });
            }
        }
        saved?;
        self.answer_unfinished(|write| write.give_up_at.is_some_and(|at| now.clock >= at));
        Ok(now)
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
    store: &dyn Storage,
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
