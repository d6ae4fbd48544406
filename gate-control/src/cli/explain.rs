//! `haltgate explain`. The key comes from standard input, since others can see a command's arguments.

use std::io::{self, BufRead, IsTerminal, Read};

use model::api::KeyQuestion;
use model::ids::Digest;
use model::limits;

use super::args::Global;
use super::outcome::{self, Failure, Report, Status};
use super::render;

pub(super) fn run(global: &Global, model: Option<String>) -> Result<Report, Failure> {
    let client = global.client()?;
    let question = KeyQuestion { key_sha256: Digest::of(read_key()?).to_string(), model };
    let explanation = client.explain(&question)?;
    let report = global.report(&explanation, render::explanation)?;
    let status = explanation.reason.map_or(report.status, |_| Status::Refused);
    Ok(Report { status, ..report })
}

fn read_key() -> Result<String, Failure> {
    if io::stdin().is_terminal() {
        outcome::complain("Paste the key, and press Enter:");
    }
    let mut line = String::new();
    match io::stdin().lock().take(limits::HEADER_BYTES.max).read_line(&mut line) {
        Ok(_) if !line.trim().is_empty() => Ok(line.trim().to_owned()),
        _ => Err(Failure::new(Status::Usage, "give the key as one line on standard input")),
    }
}
