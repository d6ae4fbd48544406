//! When the log has grown enough for a snapshot, and how much of it is kept. No I/O.

use std::time::Duration;

use jiff::Timestamp;

use super::format::{Manifest, Segment};
use crate::{EtcdOptions, Head};

/// The log is pruned in steps of about this fraction of either limit.
const STEPS: u32 = 16;
const SHORTEST_TAIL_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Retention {
    pub(super) max_bytes: u64,
    max_age: Option<Duration>,
}

impl Retention {
    pub(super) fn new(options: &EtcdOptions) -> Self {
        Self { max_bytes: options.audit_max_bytes, max_age: options.audit_max_age }
    }

    /// Given what has been written since the last, and for how long. A snapshot is whole, so it
    /// waits for half its own size: it then adds little to the cost of writing, and the tail little
    /// to that of a load.
    pub(super) fn wants_snapshot(&self, manifest: &Manifest, bytes: u64, age: Duration) -> bool {
        let enough = (manifest.snapshot_bytes / 2).max(SHORTEST_TAIL_BYTES);
        bytes >= enough.min(self.max_bytes / 4) || self.max_age.is_some_and(|max| age > max / STEPS)
    }

    pub(super) fn extend(&self, segments: &mut Vec<Segment>, next: Segment) {
        let has_room = |last: &Segment| {
            let span = between(last.first_at, next.last_at);
            last.bytes < self.max_bytes / u64::from(STEPS)
                && self.max_age.is_none_or(|max| span < max / STEPS)
        };
        match segments.last_mut() {
            Some(last) if has_room(last) => {
                *last = Segment { bytes: last.bytes + next.bytes, first_at: last.first_at, ..next };
            }
            _ => segments.push(next),
        }
    }

    /// Removes the segments that are past a limit, and returns the log's new start. The newest is
    /// never removed for its size, since replicas may still be reading it.
    pub(super) fn prune(&self, segments: &mut Vec<Segment>, now: Timestamp) -> Option<Head> {
        let mut start = None;
        while let [oldest, later @ ..] = &segments[..] {
            let bytes = segments.iter().map(|segment| segment.bytes).sum::<u64>();
            let is_old = self.max_age.is_some_and(|max| between(oldest.last_at, now) > max);
            if !is_old && (bytes <= self.max_bytes || later.is_empty()) {
                break;
            }
            start = Some(segments.remove(0).end);
        }
        start
    }
}

/// Zero if the clocks disagree on the order.
fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}
