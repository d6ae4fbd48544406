//! Gates that observe. Under every fault they refuse nothing, until they are given a gate's token.

use gate_core::{LinkError, Verdict};

use super::oracle::MODEL;
use super::trace::Seen;
use super::world::World;

const MOST_REQUESTS: usize = 3;

impl World {
    /// Its engine's turn. It spends no tokens, since no budget or rate would bound them.
    pub(super) fn observe(&mut self, number: usize) {
        let keys = self.oracle.keys();
        let key = keys.get(self.index(keys.len() + 1)).copied();
        key.inspect(|key| self.oracle.observed(number, *key));
        let key = key.map_or("unknown".to_owned(), |it| it.secret());
        let (now, gate) = (self.now, self.gate(number));
        let admitted = gate.at(now).admit(&key, MODEL);
        gate.observed.push_back(admitted.expect("an observer refused a request"));
        gate.observed.drain(..gate.observed.len().saturating_sub(MOST_REQUESTS));
        for permit in &gate.observed {
            assert_eq!(gate.at(now).check(permit), Verdict::Allow, "gate-{number} only observes");
        }
        let is_stale = gate.lease_end(now).is_none();
        self.trace.count_if(is_stale, Seen::ObservedWithoutALease);
        // A clone would go on under the old token, which the control plane refuses.
        if self.one_in(40) && !self.oracle.is_clone(number) {
            self.enforce(number);
        }
    }

    pub(super) fn enforce_everywhere(&mut self) {
        Vec::from_iter(self.gates.keys().copied()).into_iter().for_each(|it| self.enforce(it));
    }

    fn enforce(&mut self, number: usize) {
        if std::mem::take(&mut self.gate(number).has_observer_token) {
            trace!(self, "gate-{number} is given a gate's token");
            self.trace.count(Seen::ObserverBeganToEnforce);
            self.hang_up(number, LinkError::Silent);
            self.gate(number).state.handle_new_credentials(false);
        }
    }
}
