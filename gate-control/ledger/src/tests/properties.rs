//! Seeded runs of the ledger beside a plain model, which keeps no index and no running total.

use jiff::SignedDuration;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Create {
        parent: Option<Index>,
        by_key: bool,
        budget: Option<u64>,
        expires: Option<i64>,
        review: Option<i64>,
    },
    Act {
        target: Index,
        key_of: Option<Index>,
        action: Action,
        amount: u8,
        late: bool,
    },
    Fleet(bool),
    Wait(i64),
    Account {
        target: Index,
        gate: u64,
        lent: u64,
        returned: u64,
        spent: u64,
    },
    Standing {
        gate: u64,
        lost: bool,
    },
}

fn step() -> impl Strategy<Value = Step> {
    use proptest::option::weighted;
    let seconds = || weighted(0.3, 1..40_i64);
    prop_oneof![
        5 => (weighted(0.8, any::<Index>()), any::<bool>(), weighted(0.3, 0..100_u64), seconds(), seconds())
            .prop_map(|(parent, by_key, budget, expires, review)| Step::Create { parent, by_key, budget, expires, review }),
        8 => (any::<Index>(), weighted(0.2, any::<Index>()), select(&Action::ALL[..]), 1..60_u8, prop::bool::weighted(0.1))
            .prop_map(|(target, key_of, action, amount, late)| Step::Act { target, key_of, action, amount, late }),
        1 => prop::bool::weighted(0.3).prop_map(Step::Fleet),
        1 => (1..15_i64).prop_map(Step::Wait),
        3 => (any::<Index>(), 0..2_u64, 10..20_u64, 0..5_u64, 0..5_u64)
            .prop_map(|(target, gate, lent, returned, spent)| Step::Account { target, gate, lent, returned, spent }),
        1 => (0..2_u64, any::<bool>()).prop_map(|(gate, lost)| Step::Standing { gate, lost }),
    ]
}

#[derive(Clone, Default)]
struct Plain {
    parent: Option<usize>,
    key: String,
    delegated: bool,
    version: u64,
    /// Revoked or completed, whichever came first.
    ending: Option<State>,
    retired: Option<State>,
    paused: bool,
    expires: Option<i64>,
    review: Option<i64>,
    budget: Option<u64>,
    accounts: [Account; 2],
}

#[derive(Default)]
struct Model {
    grants: Vec<Plain>,
    now: i64,
    fleet_paused: bool,
    lost: [bool; 2],
}

impl Model {
    fn ancestors(&self, index: usize) -> Vec<usize> {
        std::iter::successors(Some(index), |index| self.grants[*index].parent).collect()
    }

    fn subtree(&self, top: usize) -> Vec<usize> {
        (0..self.grants.len()).filter(|index| self.ancestors(*index).contains(&top)).collect()
    }

    fn state(&self, index: usize) -> State {
        let any = |test: &dyn Fn(&Plain) -> bool| {
            self.ancestors(index).iter().any(|index| test(&self.grants[*index]))
        };
        let due = |time: Option<i64>| time.is_some_and(|time| time <= self.now);
        match self.grants[index].retired {
            Some(state) => state,
            None if any(&|it| it.ending == Some(State::Revoked)) => State::Revoked,
            None if any(&|it| it.ending.is_some()) => State::Completed,
            None if any(&|it| due(it.expires)) => State::Expired,
            None if any(&|it| it.paused) => State::Paused,
            None if any(&|it| due(it.review)) => State::ReviewDue,
            None if self.fleet_paused => State::Paused,
            None => State::Active,
        }
    }

    fn has_ended(&self, index: usize) -> bool {
        matches!(
            self.state(index),
            State::Revoked | State::Completed | State::Archived | State::Erased
        )
    }

    fn is_denied(&self, index: usize) -> bool {
        self.has_ended(index) || self.state(index) == State::Expired
    }

    fn fits_under(&self, parent: Option<usize>, budget: Option<u64>, expires: Option<i64>) -> bool {
        parent
            .into_iter()
            .flat_map(|parent| self.ancestors(parent))
            .map(|index| &self.grants[index])
            .all(|above| {
                budget.zip(above.budget).is_none_or(|(own, limit)| own <= limit)
                    && expires.zip(above.expires).is_none_or(|(own, limit)| own <= limit)
            })
    }

