//! Throw-away grants, all under one root, so that two writes remove them.

use std::io;
use std::time::Duration;

use client::Client;
use model::api::{Action, ActionRequest, Import, ImportRow, NewGrant};
use model::limits;

#[derive(Debug)]
pub struct Grants {
    client: Client,
    root: String,
    created: u64,
}

/// A grant to stop, and a key that stopping it ends. It holds a secret, so it has no `Debug`.
#[derive(Clone)]
#[allow(missing_debug_implementations)]
pub struct Target {
    pub name: String,
    pub key: String,
}

impl Grants {
    /// The root expires after `lifetime`, in case nothing gets to remove it.
    pub fn open(client: Client, lifetime: Duration) -> Result<Self, client::Error> {
        // Names are never reused, so any that differs from the last run's will do.
        let root =
            format!("bench-{}-{}", jiff::Timestamp::now().as_millisecond(), std::process::id());
        client.create_grant(&NewGrant {
            name: root.clone(),
            owner: Some("haltgate-bench".to_owned()),
            purpose: Some("Throw-away grants of `haltgate bench stop`".to_owned()),
            expires: Some(format!("{}s", lifetime.as_secs())),
            ..NewGrant::default()
        })?;
        Ok(Self { client, root, created: 0 })
    }

    pub fn root(&self) -> &str {
        &self.root
    }

    /// Returns once every gate has them.
    pub fn create(&mut self, count: usize) -> io::Result<Vec<Target>> {
        let rows = (0..count).map(|_| self.next_row(None)).collect();
        self.import(rows)
    }

    /// With a budget that never runs out, so that gates borrow tokens for it as they would in use.
    pub(super) fn create_metered(&mut self) -> io::Result<Target> {
        let row = self.next_row(Some(limits::BUDGET_TOKENS.max));
        self.import(vec![row])?.pop().ok_or_else(|| io::Error::other("an import created nothing"))
    }

    /// Revokes and archives them, which takes them out of lists and of gates' memory.
    pub fn remove(&self) -> Result<(), client::Error> {
        let act = |action| self.client.act(&self.root, action, &ActionRequest::default());
        act(Action::Revoke).and_then(|_| act(Action::Archive)).map(drop)
    }

    fn next_row(&mut self, budget: Option<u64>) -> ImportRow {
        self.created += 1;
        let name = format!("{}/{}", self.root, self.created);
        ImportRow {
            row: self.created,
            grant: NewGrant { name, budget, ..NewGrant::default() },
            remove: Vec::new(),
        }
    }

    fn import(&self, rows: Vec<ImportRow>) -> io::Result<Vec<Target>> {
        let imported = self.client.import(&Import { rows }).map_err(io::Error::other)?.grants;
        let targets = imported
            .into_iter()
            .map(|it| Target { name: it.name, key: it.key.unwrap_or_default() });
        Ok(targets.collect())
    }
}
