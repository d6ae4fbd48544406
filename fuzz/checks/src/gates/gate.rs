//! One gate that says whatever it is told to, and remembers what it was sent.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use arbitrary::Arbitrary;
use gate_core::protocol::VERSION;
use gate_core::protocol::wire::{self, Recall, down, up};
use prost::Message as _;

use crate::rig::{Rig, Stream};
use crate::{Below, Number, Rarely};

/// Each is true of the gate's accounts, but for what is `Rarely` there.
#[derive(Arbitrary, Debug)]
pub enum Message {
    Heartbeat(Number),
    Confirm(Rarely<Number>),
    Ask { grant: Below<4>, need: Number, want: Number },
    Settle { grant: Below<4>, returned: Number, spent: Number, unmetered: Rarely<Number> },
    Claim { grant: Below<5>, counts: [Number; 6] },
    Impact { age: Below<8>, open: Number },
    Goodbye,
    Raw(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
pub enum HelloFlaw {
    /// A grant's key, a token of another role, or neither.
    Token(Below<3>),
    Protocol(u32),
    Position {
        origin: Number,
        history: Number,
        revision: Number,
    },
}

#[derive(Default)]
pub struct Gate {
    pub name: String,
    /// The number of cuts in each of its reports, which no other gate gives.
    pub mark: u64,
    /// The latest revision that it was sent and then confirmed.
    pub confirmed: u64,
    link: Option<Link>,
    position: Option<wire::Position>,
    /// The revision that each lease named, and when it ends at the latest.
    leases: Vec<(u64, Duration)>,
    accounts: BTreeMap<u64, wire::Account>,
    /// What it had spent when it said goodbye.
    spent_before: BTreeMap<u64, u64>,
}

struct Link {
    stream: Stream,
    is_entitled: bool,
    heartbeat: Option<u64>,
    /// The revision that each unconfirmed part concludes with.
    unconfirmed: VecDeque<Option<u64>>,
    inbox: Vec<down::Kind>,
}

impl Gate {
    pub fn new(number: usize) -> Self {
        Self { name: format!("gate-{number}"), mark: number as u64 + 1, ..Self::default() }
    }

    pub fn connect(&mut self, rig: &mut Rig, resume: bool, flaw: Option<HelloFlaw>) {
        let (name, secret) = (self.name.clone(), self.name.clone().into_bytes());
        let position = self.position.clone().filter(|_| resume);
        let mut hello =
            wire::Hello { protocol: VERSION, secret, name, position, ..Default::default() };
        let mut token = "gate";
        match flaw {
            Some(HelloFlaw::Token(which)) => token = ["team", "admin", "nobody"][which.index()],
            Some(HelloFlaw::Protocol(protocol)) => hello.protocol = protocol,
            Some(HelloFlaw::Position { origin, history, revision }) => {
                let to = hello.position.get_or_insert_default();
                (to.origin, to.history, to.revision) = (origin.0, history.0, revision.0);
            }
            None => {}
        }
        let is_entitled = token == "gate" && hello.protocol == VERSION;
        // The old stream is left open, as it is after a partition.
        let (stream, (heartbeat, unconfirmed, inbox)) = (rig.connect(token, hello), <_>::default());
        self.link = Some(Link { stream, is_entitled, heartbeat, unconfirmed, inbox });
    }

    pub fn disconnect(&mut self, rig: &mut Rig) {
        if let Some(link) = self.link.take() {
            rig.disconnect(link.stream);
        }
    }

    pub fn compose(&self, message: Message, ids: &[u64], head: u64) -> Option<wire::Up> {
        let account = |index: usize| {
            let grant = ids.get(index).copied().unwrap_or_default();
            wire::Account { grant, ..self.accounts.get(&grant).cloned().unwrap_or_default() }
        };
        let report = |it| {
            up::Kind::Report(wire::Report {
                accounts: vec![it],
                impacts: vec![],
                observations: Vec::new(),
            })
        };
        let kind = match message {
            Message::Heartbeat(Number(nonce)) => up::Kind::Heartbeat(wire::Heartbeat { nonce }),
            Message::Confirm(Rarely(lie)) => {
                let due = self.link.as_ref()?.unconfirmed.front().copied().flatten();
                let revision = lie.map(|lie| lie.0).or(due).unwrap_or(head);
                up::Kind::Confirm(wire::Confirm { revision })
            }
            Message::Ask { grant, need: Number(need), want: Number(want) } => {
                report(wire::Account { need, want, ..account(grant.index()) })
            }
            Message::Settle { grant, returned, spent, unmetered } => {
                let mut account = account(grant.index());
                account.returned += returned.0.min(held(&account));
                account.spent += spent.0.min(held(&account));
                report(wire::Account { unmetered: unmetered.0.map_or(0, |it| it.0), ..account })
            }
            Message::Claim { grant, counts } => {
                let [lent, returned, spent, unmetered, need, want] = counts.map(|count| count.0);
                let grant = account(grant.index()).grant;
                let models =
                    vec![wire::ModelUsage { model: String::new(), prompt: spent, output: want }];
                report(wire::Account {
                    grant,
                    lent,
                    returned,
                    spent,
                    unmetered,
                    need,
                    want,
                    models,
                })
            }
            Message::Impact { age: Below(age), open: Number(open) } => {
                let revision = head.saturating_sub(age.into());
                let impacts =
                    vec![wire::Impact { revision, cut: self.mark, open, requests: Vec::new() }];
                up::Kind::Report(wire::Report {
                    accounts: Vec::new(),
                    impacts,
                    observations: Vec::new(),
                })
            }
            Message::Goodbye => up::Kind::Goodbye(wire::Goodbye {}),
            Message::Raw(bytes) => match wire::Up::decode(&*bytes).ok()?.kind {
                // Its counts would be taken for another gate's.
                Some(up::Kind::Report(report)) if !report.impacts.is_empty() => return None,
                kind => return Some(wire::Up { kind }),
            },
        };
        Some(wire::Up { kind: Some(kind) })
    }

    /// Sends, and notes the gate's word unless the control plane ends the stream over it.
    pub fn send(&mut self, rig: &mut Rig, message: wire::Up, now: Duration) {
        let Some(link) = &mut self.link else { return };
        rig.send(&link.stream, message.clone());
        let is_open = link.fill_inbox();
        match message.kind {
            Some(up::Kind::Heartbeat(heartbeat)) => link.heartbeat = Some(heartbeat.nonce),
            Some(up::Kind::Confirm(wire::Confirm { revision })) => {
                let due = link.unconfirmed.pop_front().flatten().filter(|due| *due == revision);
                self.confirmed = self.confirmed.max(due.unwrap_or(0));
            }
            Some(up::Kind::Report(report)) if is_open => {
                for claim in report.accounts {
                    let account = self.accounts.entry(claim.grant).or_default();
                    account.returned = account.returned.max(claim.returned);
                    account.spent = account.spent.max(claim.spent);
                }
            }
            Some(up::Kind::Goodbye(_)) => {
                self.listen(now);
                self.leases.clear();
                for (grant, account) in std::mem::take(&mut self.accounts) {
                    let spent = account.spent.min(account.lent.saturating_sub(account.returned));
                    let before = self.spent_before.entry(grant).or_default();
                    *before = before.saturating_add(spent);
                }
            }
            _ => {}
        }
    }

    /// Reads its stream, and returns the new loans that it may spend.
    pub fn listen(&mut self, now: Duration) -> Vec<wire::Slice> {
        let mut loans = Vec::new();
        let Some(link) = &mut self.link else { return loans };
        let is_open = link.fill_inbox();
        for message in link.inbox.drain(..) {
            assert!(link.is_entitled, "a stranger was sent {message:?}");
            match message {
                down::Kind::Welcome(_) | down::Kind::Hold(_) => {}
                down::Kind::Update(update) => {
                    link.unconfirmed.push_back(update.to.as_ref().map(|to| to.revision));
                    self.position = update.to.or(self.position.take());
                    for slice in update.slices {
                        let account = self.accounts.entry(slice.grant).or_default();
                        let before = std::mem::replace(&mut account.lent, slice.lent);
                        assert!(slice.lent >= before, "a loan was forgotten");
                        let is_usable = slice.recall() != Recall::All && held(account) > 0;
                        loans.extend((slice.lent > before && is_usable).then_some(slice));
                    }
                }
                down::Kind::Lease(lease) => {
                    assert_eq!(link.heartbeat.take(), Some(lease.nonce), "a lease unasked for");
                    let sent = self.position.as_ref().map(|position| position.revision);
                    assert_eq!(sent, Some(lease.revision), "a lease ahead of its updates");
                    self.leases.push((lease.revision, now + Duration::from_millis(lease.lease_ms)));
                }
            }
        }
        self.link.take_if(|_| !is_open);
        loans
    }

    /// Mere spending is logged late, so a crash may lose it.
    pub fn forget_usage(&mut self) {
        self.accounts.values_mut().for_each(|account| account.spent = 0);
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.link.as_ref().is_some_and(|link| !link.unconfirmed.is_empty())
    }

    /// Whether it may still hold a lease that was granted before that revision.
    pub fn is_leased_before(&self, revision: u64, now: Duration) -> bool {
        self.leases.iter().any(|&(named, until)| named < revision && now < until)
    }

    /// The tokens of that grant that it was lent, and has not given back.
    pub fn kept(&self, grant: u64) -> u64 {
        let account = self.accounts.get(&grant).cloned().unwrap_or_default();
        let before = self.spent_before.get(&grant).copied().unwrap_or_default();
        before.saturating_add(account.lent.saturating_sub(account.returned))
    }
}

impl Link {
    /// Returns whether the stream is still open.
    fn fill_inbox(&mut self) -> bool {
        loop {
            match self.stream.receive() {
                Ok(Some(message)) => self.inbox.push(message.kind.expect("a kind")),
                outcome => return outcome.is_ok(),
            }
        }
    }
}

fn held(account: &wire::Account) -> u64 {
    account.lent.saturating_sub(account.returned).saturating_sub(account.spent)
}
