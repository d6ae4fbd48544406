//! Plays a trace on gates as an engine would: the prompt at once, then a token at each step.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, ops, thread};

use client::import::trace::Request;
use gate_core::{Gate, Permit};
use serde::{Deserialize, Serialize};

/// Fifty tokens a second for each stream.
const STEP: Duration = Duration::from_millis(20);

/// How much of a trace has been played.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replayed {
    pub admitted: u64,
    /// At admission, or later for good.
    pub refused: u64,
    pub tokens: u64,
}

impl ops::AddAssign for Replayed {
    fn add_assign(&mut self, more: Self) {
        self.admitted += more.admitted;
        self.refused += more.refused;
        self.tokens += more.tokens;
    }
}

/// Its thread ends with the trace, or with the process.
#[derive(Default)]
pub(super) struct Traffic(Arc<Mutex<Replayed>>);

struct Stream {
    permit: Permit,
    prompt: Option<u64>,
    output_left: u64,
}

impl Traffic {
    /// The gates take the requests in turn.
    pub(super) fn play(
        &self,
        gates: Vec<Gate>,
        key: String,
        trace: Vec<Request>,
    ) -> io::Result<()> {
        let total = Arc::clone(&self.0);
        let play = move || {
            let mut coming = trace.iter().zip(gates.iter().cycle()).peekable();
            let (start, mut streams) = (Instant::now(), Vec::new());
            while coming.peek().is_some() || !streams.is_empty() {
                let (now, mut step) = (start.elapsed(), Replayed::default());
                while let Some((request, gate)) = coming.next_if(|(it, _)| it.arrival <= now) {
                    match gate.admit_ignoring_scope(&key) {
                        Ok(permit) => {
                            let (prompt, output_left) = (Some(request.prompt), request.output);
                            streams.push(Stream { permit, prompt, output_left });
                            step.admitted += 1;
                        }
                        Err(_) => step.refused += 1,
                    }
                }
                streams.retain_mut(|stream| stream.step(&mut step));
                *total.lock().unwrap_or_else(PoisonError::into_inner) += step;
                thread::sleep(STEP);
            }
        };
        thread::Builder::new().spawn(play).map(drop)
    }

    pub(super) fn so_far(&self) -> Replayed {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Stream {
    /// Returns whether it goes on.
    fn step(&mut self, replayed: &mut Replayed) -> bool {
        let tokens = self.prompt.unwrap_or(1);
        let verdict = self.permit.spend(tokens);
        if verdict.is_allowed() {
            replayed.tokens += tokens;
            self.output_left -= u64::from(self.prompt.take().is_none());
        }
        replayed.refused += u64::from(verdict.is_final());
        !verdict.is_final() && (self.prompt.is_some() || self.output_left > 0)
    }
}
