//! The gated generation loop: all that an engine needs in order to use Haltgate.
//!
//! A token is computed, then paid for, and only then released. So a stop that lands while the
//! model is computing still holds that token back.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use gate_core::{Permit, Reason, Verdict};

use crate::model::Model;

/// What to generate.
#[derive(Debug)]
pub struct Request<'a> {
    pub prompt: &'a str,
    pub max_tokens: usize,
    /// Keeps going where the model would end its reply.
    pub ignore_end: bool,
}

/// A token that the gate allowed.
#[derive(Debug)]
pub struct Token {
    /// Empty while a character that spans several tokens is incomplete.
    pub text: String,
    /// Read just before the check that allowed the token.
    pub check_began: Instant,
}

/// Why a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Finished,
    Length,
    Denied(Reason),
}

/// Streams the reply to `request` into `release`. An error from `release` ends the stream.
pub fn generate(
    model: &Model,
    permit: &Permit,
    request: &Request<'_>,
    mut release: impl FnMut(Token) -> Result<()>,
) -> Result<End> {
    let mut sequence = model.reply_to([("user", request.prompt)])?;
    let prompt_tokens = sequence.token_count().try_into()?;
    permit.set_prompt(prompt_tokens);
    if let Err(reason) = pay(permit, prompt_tokens) {
        return Ok(End::Denied(reason));
    }
    let mut decoder = model.tokenizer().decode_stream(true);
    for _ in 0..request.max_tokens.min(sequence.room()) {
        let Some(id) = sequence.advance(request.ignore_end)? else { return Ok(End::Finished) };
        let text = decoder.step(id).map_err(Error::msg)?.unwrap_or_default();
        match pay(permit, 1) {
            Ok(check_began) => release(Token { text, check_began })?,
            Err(reason) => return Ok(End::Denied(reason)),
        }
    }
    Ok(End::Length)
}

/// Charges `tokens`, waiting out holds and short outages, and returns when the allowing check began.
fn pay(permit: &Permit, tokens: u64) -> Result<Instant, Reason> {
    loop {
        let check_began = Instant::now();
        match permit.spend(tokens) {
            Verdict::Allow => return Ok(check_began),
            verdict @ Verdict::Deny(reason) if permit.must_end(verdict) => return Err(reason),
            // Waiting charges nothing, so whatever it returns, the token must still be paid for.
            _ => _ = permit.wait(Duration::from_millis(100)),
        }
    }
}
