//! The furthest that this control plane has seen the log go. It never serves a store that lacks it.
//!
//! It is kept in a file beside the store, so that a restart forgets nothing. The file is written
//! after each append and is not synced: after a power loss it may be behind, but is never ahead.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ledger::{Digest, Ledger};
use serde::{Deserialize, Serialize};

use super::{Head, Reader, Result, StoreError, StoreIdentity};
use crate::Folder;
use crate::revoked_tokens::RevokedTokens;

/// Padded to this, so that each write replaces the last within one sector, and needs no new room.
const RECORD_BYTES: usize = 256;

/// Clones share it. The default has no file.
#[derive(Clone, Debug, Default)]
pub struct KnownHead(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    note: Option<HeadRecord>,
    path: Option<PathBuf>,
    revoked: Option<RevokedTokens>,
    has_warned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct HeadRecord {
    identity: StoreIdentity,
    revision: u64,
    hash: Digest,
    /// A store with fewer batches of accounts would lend the same tokens again.
    #[serde(default)]
    batches: u64,
    /// The files may then be a mix of two stores, which can have this head and still lack a stop.
    was_replaced: bool,
}

impl KnownHead {
    /// Call before the store is opened, since that could damage a file that has replaced it.
    pub fn read(folder: &Folder) -> Result<Self> {
        let path = folder.known_head();
        let note: Option<HeadRecord> = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            bytes => match bytes?.as_slice() {
                // A loss of power can leave a new file with its length and no content.
                bytes if bytes.iter().all(|byte| *byte == 0) => None,
                bytes => serde_json::from_slice(bytes).map_err(|_| {
                    StoreError::Damaged(format!("{} cannot be read", path.display()))
                })?,
            },
        };
        if note.is_some_and(|note| note.was_replaced) {
            return Err(StoreError::Replaced);
        }
        let revoked = Some(RevokedTokens::read(&folder.revoked_tokens())?);
        Ok(Self(Arc::new(Mutex::new(State { note, path: Some(path), revoked, has_warned: false }))))
    }

    /// Refuses the ledger that was just loaded from `store`, unless it has all that was known.
    pub fn check(&self, store: &dyn Reader, ledger: &Ledger) -> Result<()> {
        let (Some(known), loaded) = (self.lock().note, StoreIdentity::of(ledger)) else {
            return Ok(());
        };
        let goes_on = match store.hash_at(known.revision)? {
            _ if known.was_replaced => return Err(StoreError::Replaced),
            _ if loaded != known.identity => loaded.succeeds(known.identity),
            _ if ledger.meta().batches < known.batches => false,
            Some(hash) => hash == known.hash,
            None => known.revision < store.start()?.0,
        };
        goes_on.then_some(()).ok_or(StoreError::WentBack(known.revision))
    }

    /// `ledger` is the state at `head`, which is durable in a store that has passed [`Self::check`].
    pub fn advance(&self, ledger: &Ledger, (revision, hash): Head) {
        let note = Some(HeadRecord {
            identity: StoreIdentity::of(ledger),
            revision,
            hash,
            batches: ledger.meta().batches,
            was_replaced: false,
        });
        let state = &mut *self.lock();
        if std::mem::replace(&mut state.note, note) != note {
            state.save();
            let noted = state.revoked.as_mut().map_or(Ok(()), |revoked| revoked.follow(ledger));
            state.warn_once(noted);
        }
    }

    /// Saves the note again, since whatever put an old store back may have put an old note back too.
    pub fn note_failure(&self, error: &StoreError) {
        let state = &mut *self.lock();
        if let Some(note) = &mut state.note {
            note.was_replaced |= matches!(error, StoreError::Replaced);
        }
        state.save();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn save(&mut self) {
        let saved = self.note.zip(self.path.as_deref()).map_or(Ok(()), |(note, it)| note.write(it));
        self.warn_once(saved);
    }

    /// A failure costs no gate its lease, since this process still knows all that it could not note.
    fn warn_once(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(%error, "cannot write to the data folder; a restart may miss a rollback");
        }
    }
}

impl HeadRecord {
    fn write(self, path: &Path) -> io::Result<()> {
        let line = format!("{:RECORD_BYTES$}\n", serde_json::to_string(&self)?);
        let file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        file.write_all_at(line.as_bytes(), 0)
    }
}
