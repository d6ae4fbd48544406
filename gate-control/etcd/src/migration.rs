//! Makes a store of format 1 one of format 2, whose readers take every other key as it is.
//!
//! It is one conditional write to the head, so a kill leaves either format, and replicas may race. A
//! replica of the earlier release finds the newer format at its next heartbeat, and stops.

use std::time::Duration;

use etcd_client::{Compare, CompareOp, Txn};
use store::{FORMAT, Result};

use super::append::take_turn;
use super::chunked_kv::ChunkedKv;
use super::format;
use super::keys::{delete, get, put};

const TURN: Duration = Duration::from_secs(1);

pub(super) fn migrate(kv: &ChunkedKv) -> Result<()> {
    let keys = &kv.keys;
    let mut head = kv.get([get(keys.head())])?.key();
    while let Some(old) = head.filter(|it| format::is_outdated(Some(it))) {
        let new = format::encode_position(format::decode_position(Some(&old))?)?;
        // A busy replica of the earlier release could otherwise move the head first every time.
        let retry = [take_turn(kv, TURN)?, get(keys.head())];
        let txn = (Txn::new().when([Compare::value(keys.head(), CompareOp::Equal, old.value())]))
            .and_then([put(keys.head(), new), delete(keys.turn())])
            .or_else(retry);
        let mut answer = kv.members.txn(txn)?;
        if answer.succeeded {
            tracing::info!("the store now has format {FORMAT}, which earlier releases cannot read");
            return Ok(());
        }
        head = answer.key();
        if !format::is_outdated(head.as_ref()) {
            kv.write_if(&[], vec![delete(keys.turn())])?;
        }
    }
    Ok(())
}
