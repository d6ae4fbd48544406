//! The model as a stream. It knows nothing of the gate.
//!
//! A step is computed only when it is asked for. So a held stream uses no thread, and a dropped
//! one computes nothing beyond the step that had begun.

use anyhow::{Error, Result};
use futures_util::{Stream, stream};
use tokio::task::spawn_blocking;

use crate::model::{Model, Sequence};

#[derive(Debug)]
pub enum Step {
    /// Part of a long prompt was read.
    Prefill,
    /// Empty while a character that spans several tokens is incomplete.
    Token(String),
    End {
        finish_reason: &'static str,
        tokens: usize,
    },
}

/// Ends after `Step::End` or an error. `reservation` is kept for as long as the sequence's memory.
pub fn generate<R: Send + 'static>(
    model: &'static Model,
    mut sequence: Sequence<'static>,
    max_tokens: usize,
    ignore_end: bool,
    reservation: R,
) -> impl Stream<Item = Result<Step>> {
    let (mut decoder, mut tokens) = (model.tokenizer().decode_stream(true), 0);
    let compute = move || -> Result<Step> {
        let _kept = &reservation;
        if tokens == max_tokens {
            return Ok(Step::End { finish_reason: "length", tokens });
        }
        if sequence.prefill()? {
            return Ok(Step::Prefill);
        }
        let Some(id) = sequence.advance(ignore_end)? else {
            return Ok(Step::End { finish_reason: "stop", tokens });
        };
        tokens += 1;
        Ok(Step::Token(decoder.step(id).map_err(Error::msg)?.unwrap_or_default()))
    };
    stream::try_unfold(Some(compute), |compute| async move {
        let Some(mut compute) = compute else { return Ok(None) };
        let (step, compute) = spawn_blocking(move || (compute(), compute)).await?;
        let is_last = matches!(step, Ok(Step::End { .. }));
        Ok(Some((step?, (!is_last).then_some(compute))))
    })
}
