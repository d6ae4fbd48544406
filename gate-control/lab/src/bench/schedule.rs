//! An open-loop schedule: each call has its time, whatever becomes of the calls before it.

use std::panic::resume_unwind;
use std::time::Duration;
use std::{io, thread};

use gate_core::protocol::Instant;

/// How many connections take turns, so that one slow answer holds up no other call.
pub const LANES: usize = 4;
/// The least pause before the first call, in which whatever prepared it goes back to sleep.
const LEAD: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub calls: usize,
    pub period: Duration,
}

/// One call's turn.
#[derive(Debug)]
pub struct Slot {
    pub number: usize,
    due: Instant,
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// When the call was made or, if it was behind, when it should have been.
    pub sent: Instant,
    pub answered: Instant,
    /// Whether its lane was still busy when it fell due.
    pub was_behind: bool,
}

impl Schedule {
    /// Gives call `n` to lane `n % LANES`, each on a thread of its own. The timings are in order.
    pub fn run<L: Send>(
        self,
        lanes: &mut [L; LANES],
        call: impl Fn(&mut L, Slot) -> io::Result<Timing> + Sync,
    ) -> io::Result<Vec<Timing>> {
        let start = Instant::now() + LEAD.max(self.period);
        let slot = |number| Slot { number, due: start + self.period.mul_f64(number as f64) };
        let drive = |first, lane: &mut L| -> io::Result<Vec<Timing>> {
            (first..self.calls).step_by(LANES).map(|number| call(lane, slot(number))).collect()
        };
        let by_lane = thread::scope(|scope| {
            let threads = lanes.iter_mut().enumerate();
            let threads =
                Vec::from_iter(threads.map(|(n, lane)| scope.spawn(move || drive(n, lane))));
            let join = |thread: thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| resume_unwind(panic))
            };
            threads.into_iter().map(join).collect::<io::Result<Vec<_>>>()
        })?;
        Ok((0..self.calls).map(|number| by_lane[number % LANES][number / LANES]).collect())
    }
}

impl Slot {
    /// Sleeps until the call is due, and times it. Prepare it before, and read its answer after.
    ///
    /// Time lost behind an earlier call counts, or a stall would hide the calls that it delayed.
    /// The lateness of this thread's own timer does not.
    pub fn time<T>(self, call: impl FnOnce() -> io::Result<T>) -> io::Result<(Timing, T)> {
        let early_by = self.due.since(Instant::now());
        thread::sleep(early_by);
        let was_behind = early_by.is_zero();
        let sent = if was_behind { self.due } else { Instant::now() };
        let answer = call()?;
        Ok((Timing { sent, answered: Instant::now(), was_behind }, answer))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, mpsc};

    use super::*;

    const PERIOD: Duration = Duration::from_millis(1);

    #[test]
    fn a_stalled_call_holds_up_only_its_lane_and_the_wait_is_counted() {
        let calls = 2 * LANES;
        let (release, released) = mpsc::channel();
        let released = Mutex::new(released);

        let timings = Schedule { calls, period: PERIOD }.run(&mut [(); LANES], |(), slot| {
            let number = slot.number;
            let call = || match number {
                0 => released.lock().unwrap().recv().map_err(io::Error::other),
                last if last == calls - 1 => release.send(()).map_err(io::Error::other),
                _ => Ok(()),
            };
            Ok(slot.time(call)?.0)
        });

        let timings = timings.unwrap();
        let (stalled, delayed) = (timings[0], timings[LANES]);
        assert!(stalled.answered >= timings[calls - 1].sent);
        assert!(delayed.was_behind && delayed.sent < stalled.answered);
    }

    #[test]
    fn a_failed_call_fails_the_run() {
        let timings = Schedule { calls: 9, period: PERIOD }.run(&mut [(); LANES], |(), slot| {
            let outcome = if slot.number == 6 { Err(io::Error::other("no")) } else { Ok(()) };
            Ok(slot.time(|| outcome)?.0)
        });
        assert_eq!(timings.unwrap_err().to_string(), "no");
    }
}
