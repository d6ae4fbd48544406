//! Judges a run from its recorded times. A run passes only if no token followed a stop, and both
//! stops cut off a stream that was really running.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gate_core::{Reason, Verdict};

use crate::engine::End;

/// What one stream did.
#[derive(Debug, Default)]
pub struct Trace {
    /// For each token released, when its check began.
    pub checks: Vec<Instant>,
    pub end: Option<End>,
}

/// Everything that the judgement rests on.
#[derive(Debug)]
pub struct Evidence {
    /// The stream whose grant was revoked.
    pub revoked: Trace,
    /// The stream that ran on until the control plane stopped.
    pub bystander: Trace,
    pub revoke_returned: Instant,
    pub control_plane_stopped: Instant,
    /// One lease and the drift allowance: how long a gate may allow without its control plane.
    pub fence: Duration,
}

impl Evidence {
    pub fn verify(&self) -> Result<()> {
        let late = self.revoked.tokens_after(self.revoke_returned);
        ensure!(late == 0, "{late} token(s) were allowed after revoke returned");
        let late = self.bystander.tokens_after(self.control_plane_stopped + self.fence);
        ensure!(late == 0, "{late} token(s) were allowed after the lease must have run out");

        self.revoked.was_cut_off(Reason::Revoked)?;
        self.bystander.was_cut_off(Reason::Stale)?;
        ensure!(
            self.bystander.tokens_after(self.revoke_returned) > 0,
            "the other stream did not go on after the revocation"
        );
        Ok(())
    }
}

/// Judges a check made as soon as `revoke` has returned. Tokens are too rare to test that.
pub fn verify_next_check(verdict: Verdict) -> Result<()> {
    ensure!(matches!(verdict, Verdict::Deny(_)), "a check after revoke returned said: {verdict}");
    Ok(())
}

impl Trace {
    /// A tie counts as after, so that a coarse clock cannot hide a leak.
    pub fn tokens_after(&self, time: Instant) -> usize {
        self.checks.iter().filter(|&&began| began >= time).count()
    }

    fn was_cut_off(&self, reason: Reason) -> Result<()> {
        ensure!(!self.checks.is_empty(), "the stream to be denied as `{reason}` had no tokens");
        ensure!(
            self.end == Some(End::Denied(reason)),
            "a stream should have been denied as `{reason}`, but its end was {:?}",
            self.end
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sound run: revoke returns at 100 ms, the control plane stops at 200 ms, and the
    /// fence falls at 705 ms. `spoil` gets a function from milliseconds to instants.
    fn judge(spoil: impl FnOnce(&mut Evidence, &dyn Fn(u64) -> Instant)) -> String {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let trace = |times: &[u64], reason| Trace {
            checks: times.iter().copied().map(at).collect(),
            end: Some(End::Denied(reason)),
        };
        let mut evidence = Evidence {
            revoked: trace(&[10, 99], Reason::Revoked),
            bystander: trace(&[10, 150, 704], Reason::Stale),
            revoke_returned: at(100),
            control_plane_stopped: at(200),
            fence: Duration::from_millis(505),
        };
        spoil(&mut evidence, &at);
        evidence.verify().map_or_else(|error| error.to_string(), |()| "passed".into())
    }

    #[test]
    fn tokens_just_before_each_stop_pass() {
        assert_eq!(judge(|_, _| {}), "passed");
    }

    #[test]
    fn token_after_revoke_fails() {
        assert!(judge(|run, at| run.revoked.checks.push(at(100))).contains("after revoke"));
    }

    #[test]
    fn check_straight_after_revoke_must_deny() {
        assert!(verify_next_check(Verdict::Deny(Reason::Revoked)).is_ok());
        assert!(verify_next_check(Verdict::Hold(Reason::Stopping)).is_err());
        assert!(verify_next_check(Verdict::Allow).is_err());
    }

    #[test]
    fn token_after_the_lease_fails() {
        assert!(judge(|run, at| run.bystander.checks.push(at(705))).contains("after the lease"));
    }

    #[test]
    fn stream_that_was_not_cut_off_fails() {
        for end in [None, Some(End::Finished), Some(End::Length)] {
            assert!(judge(|run, _| run.revoked.end = end).contains("denied as `revoked`"));
            assert!(judge(|run, _| run.bystander.end = end).contains("denied as `stale`"));
        }
    }

    #[test]
    fn denial_for_another_reason_fails() {
        let outcome = judge(|run, _| run.revoked.end = Some(End::Denied(Reason::Stale)));
        assert!(outcome.contains("denied as `revoked`"));
    }

    #[test]
    fn stream_without_tokens_fails() {
        assert!(judge(|run, _| run.revoked.checks.clear()).contains("no tokens"));
    }

    #[test]
    fn revocation_that_stops_both_streams_fails() {
        assert!(judge(|run, _| run.bystander.checks.truncate(1)).contains("did not go on"));
    }
}
