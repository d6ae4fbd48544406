//! The real driver, plane, ledger, gates and token path, in a world that one seed decides.
//!
//! There is one thread. Each driver runs as it does in production, in a coroutine that yields to the
//! rest of the world whenever it waits for its host or its store. A crash unwinds out of the call.
//! `docs/contributing/simulation.md` lists the faults and the checks.

#![cfg(test)]

#[macro_use]
mod trace;

mod aside;
mod deployment;
mod disk;
mod engine;
mod faults;
mod gate;
mod healing;
mod injection;
mod limits;
mod machine;
mod network;
mod observer;
mod operator;
mod oracle;
mod process;
mod scenarios;
mod seeds;
mod sharing;
mod tools;
mod world;

use std::cell::{RefCell, RefMut};
use std::rc::Rc;
use std::sync::mpsc;

use corosensei::Coroutine;
use driver::{Job, View};
use model::api::Receipt;

use self::machine::Machine;
use self::oracle::Order;
use self::trace::Trace;
use self::world::{MILLISECOND, Micros, SECOND, World};

/// Far longer than any recovery takes. What has not happened by then never will.
const TIMEOUT: Micros = 20 * SECOND;

struct Simulation {
    world: Rc<RefCell<World>>,
    /// One for each of the world's servers.
    machines: Vec<Coroutine<(), (), ()>>,
}

impl Simulation {
    /// A founded store, with no gates, grants or faults yet. Several servers share it, as on etcd.
    fn new(seed: u64, lease: Micros, servers: usize, trace: Trace) -> Self {
        let world = Rc::new(RefCell::new(World::new(seed, lease, servers, trace)));
        let boot = |number| {
            let world = Rc::clone(&world);
            Coroutine::new(move |yielder, ()| Machine { world: &world, yielder, number }.run())
        };
        Self { machines: (0..servers).map(boot).collect(), world }
    }

    fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    fn run_for(&mut self, time: Micros) {
        let end = self.world().now + time;
        loop {
            let Some(number) = self.world().run_until_a_server_wakes(end) else { return };
            self.machines[number].resume(());
        }
    }

    /// Looks at growing intervals, so that a long wait costs few of the driver's steps.
    fn wait_for<T>(&mut self, what: &str, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        let (start, mut interval) = (self.world().now, MILLISECOND);
        loop {
            if let Some(found) = look(self) {
                return found;
            }
            assert!(self.world().now < start + TIMEOUT, "still waiting for {what}");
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
        let number = self.world().any_server();
        self.read_on(number, read)
    }

    fn read_on<T: Send + 'static>(
        &mut self,
        number: usize,
        read: impl FnOnce(&View<'_>) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        let job = Job::Read(Box::new(move |view| _ = reply.send(read(view))));
        self.world().servers[number].submit(job);
        self.wait_for("a read", |_| match answer.try_recv() {
            Err(mpsc::TryRecvError::Empty) => None,
            outcome => Some(outcome.ok()),
        })
    }
}