    /// Spent, lent and unaccounted.
    fn usage(&self, top: usize) -> [u64; 3] {
        let mut usage = [0; 3];
        for grant in self.subtree(top).into_iter().map(|index| &self.grants[index]) {
            for (account, lost) in grant.accounts.iter().zip(self.lost) {
                usage[0] += account.spent;
                usage[if lost || grant.retired.is_some() { 2 } else { 1 }] +=
                    account.lent - account.returned - account.spent;
            }
        }
        usage
    }

    /// Returns whether the action is accepted.
    fn act(&mut self, target: usize, action: Action, amount: u8, fresh_key: &str) -> bool {
        let (mut it, ended) = (self.grants[target].clone(), self.has_ended(target));
        let (tokens, later) = (u64::from(amount), Some(self.now + i64::from(amount)));
        let mut others: Vec<usize> =
            self.subtree(target).into_iter().filter(|index| *index != target).collect();
        match action {
            Action::Pause => it.paused = true,
            Action::Revoke => it.ending = it.ending.or(Some(State::Revoked)),
            Action::Complete => it.ending = it.ending.or(Some(State::Completed)),
            Action::Transfer if it.retired != Some(State::Erased) => {}
            Action::Archive if ended && it.retired.is_none() => it.retired = Some(State::Archived),
            Action::Erase if ended => it.retired = Some(State::Erased),
            _ if ended => return false,
            Action::Resume => it.paused = false,
            Action::Rotate => it.key = fresh_key.to_owned(),
            Action::Release => {}
            Action::Renew => it.review = later,
            Action::Extend if self.fits_under(it.parent, None, later) => it.expires = later,
            Action::SetBudget if self.fits_under(it.parent, Some(tokens), None) => {
                it.budget = Some(tokens)
            }
            Action::TopUp
                if it
                    .budget
                    .is_some_and(|old| self.fits_under(it.parent, Some(old + tokens), None)) =>
            {
                it.budget = it.budget.map(|old| old + tokens);
            }
            _ => return false,
        }
        others.retain(|index| {
            let other = &mut self.grants[*index];
            match action {
                Action::Rotate
                    if other.parent == Some(target)
                        && other.delegated
                        && other.ending.is_none() =>
                {
                    other.ending = Some(State::Revoked);
                }
                Action::Archive if other.retired.is_none() => other.retired = it.retired,
                Action::Erase if other.retired != it.retired => other.retired = it.retired,
                Action::Transfer if other.retired != Some(State::Erased) => {}
                _ => return false,
            }
            true
        });
        self.grants[target] = it;
        others.into_iter().chain([target]).for_each(|index| self.grants[index].version += 1);
        true
    }

    fn wait(&mut self, seconds: i64) {
        let crossed = |time: Option<i64>| {
            time.is_some_and(|time| self.now < time && time <= self.now + seconds)
        };
        for grant in
            self.grants.iter_mut().filter(|grant| grant.ending.is_none() && grant.retired.is_none())
        {
            grant.version += u64::from(crossed(grant.expires)) + u64::from(crossed(grant.review));
        }
        self.now += seconds;
    }
}

struct Both {
    ledger: Ledger,
    model: Model,
    ids: Vec<GrantId>,
    log: Vec<Entry>,
}

impl Both {
    fn now(&self) -> Timestamp {
        START + SignedDuration::from_secs(self.model.now)
    }

    fn write(&mut self, key_of: Option<usize>, command: Command, fresh_key: &str) -> bool {
        let secret = key_of.map_or("admin", |index| &self.model.grants[index].key);
        let Ok(Decision::Applied(entry)) =
            self.ledger.execute(&request(secret, command, fresh_key), self.now())
        else {
            return false;
        };
        self.log.push(entry);
        true
    }

    fn record(&mut self, changes: Vec<Change>) {
        self.log.push(self.ledger.record(self.now(), changes));
    }

