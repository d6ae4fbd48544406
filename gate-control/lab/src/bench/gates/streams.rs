//! Keeps gates as busy as engines at a full batch. Each stream has a key of its own, and is one
//! request after another: admitted, charged its prompt, charged a token at each step, and ended.
//!
//! One thread steps all the gates of a process, with one batch call for each.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, ops, thread};

use gate_core::{Gate, Permit, Reason, Verdict};
use serde::{Deserialize, Serialize};

/// What each stream does.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StreamLoad {
    pub tokens_per_second: u32,
    /// Of each request.
    pub prompt_tokens: u64,
    pub output_tokens: u64,
}

/// What became of the streams' steps and requests.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Served {
    /// Output tokens.
    pub tokens_allowed: u64,
    /// Steps that were held as `refilling`, and how many of those were to charge a prompt.
    pub tokens_waited: u64,
    pub prompts_waited: u64,
    /// Steps that were denied, or held for another reason.
    pub tokens_refused: u64,
    pub requests_admitted: u64,
    pub requests_finished: u64,
    pub admissions_refused: u64,
    /// Requests that ended because their gate was stale for longer than the outage grace.
    pub ended_stale: u64,
    /// The longest that a step found its gate to have been stale.
    pub longest_stale_ms: u64,
}

impl Served {
    /// In percent, of all steps.
    pub fn share(&self, steps: u64) -> f64 {
        let all = self.tokens_allowed + self.tokens_waited + self.tokens_refused;
        100.0 * steps as f64 / all.max(1) as f64
    }
}

impl ops::AddAssign for Served {
    fn add_assign(&mut self, more: Self) {
        self.tokens_allowed += more.tokens_allowed;
        self.tokens_waited += more.tokens_waited;
        self.prompts_waited += more.prompts_waited;
        self.tokens_refused += more.tokens_refused;
        self.requests_admitted += more.requests_admitted;
        self.requests_finished += more.requests_finished;
        self.admissions_refused += more.admissions_refused;
        self.ended_stale += more.ended_stale;
        self.longest_stale_ms = self.longest_stale_ms.max(more.longest_stale_ms);
    }
}

/// Its thread ends with the process.
#[derive(Default)]
pub(super) struct Streams(Arc<Mutex<Served>>);

impl Streams {
    /// `keys` has a list for each gate.
    pub(super) fn start(
        &self,
        gates: &[Gate],
        keys: Vec<Vec<String>>,
        load: StreamLoad,
    ) -> io::Result<()> {
        let batch = |(gate, keys): (&Gate, _)| Batch::new(gate.clone(), keys, load);
        let mut batches = Vec::from_iter(gates.iter().zip(keys).map(batch));
        let (total, period) =
            (Arc::clone(&self.0), Duration::from_secs(1) / load.tokens_per_second);
        let run = move || {
            let mut due = Instant::now();
            loop {
                let mut served = Served::default();
                batches.iter_mut().for_each(|batch| batch.step(&mut served));
                *total.lock().unwrap_or_else(PoisonError::into_inner) += served;
                // An engine that is late does not make its steps up.
                due = Instant::now().max(due + period);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        };
        thread::Builder::new().spawn(run).map(drop)
    }

    /// Since the last call.
    pub(super) fn take(&self) -> Served {
        mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// One gate's streams. `running`, `permits` and `charges` are in the same order.
struct Batch {
    gate: Gate,
    load: StreamLoad,
    queued: Vec<Request>,
    running: Vec<Request>,
    permits: Vec<Permit>,
    charges: Vec<u64>,
    verdicts: Vec<Verdict>,
}

struct Request {
    key: String,
    is_prompt_charged: bool,
    output_left: u64,
}

impl Batch {
    /// The first requests differ in length, so that they do not all end together ever after.
    fn new(gate: Gate, keys: Vec<String>, load: StreamLoad) -> Self {
        let streams = keys.len() as u64;
        let request = |(number, key)| Request {
            key,
            is_prompt_charged: false,
            output_left: 1 + number * load.output_tokens / streams,
        };
        Self {
            gate,
            load,
            queued: (0..).zip(keys).map(request).collect(),
            running: Vec::new(),
            permits: Vec::new(),
            charges: Vec::new(),
            verdicts: Vec::new(),
        }
    }

    fn step(&mut self, served: &mut Served) {
        self.admit(served);
        self.verdicts.resize(self.permits.len(), Verdict::Deny(Reason::Internal));
        if !self.gate.spend_batch(&self.permits, &self.charges, &mut self.verdicts) {
            let stale_for = self.gate.status().stale_for.map_or(0, model::time::millis);
            served.longest_stale_ms = served.longest_stale_ms.max(stale_for);
        }
        // Backwards, since an ended request's place goes to the last.
        for at in (0..self.permits.len()).rev() {
            if self.advance(at, served) {
                self.permits.swap_remove(at);
                self.charges.swap_remove(at);
                let (key, output_left) =
                    (self.running.swap_remove(at).key, self.load.output_tokens);
                self.queued.push(Request { key, is_prompt_charged: false, output_left });
            }
        }
    }

    fn admit(&mut self, served: &mut Served) {
        for request in mem::take(&mut self.queued) {
            if let Ok(permit) = self.gate.admit(&request.key, "bench") {
                served.requests_admitted += 1;
                self.running.push(request);
                self.permits.push(permit);
                self.charges.push(self.load.prompt_tokens + 1);
            } else {
                served.admissions_refused += 1;
                self.queued.push(request);
            }
        }
    }

    /// Takes in one request's verdict, and returns whether the request has ended.
    fn advance(&mut self, at: usize, served: &mut Served) -> bool {
        let request = &mut self.running[at];
        match self.verdicts[at] {
            Verdict::Allow => {
                (request.is_prompt_charged, self.charges[at]) = (true, 1);
                request.output_left -= 1;
                served.tokens_allowed += 1;
                served.requests_finished += u64::from(request.output_left == 0);
                request.output_left == 0
            }
            Verdict::Hold(Reason::Refilling | Reason::Throttled) => {
                served.tokens_waited += 1;
                served.prompts_waited += u64::from(!request.is_prompt_charged);
                false
            }
            refusal => {
                let must_end = self.permits[at].must_end(refusal);
                served.tokens_refused += 1;
                served.ended_stale += u64::from(must_end && !refusal.is_final());
                must_end
            }
        }
    }
}
