//! Work that keeps a lone control plane's log busy for several leases, and must cost no gate its own.

use std::time::Duration;
use std::{io, thread};

use client::Client;
use gate_core::protocol::Instant;
use model::api::{Action, ActionRequest, NewGrant};
use model::limits;

use super::rig::Rig;
use crate::sqlite::WriteLock;
use crate::tree;

/// Under the 10 s after which a control plane gives a stalled append up.
const LONGEST_STALL: Duration = Duration::from_secs(8);
const STALL_LEASES: u32 = 4;
const TREE: &str = "large";

/// The revoke is sent once another client's write is waiting for the lock.
pub(super) fn slow_disk(rig: &mut Rig) -> io::Result<()> {
    let stall = LONGEST_STALL.min(rig.lease * STALL_LEASES);
    let lock = WriteLock::take(&rig.replica(0).data())?;
    let end = Instant::now() + stall;
    thread::sleep(stall / 8);
    rig.stop_during(|_| {
        thread::sleep(end.since(Instant::now()));
        drop(lock);
        Ok(())
    })?;
    rig.hold_last_stop_to_lease();
    Ok(())
}

pub(super) fn large_write(rig: &mut Rig) -> io::Result<()> {
    let leaves = tree::leaves_in(rig.large_write_grants);
    let act = |client: &Client, action, request: ActionRequest| {
        client.act(TREE, action, &request).map(drop).map_err(io::Error::other)
    };
    let select = |client: &Client, action| {
        client.select(action, &tree::all_leaves(TREE)).map(drop).map_err(io::Error::other)
    };
    let plain = ActionRequest::default;
    stop_behind(rig, |it| tree::import(it, TREE, leaves, &NewGrant::default()).map(drop))?;
    let tokens = Some(limits::BUDGET_TOKENS.max);
    stop_behind(rig, |it| act(it, Action::SetBudget, ActionRequest { tokens, ..plain() }))?;
    let owner = Some("another".to_owned());
    stop_behind(rig, |it| act(it, Action::Transfer, ActionRequest { owner, ..plain() }))?;
    stop_behind(rig, |it| select(it, Action::Pause).and_then(|()| select(it, Action::Resume)))?;
    act(&rig.client, Action::Revoke, plain())?;
    stop_behind(rig, |it| {
        act(it, Action::Archive, plain()).and_then(|()| act(it, Action::Erase, plain()))
    })?;
    // Whatever a write leaves to be done later must cost no lease either.
    rig.pause(2.0);
    Ok(())
}

/// Revokes the next target just after `write` has begun, and returns when both have.
fn stop_behind(
    rig: &mut Rig,
    write: impl FnOnce(&Client) -> io::Result<()> + Send,
) -> io::Result<()> {
    let client = rig.client.clone();
    thread::scope(|scope| {
        let writing = scope.spawn(|| write(&client));
        rig.pause(0.1);
        let stopped = rig.stop();
        writing.join().unwrap_or_else(|_| Err(io::Error::other("a thread panicked"))).and(stopped)
    })
}
