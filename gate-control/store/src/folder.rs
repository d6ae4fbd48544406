//! The data folder: its lock, its file names, and files that appear whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Holds the folder's lock until it is dropped, or the process dies.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self, TryLockError> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            private().create(true).open(path.join("lock"))
        };
        let lock = open().map_err(TryLockError::Error)?;
        lock.try_lock()?;
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn store(&self) -> PathBuf {
        self.path.join("haltgate.db")
    }

    /// Where the first store is built.
    pub fn draft(&self) -> PathBuf {
        self.path.join("haltgate.db.new")
    }

    /// Where a restored store is built. Not the draft, which says that there never was a store.
    pub fn restoring(&self) -> PathBuf {
        self.path.join("haltgate.db.restoring")
    }

    /// Where a backup is built before it is sent.
    pub fn backup(&self) -> PathBuf {
        self.path.join("backup.tmp")
    }

    pub fn known_head(&self) -> PathBuf {
        self.path.join("head")
    }

    pub fn revoked_tokens(&self) -> PathBuf {
        self.path.join("revoked-tokens")
    }

    pub fn token(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.token"))
    }

    pub fn webhook_secret(&self) -> PathBuf {
        self.path.join("webhook.secret")
    }

    pub fn webhook_cursor(&self) -> PathBuf {
        self.path.join("webhook.cursor")
    }

    /// Makes an empty file that only this user can read, in place of any database there.
    pub fn blank(path: &Path) -> io::Result<File> {
        Self::journals(path).try_for_each(|journal| Self::discard(&journal))?;
        private().create(true).truncate(true).open(path)
    }

    /// The files that SQLite keeps beside a database.
    pub fn journals(database: &Path) -> impl Iterator<Item = PathBuf> {
        ["-wal", "-shm", "-journal"].into_iter().map(|suffix| Self::beside(database, suffix))
    }

    pub fn beside(database: &Path, suffix: &str) -> PathBuf {
        let mut name = database.as_os_str().to_owned();
        name.push(suffix);
        name.into()
    }

    pub fn discard(path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub fn write_token(&self, name: &str, token: &str) -> io::Result<PathBuf> {
        Self::write_line(&self.token(name), token)?;
        Ok(self.token(name))
    }

    /// Kept outside the store too, since a restore needs it most when the store is unreadable.
    pub fn note_lease(&self, lease: Duration) -> io::Result<()> {
        // Writing it again would take room, and a start must not need any.
        if self.noted_lease() == Some(lease) {
            return Ok(());
        }
        Self::write_line(&self.path.join("lease"), &humantime::format_duration(lease).to_string())
    }

    pub fn noted_lease(&self) -> Option<Duration> {
        humantime::parse_duration(fs::read_to_string(self.path.join("lease")).ok()?.trim()).ok()
    }

    /// Which store on etcd this folder has served, so that its loss is not taken for a first start.
    pub fn note_identity(&self, identity: super::StoreIdentity) -> io::Result<()> {
        Self::write_line(&self.origin(), &serde_json::to_string(&identity)?)
    }

    pub fn noted_identity(&self) -> Option<super::StoreIdentity> {
        serde_json::from_slice(&fs::read(self.origin()).ok()?).ok()
    }

    pub fn origin(&self) -> PathBuf {
        self.path.join("etcd-origin")
    }

    /// Makes that file the store.
    pub fn adopt(&self, draft: &Path) -> io::Result<()> {
        File::open(draft)?.sync_all()?;
        fs::rename(draft, self.store())?;
        File::open(&self.path)?.sync_all()
    }

    /// Replaces the file at `path`, which is one of this folder's.
    pub fn write_line(path: &Path, line: &str) -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        // A temporary file is readable by this user alone.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}
