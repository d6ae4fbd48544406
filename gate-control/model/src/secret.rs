//! The shape of keys and tokens, so that they can be made and kept out of stored or returned text.

use std::io;
use std::ops::Range;

pub const KEY_PREFIX: &str = "hg_";
pub const TOKEN_PREFIX: &str = "hgt_";
const DIGITS: usize = 64;

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

pub fn spell(prefix: &str, bytes: [u8; 32]) -> String {
    format!("{prefix}{}", hex::encode(bytes))
}

pub fn appears_in(text: &str) -> bool {
    find(text).is_some()
}

pub fn redact(mut text: String) -> String {
    while let Some(digits) = find(&text) {
        text.replace_range(digits, "…");
    }
    text
}

fn find(text: &str) -> Option<Range<usize>> {
    [KEY_PREFIX, TOKEN_PREFIX, gate_protocol::OBSERVER_PREFIX]
        .into_iter()
        .flat_map(|prefix| text.match_indices(prefix).map(|(at, prefix)| at + prefix.len()))
        .map(|start| start..start + DIGITS)
        .find(|range| {
            text.as_bytes()
                .get(range.clone())
                .is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
        })
}
