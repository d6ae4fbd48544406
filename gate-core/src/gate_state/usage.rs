//! One account's spending by model, with prompts apart, gathered from its permits' own counts.

use std::sync::Arc;

use gate_protocol::{MAX_ACCOUNT_MODELS, MAX_MODEL_BYTES, wire};

use crate::permit_state::PermitState;

#[derive(Debug, Default)]
pub(super) struct Usage {
    /// Kept until the engine drops its handle, since a spend can overlap a close.
    permits: Vec<CountedPermit>,
    models: Vec<wire::ModelUsage>,
    /// Tokens from before the account counted from zero, which its permits have yet to show.
    to_skip: u64,
    has_news: bool,
}

#[derive(Debug)]
struct CountedPermit {
    permit: Arc<PermitState>,
    gathered: [u64; 2],
}

impl Usage {
    pub(super) fn add_permit(&mut self, permit: Arc<PermitState>) {
        self.permits.push(CountedPermit { permit, gathered: [0; 2] });
    }

    /// Adds what the permits have been charged since the last call. Returns what no balance has counted.
    #[must_use]
    pub(super) fn gather(&mut self) -> u64 {
        let mut unbound = 0_u64;
        self.permits.retain_mut(|CountedPermit { permit, gathered }| {
            // Read first, so that the count of a dropped permit is its last.
            let is_dropped = permit.is_dropped();
            let charged = permit.charged();
            unbound = unbound.saturating_add(permit.take_unbound_charge());
            let [prompt, output] = [0, 1].map(|kind| {
                let fresh = charged[kind].wrapping_sub(gathered[kind]);
                let skipped = fresh.min(self.to_skip);
                self.to_skip -= skipped;
                fresh - skipped
            });
            if prompt > 0 || output > 0 {
                let row = row_of(&mut self.models, reported_model(permit));
                row.prompt = row.prompt.saturating_add(prompt);
                row.output = row.output.saturating_add(output);
                self.has_news = true;
            }
            *gathered = charged;
            !is_dropped
        });
        if self.permits.is_empty() {
            self.permits = Vec::new();
        }
        unbound
    }

    /// Forgets exactly the `spent` tokens that the account is forgetting. Reading the permits could
    /// not do that, since a spend reaches the balance and its permit at different instants.
    pub(super) fn count_from_zero(&mut self, spent: u64) {
        let rows = self.models.drain(..).map(|row| row.prompt.saturating_add(row.output));
        let gathered = rows.fold(0, u64::saturating_add);
        self.to_skip = self.to_skip.saturating_add(spent).saturating_sub(gathered);
    }

    pub(super) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(super) fn is_settled(&self) -> bool {
        self.permits.is_empty() && !self.has_news
    }

    pub(super) fn report(&mut self) -> Vec<wire::ModelUsage> {
        self.has_news = false;
        self.models.clone()
    }
}

/// Empty if it has none, or one that is too long to send.
pub(super) fn reported_model(permit: &PermitState) -> &str {
    permit.model().filter(|model| model.len() <= MAX_MODEL_BYTES).unwrap_or_default()
}

/// One row is kept for the unnamed model, which also takes those that find no room.
fn row_of<'a>(rows: &'a mut Vec<wire::ModelUsage>, model: &str) -> &'a mut wire::ModelUsage {
    let find = |model: &str| rows.iter().position(|row| row.model == model);
    let named = rows.iter().filter(|row| !row.model.is_empty());
    let has_room = find(model).is_some() || named.count() < MAX_ACCOUNT_MODELS - 1;
    let model = if has_room { model } else { "" };
    let index = find(model).unwrap_or(rows.len());
    if index == rows.len() {
        rows.reserve_exact(1);
        rows.push(wire::ModelUsage { model: model.to_owned(), prompt: 0, output: 0 });
    }
    &mut rows[index]
}