    fn take(&mut self, step: Step, fresh_key: &str) {
        let count = self.ids.len();
        let pick =
            |index: Option<Index>| index.filter(|_| count > 0).map(|index| index.index(count));
        let seconds = |seconds: i64| format!("{seconds}s");
        match step {
            Step::Create { parent, by_key, budget, expires, review } => {
                let (parent, now) = (pick(parent), self.model.now);
                let key_of = parent.filter(|_| by_key);
                let new = NewGrant {
                    name: format!("g{count}"),
                    parent: parent.map(|index| format!("id:{}", self.ids[index])),
                    owner: Some("ops".into()),
                    budget,
                    expires: expires.map(seconds),
                    review: review.map(seconds),
                    ..NewGrant::default()
                };
                let (expires, review) =
                    (expires.map(|later| now + later), review.map(|later| now + later));
                let expected = self.model.fits_under(parent, budget, expires)
                    && parent.is_none_or(|parent| !self.model.is_denied(parent))
                    && key_of.is_none_or(|parent| self.model.state(parent) == State::Active);
                assert_eq!(self.write(key_of, Command::Create(new), fresh_key), expected);
                if expected {
                    self.ids.push(self.ledger.tree.with_digest(&Digest::of(fresh_key)).unwrap().id);
                    let (key, delegated) = (fresh_key.to_owned(), key_of.is_some());
                    self.model.grants.push(Plain {
                        parent,
                        key,
                        delegated,
                        version: 1,
                        budget,
                        expires,
                        review,
                        ..Plain::default()
                    });
                }
            }
            Step::Act { target, key_of, action, amount, late } if count > 0 => {
                let (target, key_of) = (target.index(count), pick(key_of));
                let request = ActionRequest {
                    if_version: Some(self.model.grants[target].version - u64::from(late)),
                    expires: (action == Action::Extend).then(|| seconds(amount.into())),
                    review: (action == Action::Renew).then(|| seconds(amount.into())),
                    tokens: matches!(action, Action::TopUp | Action::SetBudget)
                        .then_some(amount.into()),
                    owner: (action == Action::Transfer).then(|| "OPS".into()),
                    ..ActionRequest::default()
                };
                let permitted = key_of.is_none_or(|own| {
                    matches!(action, Action::Revoke | Action::Complete)
                        && self.model.ancestors(target).contains(&own)
                        && !self.model.is_denied(own)
                });
                let accepted = self.write(
                    key_of,
                    Command::Act { name: format!("id:{}", self.ids[target]), action, request },
                    fresh_key,
                );
                assert_eq!(
                    accepted,
                    permitted && !late && self.model.act(target, action, amount, fresh_key),
                    "{action:?}"
                );
            }
            Step::Account { target, gate, lent, returned, spent } if count > 0 => {
                let (target, account) =
                    (target.index(count), Account { lent, returned, spent, unmetered: 0 });
                self.record(vec![
                    Event::Accounted { gate: GateId(gate), grant: self.ids[target], account }
                        .into(),
                ]);
                let grant = &mut self.model.grants[target];
                if grant.retired.is_none() {
                    let old = &mut grant.accounts[usize::try_from(gate).unwrap()];
                    (old.lent, old.returned, old.spent) =
                        (old.lent.max(lent), old.returned.max(returned), old.spent.max(spent));
                }
            }
            Step::Standing { gate, lost } => {
                self.model.lost[usize::try_from(gate).unwrap()] = lost;
                let gate = GateId(gate);
                self.record(vec![
                    if lost {
                        Event::GateLost { gate }
                    } else {
                        Event::GateEnrolled {
                            gate,
                            name: "g".into(),
                            stream: 1,
                            token: String::new(),
                        }
                    }
                    .into(),
                ]);
            }
            Step::Fleet(paused) => {
                assert!(self.write(
                    None,
                    Command::Fleet { paused, request: ActionRequest::default() },
                    fresh_key
                ));
                self.model.fleet_paused = paused;
            }
            Step::Wait(seconds) => {
                self.model.wait(seconds);
                self.record(self.ledger.due(self.now()));
            }
            Step::Act { .. } | Step::Account { .. } => {}
        }
    }

    fn compare(&self) {
        for (index, (id, plain)) in self.ids.iter().zip(&self.model.grants).enumerate() {
            let grant = self.ledger.tree.get(*id).unwrap();
            assert_eq!(self.ledger.state(*id).0, self.model.state(index));
            assert_eq!((grant.version, grant.budget), (plain.version, plain.budget));
            assert_eq!(grant.digest, Digest::of(&plain.key));
            assert_eq!(
                [grant.usage.spent, grant.usage.lent, grant.usage.unaccounted],
                self.model.usage(index)
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ledger_agrees_with_the_plain_model_and_with_its_own_replay(steps in prop::collection::vec(step(), 20..100)) {
        let (ledger, first) = founded();
        let mut both = Both { ledger, model: Model::default(), ids: Vec::new(), log: vec![first] };
        let enrolments = [0, 1].map(|gate| Step::Standing { gate, lost: false });
        for (number, step) in enrolments.into_iter().chain(steps).enumerate() {
            both.take(step, &format!("key {number}"));
            both.compare();
        }
        assert_same(&replay(&both.log), &both.ledger);
    }
}
