//! Guesses a working agent's next prompt, so that its tokens are at the gate before it calls.

use std::time::Duration;

/// How long a slice outlives the grant's last permit here, if no further call is expected.
const IDLE_RETURN: Duration = Duration::from_secs(1);
/// An agent that is quiet for longer is not working, and nothing is kept for it.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Forecast {
    last_prompt: Option<u64>,
    /// Zero until there have been two.
    next_prompt: u64,
    /// The latest, if its like is now borrowed for, until it is taken.
    foreseen: u64,
    /// The longest of the latest pauses between calls.
    pause: Duration,
}

impl Forecast {
    /// A call has begun, that long after the last one ended.
    pub(super) fn note_call(&mut self, pause: Duration) {
        if pause > LONGEST_PAUSE {
            *self = Self::default();
        } else {
            self.pause = pause.max(self.pause * 3 / 4);
        }
    }

    /// A conversation grows by about as much at each turn. The margin is small, since a gate that
    /// dies strands it.
    pub(super) fn note_prompt(&mut self, tokens: u64) {
        if let Some(last) = self.last_prompt.replace(tokens) {
            let (larger, growth) = (tokens.max(last), tokens.saturating_sub(last));
            let margin = growth.saturating_add(growth / 2).clamp(larger / 8, larger / 2);
            (self.next_prompt, self.foreseen) = (larger.saturating_add(margin), tokens);
        }
    }

    /// Of the tokens spent since the last call, those that a slice's size need not allow for.
    pub(super) fn take_foreseen(&mut self) -> u64 {
        std::mem::take(&mut self.foreseen)
    }

    /// Until the next prompt.
    pub(super) fn cancel(&mut self) {
        self.next_prompt = 0;
    }

    pub(super) fn next_prompt(&self) -> u64 {
        self.next_prompt
    }

    /// How long to keep a slice once the last call has ended.
    pub(super) fn patience(&self) -> Duration {
        match self.next_prompt {
            0 => IDLE_RETURN,
            _ => (IDLE_RETURN + 2 * self.pause).min(LONGEST_PAUSE),
        }
    }
}
