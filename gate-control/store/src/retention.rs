//! How much of the log is kept, on either store. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Head;

/// The log is pruned in steps of about this fraction of either limit.
const STEPS: u32 = 16;

/// Limits on entries, their texts and their receipts. The default keeps everything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The oldest are deleted once all of them take more than this.
    pub max_bytes: Option<u64>,
    /// They are also deleted at this age.
    pub max_age: Option<Duration>,
}

/// A part of the log that is pruned as one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub end: Head,
    /// With its receipts.
    pub bytes: u64,
    pub first_at: Timestamp,
    pub last_at: Timestamp,
}

impl Retention {
    /// Only what a snapshot has can be pruned. This says whether a limit calls for another, given what
    /// has been written since the last, and for how long.
    pub fn needs_snapshot(&self, bytes: u64, age: Duration) -> bool {
        self.max_bytes.is_some_and(|max| bytes >= max / 4)
            || self.max_age.is_some_and(|max| age > max / STEPS)
    }

    pub fn extend(&self, segments: &mut Vec<Segment>, next: Segment) {
        let has_room = |last: &Segment| {
            let span = between(last.first_at, next.last_at);
            self.max_bytes.is_none_or(|max| last.bytes < max / u64::from(STEPS))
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
    pub fn prune(&self, segments: &mut Vec<Segment>, now: Timestamp) -> Option<Head> {
        let mut start = None;
        while let [oldest, later @ ..] = &segments[..] {
            let bytes = segments.iter().map(|segment| segment.bytes).sum::<u64>();
            let is_old = self.max_age.is_some_and(|max| between(oldest.last_at, now) > max);
            let is_over = self.max_bytes.is_some_and(|max| bytes > max) && !later.is_empty();
            if !is_old && !is_over {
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
