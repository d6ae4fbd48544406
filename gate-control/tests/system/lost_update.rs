//! A real gate on a real stream, with a relay between them that loses one update.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gate_core::protocol::wire::down::Kind;
use gate_core::protocol::{GateState, Instant, follow};
use gate_core::{Config, LinkError, Reason, Verdict};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Request;
use tonic::transport::Endpoint;

use crate::support::*;

const TICK: Duration = Duration::from_millis(5);

#[test]
fn lost_update_brings_a_resync_and_no_early_receipt() {
    let plane = Plane::start(Duration::from_secs(2));
    let [key, kept_key] = ["agent", "kept"].map(|name| plane.admin().create(name));
    let (mut state, config) = (GateState::new("lossy").unwrap(), plane.config("lossy"));
    let gate = state.gate();
    let lose_next = Arc::new(AtomicBool::new(false));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let losing = Arc::clone(&lose_next);
    runtime.spawn(async move {
        loop {
            _ = relay(&mut state, &config, &losing).await;
            state.handle_disconnected(LinkError::Silent);
            sleep(TICK).await;
        }
    });
    let (permit, kept) = (admit(&gate, &key), admit(&gate, &kept_key));
    lose_next.store(true, SeqCst);

    plane.admin().act("agent", "revoke");

    assert!(!permit.check().is_allowed());
    wait_for_verdict(&permit, Verdict::Deny(Reason::Revoked));
    wait_for_verdict(&kept, Verdict::Allow);
    assert!(!lose_next.load(SeqCst), "no update was lost");
}

/// One stream, to its first error. `lose_next` drops the next update that carries a grant.
async fn relay(
    state: &mut GateState,
    config: &Config,
    lose_next: &AtomicBool,
) -> Result<(), Box<dyn Error>> {
    let (up, queue) = mpsc::unbounded_channel();
    let flush = |state: &mut GateState| {
        std::iter::from_fn(|| state.poll_message())
            .try_for_each(|message| up.send(message).map_err(Box::new))
    };
    state.handle_connected(Instant::now());
    flush(state)?;
    let mut request = Request::new(UnboundedReceiverStream::new(queue));
    request.metadata_mut().insert("authorization", format!("Bearer {}", config.token).parse()?);
    let endpoint = Endpoint::from_shared(config.url.clone())?;
    let mut down = follow(endpoint.connect().await?, request).await?;
    loop {
        if let Ok(message) = timeout(TICK, down.message()).await {
            let message = message?.ok_or("the stream ended")?;
            let has_grant =
                matches!(&message.kind, Some(Kind::Update(it)) if !it.grants.is_empty());
            if !(has_grant && lose_next.swap(false, SeqCst)) {
                state.handle_message(message, Instant::now())?;
            }
        }
        state.handle_timeout(Instant::now())?;
        flush(state)?;
    }
}
