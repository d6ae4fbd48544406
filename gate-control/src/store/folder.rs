//! The data folder: its lock, its file names, and files that appear whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// Holds the folder's lock until it is dropped, or the process dies.
#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be, and locks it.
    pub(crate) fn lock(path: &Path) -> Result<Self, TryLockError> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            private().create(true).open(path.join("lock"))
        };
        let lock = open().map_err(TryLockError::Error)?;
        lock.try_lock()?;
        Ok(Self { path: path.to_owned(), _lock: lock })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.path.join("haltgate.db")
    }

    /// Where a store is built before it takes the real one's place.
    pub(crate) fn draft(&self) -> PathBuf {
        self.path.join("haltgate.db.new")
    }

    /// Where a backup is built before it is sent.
    pub(crate) fn backup(&self) -> PathBuf {
        self.path.join("backup.tmp")
    }

    pub(crate) fn token(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.token"))
    }

    /// Makes an empty file that only this user can read, in place of any database there.
    pub(crate) fn blank(path: &Path) -> io::Result<File> {
        Self::journals(path).try_for_each(|journal| Self::discard(&journal))?;
        private().create(true).truncate(true).open(path)
    }

    /// The files that SQLite keeps beside a database.
    pub(crate) fn journals(database: &Path) -> impl Iterator<Item = PathBuf> {
        ["-wal", "-shm", "-journal"].into_iter().map(|suffix| {
            let mut name = database.as_os_str().to_owned();
            name.push(suffix);
            name.into()
        })
    }

    pub(crate) fn discard(path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) fn write_token(&self, name: &str, token: &str) -> io::Result<PathBuf> {
        // A temporary file is readable by this user alone.
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        writeln!(file, "{token}")?;
        file.persist(self.token(name))?.sync_all()?;
        self.sync()?;
        Ok(self.token(name))
    }

    pub(crate) fn adopt_draft(&self) -> io::Result<()> {
        File::open(self.draft())?.sync_all()?;
        fs::rename(self.draft(), self.store())?;
        self.sync()
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}
