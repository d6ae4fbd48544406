//! Makes calls at their rates, over many connections, each with a thread of its own.
//!
//! A rate is open-loop: each call has its time, and one that finds no connection free is timed
//! from when it was due.

use std::ops::ControlFlow;
use std::str::FromStr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::calls::{Caller, Callers, Kind};
use super::{Achieved, Calls};
use crate::bench::{Distribution, TIMEOUT};

/// How often the end of a run is looked for.
const POLL: Duration = Duration::from_millis(50);
/// So that a connection that is refused at once does not take a core.
const AFTER_FAILURE: Duration = Duration::from_millis(20);

/// Calls a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    PerSecond(u32),
    /// Each connection makes its next call as soon as the last is answered.
    Max,
}

/// The calls that are made while the streams run.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub sub_agents: Rate,
    pub approvals: Rate,
    pub writes: Rate,
    pub stops: Rate,
    /// The most for each kind of call.
    pub connections: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Until {
    Elapsed(Duration),
    /// That many are done.
    SubAgents(u64),
}

impl Rate {
    pub const ZERO: Self = Self::PerSecond(0);
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "max" => Ok(Self::Max),
            _ => text.parse().map(Self::PerSecond).or(Err("write a whole number, or `max`")),
        }
    }
}

impl Load {
    pub const NONE: Self = Self {
        sub_agents: Rate::ZERO,
        approvals: Rate::ZERO,
        writes: Rate::ZERO,
        stops: Rate::ZERO,
        connections: 64,
    };
}

/// Returns once every call that was begun has ended.
pub(super) fn run(
    callers: &Callers,
    load: &Load,
    until: Until,
    mut progress: impl FnMut(Duration, u64) -> ControlFlow<()>,
) -> io::Result<Calls> {
    let (start, is_over) = (Instant::now(), AtomicBool::new(false));
    let queue = |kind, rate| Queue {
        kind,
        rate,
        until,
        start,
        is_over: &is_over,
        next: AtomicU64::new(0),
        tally: Mutex::default(),
    };
    let queues = [
        queue(Kind::SubAgent, load.sub_agents),
        queue(Kind::Approval, load.approvals),
        queue(Kind::Write, load.writes),
        queue(Kind::Stop, load.stops),
    ];
    thread::scope(|scope| {
        let started = queues.iter().try_for_each(|queue| {
            (0..queue.connections(load.connections)).try_for_each(|_| {
                let caller = callers.caller(queue.kind);
                thread::Builder::new().spawn_scoped(scope, move || queue.serve(caller)).map(drop)
            })
        });
        let ended = started.and_then(|()| await_end(&queues[0], &mut progress));
        // Relaxed: the flag publishes nothing but itself.
        is_over.store(true, Relaxed);
        ended
    })?;
    let time = start.elapsed();
    let [sub_agents, approvals, writes, stops] = queues.map(|queue| queue.achieved(time));
    Ok(Calls { sub_agents, approvals, writes, stops })
}

fn await_end(
    sub_agents: &Queue<'_>,
    progress: &mut impl FnMut(Duration, u64) -> ControlFlow<()>,
) -> io::Result<()> {
    let (mut last_done, mut last_done_at) = (0, Duration::ZERO);
    loop {
        let (elapsed, done) = (sub_agents.start.elapsed(), sub_agents.tally().times.count());
        if done > last_done {
            (last_done, last_done_at) = (done, elapsed);
        }
        match sub_agents.until {
            _ if progress(elapsed, done).is_break() => return Ok(()),
            Until::Elapsed(time) if elapsed >= time => return Ok(()),
            Until::SubAgents(count) if done >= count => return Ok(()),
            Until::SubAgents(_) if elapsed - last_done_at > TIMEOUT => {
                let cause = sub_agents.tally().first_failure.take();
                let cause = cause.as_deref().unwrap_or("no answer");
                return Err(io::Error::other(format!("stuck after {done} sub-agents: {cause}")));
            }
            _ => thread::sleep(POLL),
        }
    }
}

/// The calls of one kind, which its connections take in turn.
struct Queue<'a> {
    kind: Kind,
    rate: Rate,
    until: Until,
    start: Instant,
    is_over: &'a AtomicBool,
    next: AtomicU64,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    times: Distribution,
    failed: u64,
    first_failure: Option<String>,
}

impl Queue<'_> {
    /// Each is used about once a second or more, since the control plane closes those left idle.
    fn connections(&self, most: u32) -> u32 {
        match self.rate {
            Rate::PerSecond(rate) => rate.min(most),
            Rate::Max => most,
        }
    }

    fn serve(&self, mut caller: Caller<'_>) {
        while let Some(due) = self.take_turn() {
            let timed = caller.prepare().and_then(|()| {
                let sent = self.wait_until(due);
                sent.map(|sent| caller.call().map(|()| sent.elapsed())).transpose()
            });
            match timed {
                Ok(Some(time)) => self.tally().times.record(time),
                Ok(None) => return,
                Err(error) => {
                    let mut tally = self.tally();
                    tally.failed += 1;
                    tally.first_failure.get_or_insert_with(|| error.to_string());
                    drop(tally);
                    thread::sleep(AFTER_FAILURE);
                }
            }
        }
    }

    /// When the next call is due, counted from the start. `None` if there is to be no other.
    fn take_turn(&self) -> Option<Duration> {
        let turns = match self.until {
            // Each that fails is made up for.
            Until::SubAgents(count) if self.kind == Kind::SubAgent => count + self.tally().failed,
            _ => u64::MAX,
        };
        // Relaxed: only uniqueness matters.
        let taken = self.next.fetch_update(Relaxed, Relaxed, |it| (it < turns).then_some(it + 1));
        let number = taken.ok()?;
        let due = match self.rate {
            Rate::PerSecond(rate) => (Duration::from_secs(number) + self.jitter(number)) / rate,
            Rate::Max => self.start.elapsed(),
        };
        let is_too_late = matches!(self.until, Until::Elapsed(time) if due >= time);
        (!is_too_late && !self.is_over()).then_some(due)
    }

    /// Under a second. Without it, calls of different kinds would always meet, and would keep in
    /// step with the gates' heartbeats.
    fn jitter(&self, number: u64) -> Duration {
        let golden_ratio = (1.0 + 5_f64.sqrt()) / 2.0;
        let offset = f64::from(self.kind as u8) / 4.0;
        Duration::from_secs_f64((number as f64 * golden_ratio + offset).fract())
    }

    /// The time from which the call counts, or `None` if the run has ended first.
    fn wait_until(&self, due: Duration) -> Option<Instant> {
        let is_behind = self.rate != Rate::Max && self.start.elapsed() > due;
        while !self.is_over() {
            match due.saturating_sub(self.start.elapsed()) {
                Duration::ZERO if is_behind => return Some(self.start + due),
                Duration::ZERO => return Some(Instant::now()),
                left => thread::sleep(left.min(POLL)),
            }
        }
        None
    }

    fn achieved(&self, time: Duration) -> Option<Achieved> {
        let Tally { times, failed, first_failure } = &*self.tally();
        (self.rate != Rate::ZERO).then(|| Achieved {
            done: times.count(),
            per_second: times.count() as f64 / time.as_secs_f64(),
            latency: times.percentiles(),
            failed: *failed,
            first_failure: first_failure.clone(),
        })
    }

    fn is_over(&self) -> bool {
        // Relaxed: the flag publishes nothing but itself.
        self.is_over.load(Relaxed)
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
