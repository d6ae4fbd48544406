//! Sharing the log with other replicas. None leads.
//!
//! Each step is an attempt. If another replica appends first, the attempt is rolled back, that
//! replica's entries are followed, and the step runs again. So every entry is decided on the whole
//! log before it: budgets are exact and timers fire once, however many replicas there are.

use ledger::{AccountBatch, Digest, Entry, Event};
use model::time::millis;

use super::bulk::Pace;
use super::import::Importer;
use super::lending::Lending;
use super::meters::Meters;
use super::usage::Schedule;
use super::{Now, Plane};

/// All that an attempt can change, the ledger aside.
#[derive(Debug)]
pub(super) struct BeforeAttempt {
    awaited: u64,
    lending: Lending,
    meters: Meters,
    schedule: Schedule,
    importer: Importer,
    pace: Pace,
}

impl Plane {
    pub fn is_shared(&self) -> bool {
        self.peers.is_some()
    }

    /// Call after the gates' messages, and before the step's writes.
    pub fn begin_attempt(&mut self, now: Now) {
        self.discount_stall(now.clock);
        self.check_ins.follow(&self.ledger, now);
        if self.is_shared() {
            self.ledger.begin_attempt();
            self.before_attempt = Some(BeforeAttempt {
                awaited: self.awaited,
                lending: self.lending.clone(),
                meters: self.meters.clone(),
                schedule: self.usage.schedule.clone(),
                importer: self.importer,
                pace: self.pace,
            });
        }
        self.open_periods(now.wall);
        if self.is_shared() {
            self.apply_urgent_readings(now);
        }
        self.record(now, self.starting.map(|lease| Event::Started { lease_ms: millis(lease) }));
    }

    /// Undoes any attempt, and applies what other replicas have appended. `now` must have been read
    /// after those entries were.
    pub fn follow(&mut self, batches: &[AccountBatch], entries: &[Entry], hash: Digest, now: Now) {
        if let Some(BeforeAttempt { awaited, lending, meters, schedule, importer, pace }) =
            self.before_attempt.take()
        {
            self.ledger.roll_back();
            (self.awaited, self.lending, self.importer) = (awaited, lending, importer);
            (self.meters, self.usage.schedule, self.pace) = (meters, schedule, pace);
        }
        let mut batches = batches.iter().peekable();
        for entry in entries {
            while let Some(batch) = batches.next_if(|it| it.after < entry.header.revision) {
                self.follow_batch(batch, now);
            }
            self.ledger.apply(entry);
            self.recall_for(entry);
            self.follow_import(entry, now.clock);
            self.follow_bulk_work(entry, now.clock);
            self.observe(entry, now.clock);
            self.yield_enrolled_streams(entry);
            if entry.header.write.is_some() && self.ledger.concerns_gates(entry) {
                self.await_for_peers(entry.header.revision);
            }
        }
        batches.for_each(|batch| self.follow_batch(batch, now));
        self.hash = hash;
    }
}
