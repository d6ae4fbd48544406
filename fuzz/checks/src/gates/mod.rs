//! Gates' messages, true or false, into a control plane whose operator keeps changing grants.
//!
//! What each gate was sent and has said is kept here, and the control plane is held to that.

mod gate;

use std::time::Duration;

use arbitrary::Arbitrary;
use gate_core::protocol::wire;
use model::api::{Action, ActionRequest, Grant, NewGrant, Outcome, Receipt, State};

use self::gate::{Gate, HelloFlaw, Message};
use crate::rig::{Pending, Rig};
use crate::{Below, Number, Rarely, Script};

const GATES: u8 = 3;
/// Names and budgets.
const GRANTS: [(&str, Option<u64>); 4] =
    [("team", Some(200)), ("team/a", None), ("team/b", Some(80)), ("free", None)];

#[derive(Arbitrary, Debug)]
pub enum Step {
    Connect {
        gate: Below<GATES>,
        resume: bool,
        flaw: Rarely<HelloFlaw>,
    },
    Send(Below<GATES>, Message),
    /// Confirms all that it was sent, and gets a lease.
    CatchUp(Below<GATES>),
    Restart,
    Disconnect(Below<GATES>),
    Wait {
        millis: u8,
    },
    Act {
        grant: Below<4>,
        action: Below<13>,
        tokens: Number,
    },
}

pub fn run(script: Script<Step>) {
    let mut world = World::new();
    for number in 0..2 {
        world.take(Step::Connect { gate: Below(number), resume: false, flaw: Rarely(None) });
        world.take(Step::CatchUp(Below(number)));
        // Siblings borrow, so that their parent's budget is contended from the first step.
        let (grant, want) = (Below(number + 1), Number(100));
        world.send(Below(number), Message::Ask { grant, need: Number(60), want });
        let gate = &world.gates[usize::from(number)];
        assert!(gate.is_leased_before(u64::MAX, world.now), "a sound gate got no lease");
        assert!(gate.kept(world.ids[grant.index()]) >= 60, "a sound gate got no loan");
    }
    script.0.into_iter().for_each(|step| world.take(step));

    world.wait(2 * Rig::LEASE);
    assert!(world.writes.is_empty(), "gates held up a write past its fence");
    for &id in &world.receipts {
        world.check_outcomes(&world.rig.receipt(id).expect("a stored receipt"));
    }
}

struct World {
    rig: Rig,
    now: Duration,
    gates: [Gate; GATES as usize],
    /// In the order of `GRANTS`.
    ids: [u64; GRANTS.len()],
    grants: Vec<Grant>,
    writes: Vec<Pending>,
    receipts: Vec<u64>,
}

