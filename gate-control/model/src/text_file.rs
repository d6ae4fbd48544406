//! A text file as any editor saves it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::limits::Limit;
use crate::problem::{Code, Result, refuse};

pub fn read(path: &Path, limit: Limit) -> Result<String> {
    decode(&read_bytes(path, limit)?)
}

pub fn read_bytes(path: &Path, limit: Limit) -> Result<Vec<u8>> {
    let unreadable = |error: io::Error| {
        Code::Invalid.because(format!("cannot read {}: {error}", path.display()))
    };
    let file = File::open(path).map_err(unreadable)?;
    limit.check("the file", file.metadata().map_err(unreadable)?.len())?;
    // A pipe has no length to check beforehand.
    let mut bytes = Vec::new();
    file.take(limit.max + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    limit.check("the file", bytes.len())?;
    Ok(bytes)
}

/// Text with no byte order mark, whose lines all end in LF.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let breaks = before.matches(['\n', '\r']).count() - before.matches("\r\n").count();
        let (line, encoding) = (breaks + 1, encoding.name());
        refuse!(
            Invalid,
            "line {line} is not {encoding} text; save the file as UTF-8 \
             (in a spreadsheet, as \"CSV UTF-8\")"
        );
    }
    if !text.contains('\r') {
        return Ok(text.into_owned());
    }
    // It may be very large, so each copy is dropped as the next is made.
    let text = { text }.replace("\r\n", "\n");
    Ok(text.replace('\r', "\n"))
}
