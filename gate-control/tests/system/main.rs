//! The whole product, tested from outside: the real binary, real sockets, and gates in processes
//! of their own where a test kills or freezes them.
//!
//! Tests wait for conditions and assert no speeds. The one bound on time is the lease, which is a
//! safety property, and is judged from the gates' own records.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

mod access;
mod apply;
mod approvals;
mod bad_input;
mod bench;
mod bench_fleet;
mod bounds;
mod budgets;
mod chaos;
mod clock;
mod clones;
mod confinement;
mod data_folder;
mod delegation;
mod diagnosis;
mod durability;
mod edits;
#[cfg(feature = "etcd")]
mod etcd;
mod feed;
mod floods;
mod formats;
mod imports;
mod leases;
mod life_cycle;
mod limits;
mod lost_update;
mod observers;
mod overview;
mod policies;
mod records;
mod recovery;
#[cfg(feature = "etcd")]
mod replicas;
mod rollbacks;
mod rotation;
mod rulings;
mod states;
mod staying_up;
mod stops;
mod support;
mod tls;
mod trail;
mod usage;
mod writes;
