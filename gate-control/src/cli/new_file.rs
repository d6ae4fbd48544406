//! A file that appears whole or not at all, is private to its owner, and replaces nothing.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::outcome::{Failure, Status};

/// Dropped without [`NewFile::keep`], it leaves nothing behind.
pub(super) struct NewFile<'a> {
    path: &'a Path,
    folder: &'a Path,
    draft: NamedTempFile,
}

impl<'a> NewFile<'a> {
    pub(super) fn create(path: &'a Path) -> Result<Self, Failure> {
        // `keep` is what guarantees this. Asking now saves the download.
        if path.symlink_metadata().is_ok() {
            return Err(failure(path, &io::ErrorKind::AlreadyExists.into()));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        let draft = tempfile::Builder::new().prefix(".haltgate-").tempfile_in(folder);
        // The error's own text names the draft, which the user never asked for.
        let draft = draft.map_err(|error| failure(path, &error.kind().into()))?;
        Ok(Self { path, folder, draft })
    }

    pub(super) fn append(&mut self, line: &str) -> Result<(), Failure> {
        writeln!(self.draft, "{line}").map_err(|error| failure(self.path, &error))
    }

    pub(super) fn keep(self) -> Result<(), Failure> {
        let Self { path, folder, draft } = self;
        let commit = || {
            draft.as_file().sync_all()?;
            draft.persist_noclobber(path)?;
            File::open(folder)?.sync_all()
        };
        commit().map_err(|error| failure(path, &error))
    }
}

impl Write for NewFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.draft.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.draft.flush()
    }
}

fn failure(path: &Path, error: &io::Error) -> Failure {
    let path = path.display();
    if error.kind() == io::ErrorKind::AlreadyExists {
        let message = format!("{path} exists and is never overwritten; choose another name");
        return Failure::new(Status::Refused, message);
    }
    let cure = "check that its folder exists, is writable and has room";
    Failure::new(Status::Unwritten, format!("cannot write {path} ({error}); {cure}"))
}
