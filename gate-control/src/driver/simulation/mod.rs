//! The real driver, plane, ledger, replicas and token path, in a world that one seed decides.
//!
//! There is one thread. The driver runs as it does in production, and whenever it waits for its host
//! or its store, the rest of the world runs inside that call. A crash unwinds out of the call.
//! `docs/testing.md` lists the faults and the checks.

#[macro_use]
mod trace;

mod disk;
mod engine;
mod faults;
mod gate;
mod healing;
mod machine;
mod network;
mod operator;
mod oracle;
mod scenarios;
mod seeds;
mod server;
mod world;

use std::cell::{RefCell, RefMut};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::{Arc, mpsc};

use self::machine::{Crash, Machine};
use self::oracle::Order;
use self::trace::Trace;
use self::world::{MILLISECOND, Micros, SECOND, World};
use super::{Driver, Host, Job, View};
use crate::api::types::Receipt;

/// Far longer than any recovery takes. What has not happened by then never will.
const PATIENCE: Micros = 20 * SECOND;

struct Simulation {
    machine: Machine,
    /// Absent while the control plane's process is.
    driver: Option<Driver<Machine>>,
}

impl Simulation {
    /// A founded store, with no gates, grants or faults yet.
    fn new(seed: u64, lease: Micros, trace: Trace) -> Self {
        let world = World::new(seed, lease, trace);
        Self { machine: Machine(Rc::new(RefCell::new(world))), driver: None }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.machine.0.borrow_mut()
    }

    fn run_for(&mut self, time: Micros) {
        let end = self.world().now + time;
        self.world().server.horizon = end;
        while self.world().now < end {
            match catch_unwind(AssertUnwindSafe(|| self.turn())) {
                Ok(()) => {}
                Err(cause) if cause.is::<Crash>() => self.driver = None,
                Err(failure) => resume_unwind(failure),
            }
        }
    }

    /// Looks at growing intervals, so that a long wait costs few of the driver's steps.
    fn wait_for<T>(&mut self, what: &str, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        let (start, mut interval) = (self.world().now, MILLISECOND);
        loop {
            if let Some(found) = look(self) {
                return found;
            }
            assert!(self.world().now < start + PATIENCE, "still waiting for {what}");
            self.run_for(interval);
            interval = (2 * interval).min(100 * MILLISECOND);
        }
    }

    /// Gives an order, and returns its complete receipt.
    fn order(&mut self, order: Order) -> Receipt {
        let id = self.world().give(order);
        self.receipt(id)
    }

    fn receipt(&mut self, order: usize) -> Receipt {
        let answer = self.wait_for("a receipt", |sim| sim.world().operator.answer(order).cloned());
        answer.expect("the order was refused")
    }

    /// Reads as the API does. `None` if the control plane is not serving.
    fn read<T: Send + 'static>(
        &mut self,
        read: impl FnOnce(&View<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.world().server.submit(Job::Read(Box::new(move |view| _ = reply.send(read(view)))));
        self.wait_for("a read", |_| match answer.try_recv() {
            Err(mpsc::TryRecvError::Empty) => None,
            outcome => Some(outcome.ok()),
        })
    }

    fn turn(&mut self) {
        let machine = self.machine.clone();
        let is_serving = match &mut self.driver {
            Some(driver) => driver.turn(&mut self.machine).is_continue(),
            None => {
                let Some(settings) = self.world().await_start() else { return };
                self.driver = Driver::begin(machine.clone(), settings, || machine.now()).ok();
                let herald = self.driver.as_ref().map(|driver| Arc::clone(&driver.herald));
                self.world().server.herald = herald.unwrap_or_default();
                self.driver.is_some()
            }
        };
        if !is_serving {
            self.world().end_process();
            self.driver = None;
        }
    }
}
