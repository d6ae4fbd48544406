//! Checks some permits over and over, and notes when one was last allowed.
//!
//! The clock is read before each check, so an Allow that counts as late really was.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use gate_core::Permit;
use gate_core::protocol::Instant;

const PERIOD: Duration = Duration::from_millis(2);

/// Its thread ends when it is dropped.
#[derive(Default)]
pub(super) struct Probe {
    /// Every access is Relaxed, since the time publishes nothing but itself.
    last_allow_ns: Arc<AtomicU64>,
}

impl Probe {
    pub(super) fn start(permits: Vec<Permit>) -> io::Result<Self> {
        let probe = Self::default();
        let last_allow_ns = Arc::downgrade(&probe.last_allow_ns);
        thread::Builder::new().spawn(move || run(&permits, &last_allow_ns))?;
        Ok(probe)
    }

    /// Zero if none has been.
    pub(super) fn last_allow_ns(&self) -> u64 {
        self.last_allow_ns.load(Relaxed)
    }
}

fn run(permits: &[Permit], last_allow_ns: &Weak<AtomicU64>) {
    while let Some(last_allow_ns) = last_allow_ns.upgrade() {
        let began = Instant::now();
        if permits.iter().any(|permit| permit.check().is_allowed()) {
            last_allow_ns.store(began.as_nanos(), Relaxed);
        }
        thread::sleep(PERIOD);
    }
}
