//! One kept connection that sends stops.

use std::io;

use client::Client;
use model::api::{Action, ActionRequest, Receipt};

use super::connection::{Connection, idempotency_header};
use super::{Access, Slot, Timing};

pub(super) enum Caller {
    Bare(Connection),
    /// For TLS, proxies and lists of replicas.
    Client(Client),
}

impl Caller {
    pub(super) fn new(access: &Access) -> io::Result<Self> {
        let Some(address) = access.direct else { return access.client().map(Self::Client) };
        Ok(Self::Bare(Connection::new(address, &access.operator.token)))
    }

    /// Makes sure of the connection, which the control plane closes if it is left idle.
    pub(super) fn warm_up(&mut self) -> io::Result<()> {
        match self {
            Self::Client(client) => client.whoami().map(drop).map_err(io::Error::other),
            Self::Bare(bare) => {
                let request = bare.request("GET /v1/whoami", "", "");
                bare.exchange(&request).or_else(|_| bare.exchange(&request)).map(drop)
            }
        }
    }

    pub(super) fn stop(
        &mut self,
        name: &str,
        action: Action,
        slot: Slot,
    ) -> io::Result<(Timing, Receipt)> {
        match self {
            Self::Client(client) => slot.time(|| {
                client.act(name, action, &ActionRequest::default()).map_err(io::Error::other)
            }),
            Self::Bare(bare) => {
                let route = format!("POST /v1/grants/{name}/{}", action.as_str());
                let request = bare.request(&route, &idempotency_header()?, "");
                let (timing, body) = slot.time(|| bare.exchange(&request))?;
                Ok((timing, serde_json::from_slice(&body)?))
            }
        }
    }
}
