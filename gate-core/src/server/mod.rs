//! Gates an HTTP server that is built on tower, such as axum's. Needs the feature `server`, and a
//! tokio runtime with timers.
//!
//! [`GateLayer`] admits each request and checks all of its response. The handler does the two
//! things that only it can: it names the model, and it says what each item costs. If it
//! upgrades the connection, it also passes the socket through an [`Upgrade`].
//!
//! ```no_run
//! # use futures_util::{Stream, stream};
//! # fn generate() -> impl Stream<Item = String> { stream::empty() }
//! use gate_core::Denied;
//! use gate_core::server::{Admission, Gated};
//!
//! async fn reply(
//!     admission: Admission,
//!     prompt_tokens: u64,
//! ) -> Result<impl Stream<Item = Result<String, Denied>>, Denied> {
//!     let permit = admission.permit("smollm2")?;
//!     permit.set_prompt(prompt_tokens);
//!     permit.pay(prompt_tokens).await?;
//!     Ok(Gated::charging(permit, generate(), |_token| 1))
//! }
//! ```

mod admission;
mod events;
mod keep_alive;
mod layer;
mod payment;
mod readiness;
mod response;
mod socket;
mod stream;
mod waiting;

pub use admission::Admission;
pub use layer::{GateLayer, GateService};
pub use response::GatedBody;
pub use socket::{GatedSocket, Upgrade};
pub use stream::Gated;
