//! A control plane's messages, sound or not, into one gate whose engine keeps checking.

mod oracle;
mod steps;

use std::time::Duration;

use gate_core::protocol::wire::{self, down};
use gate_core::protocol::{GateState, Instant, VERSION};
use gate_core::{LinkError, Permit, Verdict};
use prost::Message;

use self::oracle::{Oracle, Watched};
pub use self::steps::Step;
use self::steps::{LEASE_MS, MODELS, ORIGIN, Update, key};
use crate::{Below, Number, Script, pick};

pub fn run(script: Script<Step>) {
    let mut world = World::new();
    world.heal();
    script.0.into_iter().for_each(|step| world.take(step));
    world.spend_batch(0);
    if !world.oracle.closed {
        world.heal();
    }
}

struct World {
    state: GateState,
    now: Instant,
    oracle: Oracle,
    permits: Vec<(Permit, Watched)>,
    history: u64,
}

impl World {
    fn new() -> Self {
        let now = Instant::default();
        let state = GateState::simulated("fuzz", [0; 16], now).expect("a gate");
        Self { state, now, oracle: Oracle::default(), permits: Vec::new(), history: 0 }
    }

    /// Whatever came before, a restored control plane is followed. So denying all would not pass.
    fn heal(&mut self) {
        self.history = self.history.max(self.oracle.position.history) + 1;
        self.connect(false, |_| {});
        let update = Update::everything().to_wire(&self.oracle);
        let settled = self.oracle.ever_held.clone();
        self.deliver(Some(down::Kind::Update(wire::Update { settled, ..update })));
        self.renew(0, |_| {});
        let admitted = self.state.at(self.now).admit(key(0, 0), MODELS[0]);
        admitted.expect("a sound stream must end in an admission");
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Connect { known, restored, flaw } => {
                self.history += u64::from(restored.0.is_some());
                self.connect(known, |welcome| flaw.0.iter().for_each(|it| it.spoil(welcome)));
            }
            Step::Disconnect => self.disconnect(LinkError::Silent),
            Step::Update(update) => self.update(update),
            Step::Hold(hold) => self.deliver(Some(down::Kind::Hold(hold.to_wire()))),
            Step::Renew { age, wall, hold, flaw } => self.renew(age.index(), |lease| {
                lease.wall_ns = wall.0.into();
                lease.holds.extend(hold.0.map(|hold| hold.to_wire()));
                flaw.0.iter().for_each(|it| it.spoil(lease));
            }),
            Step::Raw(bytes) => _ = wire::Down::decode(&*bytes).map(|down| self.deliver(down.kind)),
            Step::Wait { millis } => {
                self.now = self.now + Duration::from_millis(4 * u64::from(millis));
                self.tick();
            }
            Step::Admit { grant: Below(id), key: Below(version), model } => {
                let (key, model) = (key(id.into(), version), MODELS[model.index()]);
                if let Ok(permit) = self.state.at(self.now).admit(&key, model) {
                    let watched = self.oracle.admitted(&permit, &key, model, self.now);
                    self.permits.push((permit, watched));
                }
            }
            Step::Attach { grant: Below(id), generation: Below(generation), ahead } => {
                let wire::Position { history, revision, .. } = self.oracle.position;
                let revision = revision.saturating_add(ahead.0.into());
                let ticket = format!("t1.{id:x}.{generation:x}.{history:x}.{revision:x}");
                let ticket = ticket.parse().expect("a ticket");
                let permit = self.state.gate().attach_ignoring_scope(ticket);
                self.permits.push((permit, Watched::attached(id.into(), generation.into())));
            }
            Step::Spend { permit, tokens: Number(tokens) } => {
                if let Some((permit, watched)) = pick(&mut self.permits, permit) {
                    let verdict = self.state.at(self.now).spend(permit, tokens);
                    self.oracle.judged(watched, verdict, tokens, self.now);
                }
            }
            Step::SpendBatch { tokens } => self.spend_batch(tokens.0.into()),
            Step::Drop { permit } if usize::from(permit.0) < self.permits.len() => {
                self.permits.remove(permit.index());
            }
            Step::Close(rarely) if rarely.0.is_some() => {
                self.state.handle_close(self.now);
                self.oracle.closed = true;
                self.listen();
            }
            Step::Drop { .. } | Step::Close(_) => {}
        }
    }

    fn connect(&mut self, known: bool, spoil: impl FnOnce(&mut wire::Welcome)) {
        self.state.handle_connected(self.now);
        self.oracle.connected();
        let history = self.history;
        let mut welcome = wire::Welcome {
            protocol: VERSION,
            origin: ORIGIN,
            history,
            lease_ms: LEASE_MS,
            known,
            starts_over: false,
            fleet_secret: Vec::new(),
        };
        spoil(&mut welcome);
        self.deliver(Some(down::Kind::Welcome(welcome)));
    }

    fn update(&mut self, update: Update) {
        let update = update.to_wire(&self.oracle);
        self.deliver(Some(down::Kind::Update(update)));
    }

    /// Answers the latest heartbeat, or one that many before it.
    fn renew(&mut self, age: usize, spoil: impl FnOnce(&mut wire::Lease)) {
        self.tick();
        let (nonce, revision) = (self.oracle.nonce(age), self.oracle.position.revision);
        let mut lease = wire::Lease { nonce, revision, lease_ms: LEASE_MS, ..<_>::default() };
        spoil(&mut lease);
        self.deliver(Some(down::Kind::Lease(lease)));
    }

    fn spend_batch(&mut self, tokens: u64) {
        let permits = Vec::from_iter(self.permits.iter().map(|(permit, _)| permit));
        let mut verdicts = vec![Verdict::Allow; permits.len()];
        let amounts = vec![tokens; permits.len()];
        let all = self.state.at(self.now).spend_batch(&permits, &amounts, &mut verdicts);
        assert_eq!(all, verdicts.iter().all(|verdict| verdict.is_allowed()));
        for ((_, watched), verdict) in self.permits.iter_mut().zip(verdicts) {
            self.oracle.judged(watched, verdict, tokens, self.now);
        }
    }

    /// An error does not disconnect here, since the gate must refuse what follows by itself.
    fn deliver(&mut self, kind: Option<down::Kind>) {
        let outcome = self.state.handle_message(wire::Down { kind: kind.clone() }, self.now);
        let watched = self.permits.iter_mut().map(|(_, watched)| watched);
        self.oracle.delivered(kind, outcome.is_ok(), watched);
        self.listen();
    }

    fn tick(&mut self) {
        let outcome = self.state.handle_timeout(self.now);
        self.listen();
        if let Err(cause) = outcome {
            self.disconnect(cause);
        }
    }

    fn disconnect(&mut self, cause: LinkError) {
        self.state.handle_disconnected(cause);
        self.oracle.disconnected();
    }

    fn listen(&mut self) {
        while let Some(message) = self.state.poll_message() {
            self.oracle.heard(message.kind.expect("a kind"), self.now);
        }
    }
}