impl World {
    fn new() -> Self {
        let mut rig = Rig::start();
        for (name, budget) in GRANTS {
            let owner = Some("ops".to_owned());
            rig.create(NewGrant { name: name.to_owned(), owner, budget, ..<_>::default() }, name);
        }
        let grants = rig.grants();
        let ids = GRANTS.map(|(name, _)| id(grants.iter().find(|it| it.name == name).expect(name)));
        let (gates, (now, writes, receipts)) = (std::array::from_fn(Gate::new), Default::default());
        Self { rig, now, gates, ids, grants, writes, receipts }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Connect { gate, resume, flaw } => {
                self.gates[gate.index()].connect(&mut self.rig, resume, flaw.0);
                self.observe();
            }
            Step::Send(gate, message) => self.send(gate, message),
            Step::CatchUp(gate) => {
                while self.gates[gate.index()].has_unconfirmed() {
                    self.send(gate, Message::Confirm(Rarely(None)));
                }
                self.send(gate, Message::Heartbeat(Number(1)));
            }
            Step::Disconnect(gate) => {
                self.gates[gate.index()].disconnect(&mut self.rig);
                self.observe();
            }
            Step::Wait { millis } => self.wait(Duration::from_millis(8 * u64::from(millis))),
            Step::Act { grant, action, tokens: Number(tokens) } => {
                let action = Action::ALL[action.index()];
                let unlimited = action == Action::SetBudget && tokens == 0;
                let has_tokens = matches!(action, Action::TopUp | Action::SetBudget) && !unlimited;
                let tokens = has_tokens.then_some(tokens);
                let request = ActionRequest { tokens, unlimited, ..<_>::default() };
                self.writes.push(self.rig.act(GRANTS[grant.index()].0, action, request));
                self.grants = self.rig.grants();
                self.observe();
            }
            Step::Restart => {
                self.rig.restart();
                self.writes.clear();
                self.gates.iter_mut().for_each(Gate::forget_usage);
                self.observe();
            }
        }
    }

    fn send(&mut self, gate: Below<GATES>, message: Message) {
        let message = self.gates[gate.index()].compose(message, &self.ids, self.rig.revision());
        let Some(message) = message else { return };
        self.gates[gate.index()].send(&mut self.rig, message, self.now);
        self.observe();
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.rig.advance(time);
        self.observe();
    }

    fn observe(&mut self) {
        let before = std::mem::replace(&mut self.grants, self.rig.grants());
        let terms = |grant: &Grant| {
            // What a gate spends may use up a limit.
            let is_open =
                matches!(grant.state, State::Active | State::Throttled | State::Exhausted);
            ((!is_open).then_some(grant.state), grant.version, grant.budget)
        };
        assert!(
            before.iter().map(terms).eq(self.grants.iter().map(terms)),
            "a gate changed a grant"
        );
        let loans = self.gates.iter_mut().flat_map(|gate| gate.listen(self.now));
        let loans = Vec::from_iter(loans);
        self.check_budgets(&loans);
        for answer in self.take_answers() {
            assert!(answer.complete, "an incomplete answer to a write with no time-out");
            for gate in &self.gates {
                let may_allow = gate.is_leased_before(answer.id, self.now);
                assert!(
                    !may_allow || gate.confirmed >= answer.id,
                    "complete without {}",
                    gate.name
                );
            }
            self.check_outcomes(&answer);
            self.receipts.push(answer.id);
        }
    }

    fn take_answers(&mut self) -> Vec<Receipt> {
        let mut receipts = Vec::new();
        self.writes.retain_mut(|write| write.answer().map(|it| receipts.extend(it)).is_none());
        receipts
    }

    fn check_outcomes(&self, receipt: &Receipt) {
        for outcome in &receipt.gates {
            let gate = self.gates.iter().find(|gate| gate.name == outcome.gate).expect("a gate");
            let is_true = outcome.outcome != Outcome::Confirmed || gate.confirmed >= receipt.id;
            assert!(is_true, "{} never confirmed {}", gate.name, receipt.id);
            assert!([None, Some(0), Some(gate.mark)].contains(&outcome.cut), "another gate's cuts");
        }
    }

    fn check_budgets(&self, loans: &[wire::Slice]) {
        for grant in &self.grants {
            let top = self.ids.iter().position(|it| *it == id(grant)).expect("a known grant");
            let below = self.ids.iter().zip(GRANTS).filter(|it| it.1.0.starts_with(GRANTS[top].0));
            let below = Vec::from_iter(below.map(|(id, _)| *id));
            let out = self.gates.iter().flat_map(|gate| below.iter().map(|id| gate.kept(*id)));
            let out = out.fold(0, u64::saturating_add);
            let booked = grant.spent.saturating_add(grant.lent).saturating_add(grant.unaccounted);
            assert!(out <= booked, "gates have {out} of {}, and the ledger {booked}", grant.name);
            if loans.iter().any(|loan| below.contains(&loan.grant)) {
                assert!(grant.budget.is_none_or(|it| out <= it), "lent {out} of {grant:?}");
            }
        }
    }
}

fn id(grant: &Grant) -> u64 {
    u64::from_str_radix(&grant.id, 16).expect("an id")
}
