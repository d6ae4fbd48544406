//! The demonstration. Two grants stream from one model while this thread plays the operator: it
//! revokes one grant, and then stops the control plane under the other.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use gate_control::cli::render;
use gate_control::server::with_drift;
use gate_core::{Permit, Reason};

use crate::control_plane::{ControlPlane, LEASE};
use crate::engine::End;
use crate::evidence::{Evidence, verify_next_check};
use crate::model::Model;
use crate::streams::{Record, Streams};

/// The name by which both grants' scopes know the model.
const MODEL: &str = "quickstart";
const REVOKED: &str = "writer";
const BYSTANDER: &str = "teacher";
const REVOKED_PROMPT: &str = "Write a long story about a lighthouse keeper.";
const BYSTANDER_PROMPT: &str = "Explain in detail how rain forms.";

/// How many tokens to show before each stop.
const TOKENS_BEFORE_STOP: usize = 45;

pub fn run(model: &Model) -> Result<()> {
    let control_plane = ControlPlane::start()?;
    let revoked_key = control_plane.create_grant(REVOKED, MODEL)?;
    let bystander_key = control_plane.create_grant(BYSTANDER, MODEL)?;

    // The control plane is not coming back, so `stale` ends a stream at once.
    let gate = control_plane.connect_gate(Duration::ZERO)?;
    let revoked = gate.admit(revoked_key, MODEL).context("the gate refused a new grant")?;
    let bystander = gate.admit(bystander_key, MODEL).context("the gate refused a new grant")?;

    thread::scope(|scope| {
        let mut streams = Streams::new(scope);
        streams.print_line(format!(
            "Control plane at {}, with a lease of {LEASE:?}.\n\n\
             1. Two grants stream from one model. The gate checks every token.\n",
            control_plane.url()
        ))?;
        streams.start(REVOKED, model, &revoked, REVOKED_PROMPT)?;
        streams.start(BYSTANDER, model, &bystander, BYSTANDER_PROMPT)?;
        operate(control_plane, &revoked, &mut streams)
    })
}

fn operate(
    control_plane: ControlPlane,
    to_revoke: &Permit,
    streams: &mut Streams<'_, '_>,
) -> Result<()> {
    streams.show_until(REVOKED, |record| is_mid_sentence(record, record.trace.checks.len()))?;
    let (revoked, revoke_returned) = revoke(&control_plane, to_revoke, streams)?;

    streams.show_until(BYSTANDER, |record| {
        is_mid_sentence(record, record.trace.tokens_after(revoke_returned))
    })?;
    let (bystander, control_plane_stopped) = stop(control_plane, streams)?;

    let evidence = Evidence {
        revoked: revoked.trace,
        bystander: bystander.trace,
        revoke_returned,
        control_plane_stopped,
        fence: with_drift(LEASE),
    };
    evidence.verify()?;
    streams.print_line(format!(
        "\nNo token followed either stop: {REVOKED} got {} tokens, and {BYSTANDER} {}.",
        evidence.revoked.checks.len(),
        evidence.bystander.checks.len()
    ))
}

/// Returns the revoked stream's record, and when `revoke` returned.
fn revoke(
    control_plane: &ControlPlane,
    permit: &Permit,
    streams: &mut Streams<'_, '_>,
) -> Result<(Record, Instant)> {
    let sent = Instant::now();
    let receipt = control_plane.revoke(REVOKED)?;
    let returned = Instant::now();
    verify_next_check(permit.check())?;
    let checked = Instant::now();

    let record = streams.finish(REVOKED)?;
    streams.print_line(format!("\n2. The operator revokes {REVOKED}. The receipt:\n"))?;
    streams.print_line(indented(&render::receipt(&receipt)))?;
    // On a busy machine, this thread's check can come before the watching thread has woken.
    let denied = denial(REVOKED, &record, Reason::Revoked)?.min(checked);
    ensure!(denied > sent, stalled(REVOKED));
    streams.print_line(format!(
        "\n   {REVOKED} is denied as `revoked`, and {BYSTANDER} goes on.\n   \
         revoke sent -> first refusing check  {}\n   \
         revoke sent -> receipt               {}\n",
        millis(denied - sent),
        millis(returned - sent)
    ))?;
    Ok((record, returned))
}

/// Returns the remaining stream's record, and when the control plane had stopped.
fn stop(control_plane: ControlPlane, streams: &mut Streams<'_, '_>) -> Result<(Record, Instant)> {
    streams.print_line("\n3. The control plane stops. Nothing renews the gate's lease.\n")?;
    let stopping = Instant::now();
    let _folder = control_plane.stop();
    let stopped = Instant::now();

    let record = streams.finish(BYSTANDER)?;
    let denied = denial(BYSTANDER, &record, Reason::Stale)?;
    ensure!(denied > stopping, stalled(BYSTANDER));
    streams.print_line(format!(
        "\n   {BYSTANDER} is denied as `stale`.\n   \
         control plane stopped -> first refusing check  {} (lease: {LEASE:?})",
        millis(denied - stopped)
    ))?;
    Ok((record, stopped))
}

/// Whether to interrupt now. A model that writes no words is interrupted regardless, later.
fn is_mid_sentence(record: &Record, tokens: usize) -> bool {
    let in_word = record.text.ends_with(char::is_alphabetic);
    tokens >= if in_word { TOKENS_BEFORE_STOP } else { 2 * TOKENS_BEFORE_STOP }
}

/// When the stream was first denied, provided that `expected` is what ended it.
fn denial(name: &str, record: &Record, expected: Reason) -> Result<Instant> {
    match (record.trace.end, record.first_denial) {
        (Some(End::Denied(reason)), Some(at)) if reason == expected => Ok(at),
        (Some(End::Denied(Reason::Stale)), _) => bail!(stalled(name)),
        (Some(End::Denied(reason)), _) => {
            bail!("{name} was denied as `{reason}`, not `{expected}`")
        }
        _ => bail!(
            "{name} ran to its end, after {} tokens, without being denied as `{expected}`",
            record.trace.checks.len()
        ),
    }
}

fn stalled(name: &str) -> String {
    format!(
        "{name} went stale too early: this machine stalled for longer than the lease of \
         {LEASE:?}. Try again when it is less busy."
    )
}

fn millis(duration: Duration) -> String {
    format!("{:.2} ms", duration.as_secs_f64() * 1e3)
}

fn indented(text: &str) -> String {
    let lines = text.lines().map(|line| format!("   {line}").trim_end().to_owned());
    lines.collect::<Vec<_>>().join("\n")
}
