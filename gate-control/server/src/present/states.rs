//! A grant's state with its limits taken into account, and what is said of it: why, since when,
//! and what ends it.

use jiff::Timestamp;
use ledger::{Grant, GrantId, Ledger, Reached};
use model::api::{Cause, Hold, State};

/// In the place of a grant's name, for a switch of the fleet.
const FLEET: &str = "*";

/// Why a grant is in a state, and what ends it. Neither has a full stop.
pub(crate) struct Words {
    pub(crate) why: String,
    pub(crate) cure: String,
}

impl Words {
    pub(crate) fn with_cause(&self, cause: Option<&Cause>) -> String {
        let cause = cause.and_then(Cause::describe).map(|it| format!(" ({it})"));
        format!("{}{}. {}.", self.why, cause.unwrap_or_default(), self.cure)
    }
}

/// As [`Ledger::state`], but a grant that nothing else restricts may be exhausted or throttled.
pub(crate) fn state(ledger: &Ledger, id: GrantId, now: Timestamp) -> (State, Option<&Grant>) {
    match ledger.state(id) {
        active @ (State::Active, _) => {
            let reached = ledger
                .tree()
                .ancestors(id)
                .filter_map(|it| Some((state_of(ledger.reached(it, now)?), Some(it))));
            reached.min_by_key(|(state, _)| u8::MAX - state.severity()).unwrap_or(active)
        }
        restricted => restricted,
    }
}

pub(crate) fn state_of(reached: Reached) -> State {
    match reached {
        Reached::Budget { .. } => State::Exhausted,
        Reached::Rate => State::Throttled,
    }
}

/// `from` imposes that state or, if there is none, the fleet's switch does.
pub(crate) fn words(
    ledger: &Ledger,
    state: State,
    from: Option<&Grant>,
    now: Timestamp,
) -> Option<Words> {
    let Some(from) = from else { return (state == State::Paused).then(|| switch_words(None)) };
    let name = from.name();
    let is = |what: &str, cure: String| (format!("{name} is {what}"), cure);
    let ends = |command: &str| format!("`haltgate {command} {name}` ends that");
    let (why, cure) = match state {
        State::Active => return None,
        State::Throttled => {
            let rate = from.limits.rate?;
            let cure = format!(
                "Requests wait, and go on as it refills. `haltgate grant edit {name} --rate` changes it"
            );
            is(&format!("at its rate of {rate}, with a burst of {}", rate.burst), cure)
        }
        State::Exhausted => return budget_words(from, ledger.reached(from, now)?),
        State::AwaitingApproval => {
            is("held for a decision", format!("`haltgate approval list --grant {name}` shows it"))
        }
        State::Unattended => {
            let (interval, last) = (check_in(from)?, ledger.meter(from.id).checked_in_at);
            let why = format!("{name} must check in every {interval}, and has not since {last:.0}");
            (
                why,
                format!(
                    "Its key's next check-in ends that, and so does `haltgate grant edit {name} --check-in none`"
                ),
            )
        }
        State::Paused => is("paused", ends("resume")),
        State::ReviewDue => is("due for review", ends("grant renew")),
        State::Quarantined => {
            is("quarantined, since it was restored from a backup", ends("grant release"))
        }
        State::Expired => {
            is("expired", format!("`haltgate grant extend {name}` gives it a new expiry"))
        }
        ended => is(ended.as_str(), "That is final".to_owned()),
    };
    Some(Words { why, cure })
}

/// For the pause of that model, or of the whole fleet.
pub(crate) fn switch_words(model: Option<&str>) -> Words {
    let (what, option) = match model {
        Some(model) => (format!("model {model}"), format!("--model {model}")),
        None => ("whole fleet".to_owned(), "--all".to_owned()),
    };
    Words {
        why: format!("The {what} is paused"),
        cure: format!("`haltgate resume {option}` ends that"),
    }
}

fn budget_words(grant: &Grant, reached: Reached) -> Option<Words> {
    let Reached::Budget { balance, refused } = reached else { return None };
    let (name, total) = (grant.name(), balance.total);
    let per = grant.limits.period.map(|it| format!(" per {it}")).unwrap_or_default();
    let why = match balance.remaining() {
        0 => format!("{name} has used up its budget of {total} tokens{per}"),
        left => format!(
            "{name} has {left} of its budget of {total} tokens{per} left, and refused a spend of {refused}"
        ),
    };
    let resets = balance.resets_at.map(|at| format!("It resets at {at:.0}. ")).unwrap_or_default();
    // What is lent counts in the next period too, so a top-up cannot make one spend larger.
    let cure = match grant.limits.period.is_some() && Some(refused.max(1)) > grant.budget {
        true => format!("`haltgate grant edit {name} --budget` raises it"),
        false => format!("{resets}`haltgate grant top-up {name}` adds some"),
    };
    Some(Words { why, cure })
}

/// For a write, it has only the receipt. `Caller::look_up` reads the rest from the trail.
pub(super) fn cause(ledger: &Ledger, state: State, from: Option<&Grant>) -> Option<Cause> {
    let Some(from) = from else { return Some(Cause::of_write(ledger.meta().fleet_stopped_at)) };
    let meter = || ledger.meter(from.id);
    let since = match state {
        State::Active => return None,
        State::Throttled => meter().throttled_at,
        State::Exhausted => meter().exhausted_at,
        State::AwaitingApproval => {
            return Some(Cause::of_write(ledger.approvals().holding(from.id)?.revision));
        }
        State::Unattended => meter().checked_in_at.checked_add(from.limits.check_in?).ok()?,
        State::Paused => return pause_receipt(from).map(Cause::of_write),
        State::ReviewDue => from.review?.at,
        State::Expired => from.expires_at?,
        // Its latest stop may be the pause.
        State::Quarantined if from.paused => return None,
        _ => return (from.stopped_at > 0).then(|| Cause::of_write(from.stopped_at)),
    };
    (since != Timestamp::default()).then(|| Cause::at(since))
}

pub(super) fn pause_receipt(grant: &Grant) -> Option<u64> {
    // Store format 1 kept only the latest stop.
    grant.paused.then_some(if grant.paused_at > 0 { grant.paused_at } else { grant.stopped_at })
}

pub(super) fn hold(
    ledger: &Ledger,
    (state, from): (State, Option<&Grant>),
    now: Timestamp,
) -> Option<Hold> {
    let detail = words(ledger, state, from, now)?.with_cause(None);
    Some(Hold { source: name_of(from), state, detail })
}

pub(super) fn switch_hold(model: Option<&str>) -> Hold {
    Hold {
        source: name_of(None),
        state: State::Paused,
        detail: switch_words(model).with_cause(None),
    }
}

pub(super) fn name_of(from: Option<&Grant>) -> String {
    from.map_or_else(|| FLEET.to_owned(), Grant::name)
}

pub(super) fn check_in(grant: &Grant) -> Option<String> {
    grant.limits.check_in.map(|interval| humantime::format_duration(interval).to_string())
}
