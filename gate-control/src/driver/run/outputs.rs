//! What leaves a step once it is committed: messages to gates and replicas, and callers' answers.

use std::collections::BTreeMap;

use gate_core::protocol::Instant;

use super::{Result, Run};
use crate::api::types::{Code, Outcome};
use crate::driver::Host;
use crate::driver::handle::{Done, PendingWrite, outcome_unknown};
use crate::ledger::Entry;
use crate::plane::{Dismissal, Now, Output, Record, WaitId, Written};
use crate::problem;
use crate::store::{Storage, StoreError};

const OWN_RECEIPTS: usize = 4096;

/// What one step learned about receipts.
#[derive(Default)]
pub(super) struct Receipts {
    changed: BTreeMap<u64, Record>,
    completed: Vec<(WaitId, Record)>,
}

impl Receipts {
    fn earlier(&mut self, store: &impl Storage, revision: u64) -> Result<Option<Record>> {
        self.changed
            .remove(&revision)
            .map_or_else(|| store.receipt(revision), |record| Ok(Some(record)))
    }
}

impl Run {
    /// `entries` are this step's. A repeat's entry is an earlier one.
    pub(super) fn await_gates(
        &mut self,
        store: &impl Storage,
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
            Err(problem) => _ = write.reply.send(Err(problem)),
        }
        Ok(())
    }

    pub(super) fn deliver(
        &mut self,
        store: &impl Storage,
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
                        self.herald.listen(link);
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
                    if self.may_revise(record.revision) {
                        receipts.changed.insert(record.revision, record.clone());
                    }
                    receipts.completed.push((id, record));
                }
                Output::Impact(gate, impact) => {
                    if impact.revision <= self.head.0 && self.may_revise(impact.revision) {
                        self.revisions.note(gate, impact);
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn revise(&mut self, store: &impl Storage, receipts: &mut Receipts) -> Result<()> {
        for (revision, impacts) in self.revisions.take_some() {
            if let Some(mut record) = receipts.earlier(store, revision)? {
                record.note_impacts(impacts);
                receipts.changed.insert(revision, record);
            }
        }
        Ok(())
    }

    pub(super) fn tell_peers(&mut self, store: &mut impl Storage, now: Instant) -> Result<()> {
        for notice in self.plane.poll_notices(now) {
            store.post(serde_json::to_vec(&notice)?);
        }
        Ok(())
    }

    /// Answers the callers whose wait is over, and returns when that was.
    pub(super) fn issue(
        &mut self,
        store: &mut impl Storage,
        host: &impl Host,
        Receipts { changed, completed }: Receipts,
    ) -> Result<Now> {
        // Stored first, so that the caller can read its receipt back.
        let saved = if changed.is_empty() { Ok(()) } else { store.save_receipts(&changed) };
        let now = host.now();
        for (id, record) in completed {
            let fenced = record.gates.iter().filter(|it| it.outcome == Outcome::Fenced).count();
            let confirmed = record.gates.len() - fenced;
            self.answer(store, now, id, record);
            if let Some(arrived) = self.stops.remove(&id) {
                host.note_stop(confirmed, fenced, now.clock.since(arrived));
            }
        }
        saved?;
        self.answer_unfinished(store, now, |write| {
            write.give_up_at.is_some_and(|at| now.clock >= at)
        });
        Ok(now)
    }

    /// Answers with the receipt so far. The plane goes on waiting, and the receipt is kept.
    pub(super) fn answer_unfinished(
        &mut self,
        store: &impl Storage,
        now: Now,
        is_due: impl Fn(&PendingWrite) -> bool,
    ) {
        let due = self.waiting.iter().filter(|(_, (_, write))| is_due(write));
        let records = due.filter_map(|(id, (entry, _))| {
            Some((*id, self.plane.unfinished(entry.header.revision)?))
        });
        for (id, record) in records.collect::<Vec<_>>() {
            self.answer(store, now, id, record);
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
            _ = write.reply.send(Err(outcome_unknown(error)));
            if outcomes.get(index).is_none_or(|it| it.is_ok()) && write.request.command.is_stop() {
                self.unstored.push(write.request);
            }
        }
    }

    fn answer(&mut self, store: &impl Storage, now: Now, id: WaitId, record: Record) {
        if let Some((entry, write)) = self.waiting.remove(&id) {
            _ = write.reply.send(Ok(Done {
                receipt: self.view(store, now).receipt(&entry, record),
                nonce: entry.header.write.as_ref().map_or(write.request.nonce, |first| first.nonce),
                grant: entry.changes.first().and_then(|change| change.event.grant()),
            }));
        }
    }

    fn own(&mut self, receipt: u64) {
        if self.own_receipts.len() == OWN_RECEIPTS {
            self.own_receipts.pop_first();
        }
        self.own_receipts.insert(receipt);
    }

    fn may_revise(&self, receipt: u64) -> bool {
        !self.plane.is_shared() || self.own_receipts.contains(&receipt)
    }
}

fn find_entry(
    store: &impl Storage,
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
