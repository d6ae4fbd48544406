//! The digests of every token that this folder has seen revoked. A restore leaves them revoked, even
//! if the store that revoked them is lost or has gone back.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ledger::{Digest, Ledger};

/// One digest on each line. Lines are only ever added.
#[derive(Debug)]
pub struct RevokedTokens {
    path: PathBuf,
    noted: HashSet<Digest>,
}

impl RevokedTokens {
    /// A line that a crash cut short is skipped, and is written again from the ledger.
    pub fn read(path: &Path) -> io::Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        let digests = bytes.split(|byte| *byte == b'\n').map(hex::FromHex::from_hex);
        Ok(Self { path: path.to_owned(), noted: digests.flatten().map(Digest).collect() })
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.noted.contains(digest)
    }

    /// Adds those that are revoked in this committed ledger.
    pub fn follow(&mut self, ledger: &Ledger) -> io::Result<()> {
        for token in ledger.tokens().filter(|token| token.revoked) {
            if !self.contains(&token.digest) {
                let mut file =
                    File::options().append(true).create(true).mode(0o600).open(&self.path)?;
                file.write_all(format!("\n{}", token.digest).as_bytes())?;
                self.noted.insert(token.digest);
            }
        }
        Ok(())
    }
}
