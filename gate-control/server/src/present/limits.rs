//! A grant's state with its limits taken into account, and the words for a limit that is reached.

use jiff::Timestamp;
use ledger::{Grant, GrantId, Ledger, Reached};
use model::api::State;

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

/// Which of the limits of `from` imposes that state, and what ends it.
pub(crate) fn state_detail(
    ledger: &Ledger,
    state: State,
    from: &Grant,
    now: Timestamp,
) -> Option<String> {
    let name = from.name();
    Some(match (state, ledger.reached(from, now)) {
        (State::Unattended, _) => {
            let (interval, last) = (check_in(from)?, ledger.meter(from.id).checked_in_at);
            format!(
                "{name} must check in every {interval}, and has not since {last:.0}. Its key's next \
                 check-in ends that, and so does `haltgate grant edit {name} --check-in none`."
            )
        }
        (State::Throttled, _) => {
            let rate = from.limits.rate?;
            format!(
                "{name} is at its rate of {rate}, with a burst of {}. Requests wait, and go on as it \
                 refills. `haltgate grant edit {name} --rate` changes it.",
                rate.burst
            )
        }
        (State::Exhausted, Some(Reached::Budget { balance, refused })) => {
            let per = from.limits.period.map(|it| format!(" per {it}")).unwrap_or_default();
            let left = match balance.remaining() {
                0 => format!("has used up its budget of {} tokens{per}", balance.total),
                left => format!(
                    "has {left} of its budget of {} tokens{per} left, and refused a spend of {refused}",
                    balance.total
                ),
            };
            let resets = balance.resets_at.map(|at| format!(" It resets at {at:.0}."));
            // What is lent counts in the next period too, so a top-up cannot make one spend larger.
            match from.limits.period.is_some() && Some(refused.max(1)) > from.budget {
                true => format!("{name} {left}. `haltgate grant edit {name} --budget` raises it."),
                false => format!(
                    "{name} {left}.{} `haltgate grant top-up {name}` adds some.",
                    resets.unwrap_or_default()
                ),
            }
        }
        _ => return None,
    })
}

pub(super) fn check_in(grant: &Grant) -> Option<String> {
    grant.limits.check_in.map(|interval| humantime::format_duration(interval).to_string())
}
