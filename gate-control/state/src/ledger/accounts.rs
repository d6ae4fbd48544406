//! Gates, and what each has borrowed and spent.
//!
//! A grant's usage is the sum of the accounts at and below it. Each change moves the difference up
//! the tree, so a repeated report changes nothing.

use jiff::Timestamp;

use super::grant::Usage;
use super::{GateId, GrantId, Ledger, RowKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    pub id: GateId,
    pub name: String,
    pub standing: Standing,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// May be granted a lease.
    Enrolled,
    /// Gets no new lease, but may still hold one.
    StruckOff,
    /// Holds no lease.
    Lost,
}

/// One grant's tokens at one gate. Every count only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Account {
    pub lent: u64,
    pub returned: u64,
    pub spent: u64,
    pub unmetered: u64,
}

impl Account {
    pub(crate) fn outstanding(self) -> u64 {
        self.lent.saturating_sub(self.returned).saturating_sub(self.spent)
    }

    /// The later of two readings, in whichever order they came.
    pub(crate) fn merged(self, other: Self) -> Self {
        Self {
            lent: self.lent.max(other.lent),
            returned: self.returned.max(other.returned),
            spent: self.spent.max(other.spent),
            unmetered: self.unmetered.max(other.unmetered),
        }
    }

    fn usage(self, standing: Standing) -> Usage {
        let (spent, out) = (self.spent.saturating_add(self.unmetered), self.outstanding());
        match standing {
            Standing::Lost => Usage { spent, lent: 0, unaccounted: out },
            _ => Usage { spent, lent: out, unaccounted: 0 },
        }
    }
}

impl Ledger {
    pub fn gate(&self, id: GateId) -> Option<&Gate> {
        self.gates.get(&id)
    }

    pub fn gates(&self) -> impl Iterator<Item = &Gate> {
        self.gates.values()
    }

    /// The gates that may hold a lease.
    pub(crate) fn leaseholders(&self) -> impl Iterator<Item = &Gate> {
        self.gates().filter(|gate| gate.standing != Standing::Lost)
    }

    pub(crate) fn is_enrolled(&self, id: GateId) -> bool {
        self.gate(id).is_some_and(|gate| gate.standing == Standing::Enrolled)
    }

    pub fn account(&self, gate: GateId, grant: GrantId) -> Account {
        self.accounts.get(&(gate, grant)).copied().unwrap_or_default()
    }

    /// Every account with tokens out.
    pub fn slices(&self) -> impl Iterator<Item = (GateId, GrantId)> {
        self.slices.iter().copied()
    }

    pub(crate) fn slices_of(&self, gate: GateId) -> impl Iterator<Item = GrantId> {
        self.slices.range((gate, GrantId::MIN)..=(gate, GrantId::MAX)).map(|(_, grant)| *grant)
    }

    /// Merges a reading into an account. Since that is idempotent, it may run ahead of its event.
    pub(crate) fn account_for(&mut self, gate: GateId, grant: GrantId, reading: Account) {
        let Some(standing) = self.gate(gate).map(|gate| gate.standing) else { return };
        if self.tree.get(grant).is_some_and(|grant| grant.is_current()) {
            let before = self.account(gate, grant);
            let after = before.merged(reading);
            self.shift(grant, before.usage(standing), after.usage(standing));
            self.will_change(RowKey::Account(gate, grant));
            self.file(gate, grant, Some(after));
        }
    }

    pub(super) fn enrol(&mut self, id: GateId, name: &str, at: Timestamp) {
        let new = || Gate { id, name: name.to_owned(), standing: Standing::Enrolled, since: at };
        self.will_change(RowKey::Gate(id));
        self.gates.entry(id).or_insert_with(new);
        self.set_standing(id, Standing::Enrolled, at);
    }

    pub(super) fn set_standing(&mut self, id: GateId, standing: Standing, at: Timestamp) {
        self.will_change(RowKey::Gate(id));
        let Some(gate) = self.gates.get_mut(&id) else { return };
        let before = std::mem::replace(&mut gate.standing, standing);
        gate.since = at;
        for grant in self.slices_of(id).collect::<Vec<_>>() {
            let account = self.account(id, grant);
            self.shift(grant, account.usage(before), account.usage(standing));
        }
    }

    /// `settled` says that the gate has reported all that it spent.
    pub(super) fn remove_gate(&mut self, id: GateId, settled: bool) {
        let accounts = self.accounts.range((id, GrantId::MIN)..=(id, GrantId::MAX));
        for grant in accounts.map(|((_, grant), _)| *grant).collect::<Vec<_>>() {
            self.close_account(id, grant, settled);
        }
        self.will_change(RowKey::Gate(id));
        self.gates.remove(&id);
    }

    /// Gates forget an archived grant, so whatever they still hold of it can never be settled.
    pub(super) fn close_accounts_of(&mut self, grant: GrantId) {
        for gate in self.gates.keys().copied().collect::<Vec<_>>() {
            self.close_account(gate, grant, false);
        }
    }

    pub(super) fn file(&mut self, gate: GateId, grant: GrantId, account: Option<Account>) {
        let key = (gate, grant);
        match account {
            Some(account) => self.accounts.insert(key, account),
            None => self.accounts.remove(&key),
        };
        match account.map_or(0, Account::outstanding) {
            0 => self.slices.remove(&key),
            _ => self.slices.insert(key),
        };
    }

    /// Drops the account, and leaves its totals in the tree.
    fn close_account(&mut self, gate: GateId, grant: GrantId, settled: bool) {
        let standing = self.gate(gate).map(|gate| gate.standing);
        let Some((standing, &account)) = standing.zip(self.accounts.get(&(gate, grant))) else {
            return;
        };
        let mut left = account.usage(Standing::Lost);
        if settled {
            left.unaccounted = 0;
        }
        self.shift(grant, account.usage(standing), left);
        self.will_change(RowKey::Account(gate, grant));
        self.file(gate, grant, None);
    }

    fn shift(&mut self, grant: GrantId, from: Usage, to: Usage) {
        for id in self.tree.ancestors(grant).map(|grant| grant.id).collect::<Vec<_>>() {
            self.will_change(RowKey::Grant(id));
            let Some(usage) = self.tree.usage_mut(id) else { continue };
            usage.spent = usage.spent.saturating_add(to.spent - from.spent);
            usage.lent = usage.lent.saturating_sub(from.lent).saturating_add(to.lent);
            usage.unaccounted =
                usage.unaccounted.saturating_sub(from.unaccounted).saturating_add(to.unaccounted);
        }
    }
}
