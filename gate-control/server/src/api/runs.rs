//! A paused run, stored with its request for another process to resume.
//!
//! A run can hold anything that the agent has seen, so it is encrypted under the agent's key, which
//! the control plane never stores. Nothing in it is redacted: only that key can load it, and the
//! tools of a resumed run need its real values.

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ledger::{Approval, ApprovalAction, ApprovalId, Ledger, Permission};
use model::api::{Code, RunState, Wait};
use model::problem::Result;
use model::{limits, secret};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde_json::value::RawValue;

use super::approvals::advance;
use super::caller::Caller;
use super::http;
use super::http::{Answer, Path, Query};
use crate::present::ShownApproval;
use crate::workers::Workers;

/// A large run takes several of its caller's open requests, which bounds the memory of them all.
const BYTES_PER_PLACE: u64 = 256 << 10;

pub(super) async fn save(
    State(workers): State<Workers>,
    caller: Caller,
    Path(id): Path<String>,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<ShownApproval>> {
    let declared = body.size_hint().exact().unwrap_or(u64::MAX).min(limits::RUN_BYTES.max);
    let _room = caller.driver.open_requests(true, declared / BYTES_PER_PLACE)?;
    let (attempt, body) = caller.attempt_unparsed(limits::RUN_BYTES, Permission::Act, body).await?;
    let caller = attempt.caller.clone();
    let approval = own(&caller, &id).await?;
    let sealed = workers.run(move || {
        // Parsed, it could take a hundred times the memory.
        let run: RunState<Box<RawValue>> = http::parse(&body)?;
        caller.check_for_keys("the run's state", run.state.get())?;
        let json = serde_json::to_vec(&run).ok();
        json.and_then(|json| seal(&caller, approval.id, json))
            .ok_or_else(|| Code::Unavailable.because("the run cannot be encrypted"))
    });
    advance(&attempt, id, ApprovalAction::SaveRun(sealed.await?), wait).await
}

/// Answers with a [`RunState`], as it was stored.
pub(super) async fn load(caller: Caller, Path(id): Path<String>) -> Answer<impl IntoResponse> {
    let approval = own(&caller, &id).await?;
    let sealed = approval.text.run.as_ref();
    let sealed = sealed.ok_or_else(|| Code::NotFound.because(format!("{id} has no stored run")))?;
    let json = open(&caller, approval.id, sealed).ok_or_else(|| {
        Code::Forbidden.because("the run was stored under another key, which has been rotated")
    })?;
    Ok(([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], json))
}

async fn own(caller: &Caller, id: &str) -> Result<Approval> {
    let id = id.to_owned();
    let find = move |ledger: &Ledger, principal| {
        let approval = ledger.find_approval(&principal, &id)?;
        approval.check_party(&principal)?;
        Ok(approval.clone())
    };
    caller.read(Permission::Act, find).await
}

/// The nonce, the ciphertext and its tag, in base 64.
fn seal(caller: &Caller, id: ApprovalId, mut bytes: Vec<u8>) -> Option<String> {
    let nonce: [u8; NONCE_LEN] = secret::random().ok()?;
    let unique = Nonce::assume_unique_for_key(nonce);
    key(caller, id)?.seal_in_place_append_tag(unique, Aad::empty(), &mut bytes).ok()?;
    Some(BASE64.encode([&nonce[..], &bytes].concat()))
}

fn open(caller: &Caller, id: ApprovalId, sealed: &str) -> Option<Vec<u8>> {
    let mut bytes = BASE64.decode(sealed).ok()?;
    let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    let plain = key(caller, id)?.open_in_place(nonce, Aad::empty(), rest).ok()?;
    Some(plain.to_vec())
}

fn key(caller: &Caller, id: ApprovalId) -> Option<LessSafeKey> {
    let key = caller.sign(&[b"run", &id.0.to_be_bytes()]);
    UnboundKey::new(&CHACHA20_POLY1305, &key.0).ok().map(LessSafeKey::new)
}
