//! Why the control plane cannot start: the cause, and the cure.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use life_cycle::OpenError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    #[error("cannot set the webhook up: {0}")]
    Webhook(String),
    #[error("the lease must be between {min:?} and {max:?}; pass another --lease")]
    Lease { min: Duration, max: Duration },
    #[error(
        "{0} is beyond loopback, where tokens could be read and leases forged without TLS; \
         pass --tls-cert and --tls-key, or accept that with --insecure-allow-plaintext"
    )]
    Plaintext(SocketAddr),
    #[error(
        "cannot set up TLS: {0}; check that the files are PEM, and that the key is the certificate's"
    )]
    Tls(String),
    #[error("{0} is already in use; stop what is listening there, or pass another --listen")]
    AddressInUse(SocketAddr),
    #[error("cannot listen on {address}: {cause}; pass another --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Store(#[from] OpenError),
    #[error("the control plane failed: {0}")]
    System(#[from] io::Error),
}

impl StartError {
    pub(super) fn listen(address: SocketAddr, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::AddrInUse => Self::AddressInUse(address),
            _ => Self::Listen { address, cause },
        }
    }
}
