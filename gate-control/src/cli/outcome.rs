//! How a command ends: what it prints, and its exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use model::api::Problem;
use serde_json::json;

use super::render;

/// Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Complete = 0,
    Refused = 1,
    Usage = 2,
    Incomplete = 3,
    Unknown = 4,
    Unreachable = 5,
    Unwritten = 6,
    Interrupted = 130,
}

pub(super) struct Report {
    /// Escaped already.
    pub text: String,
    pub status: Status,
}

impl Report {
    /// For a command that has written its own output.
    pub(super) const SILENT: Self = Self { text: String::new(), status: Status::Complete };

    pub(super) fn complete_if(self, complete: bool) -> Self {
        Self { status: if complete { Status::Complete } else { Status::Incomplete }, ..self }
    }
}

pub(super) struct Failure {
    status: Status,
    message: String,
    code: serde_json::Value,
    idempotency_key: Option<String>,
}

impl Failure {
    pub(super) fn new(status: Status, message: impl Display) -> Self {
        let code = match status {
            Status::Usage => "usage",
            Status::Unknown => "outcome_unknown",
            Status::Unreachable => "unreachable",
            Status::Unwritten => "unwritten",
            Status::Interrupted => "interrupted",
            Status::Complete | Status::Incomplete | Status::Refused => "refused",
        };
        Self { status, message: message.to_string(), code: code.into(), idempotency_key: None }
    }

    fn print(&self, as_json: bool) {
        let Self { message, code, idempotency_key, .. } = self;
        let mut error = json!({ "code": code, "message": message });
        if let Some(key) = idempotency_key {
            error["idempotency_key"] = json!(key);
        }
        let line = match render::json(&json!({ "error": error })) {
            Ok(line) if as_json => line,
            _ => format!("haltgate: {}", render::text(message)),
        };
        complain(&line);
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { code: json!(problem.code), ..Self::new(Status::Refused, problem.message) }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Status::Unwritten, format!("cannot write the answer as JSON: {error}"))
    }
}

impl From<client::Error> for Failure {
    fn from(error: client::Error) -> Self {
        match error {
            client::Error::Refused(problem) => problem.into(),
            client::Error::Config(_) => Self::new(Status::Usage, error),
            client::Error::Unreachable { .. } => Self::new(Status::Unreachable, error),
            client::Error::OutcomeUnknown { idempotency_key, cause } => {
                let message = format!(
                    "the change may or may not have been made ({cause}); \
                     run the same command again with --idempotency-key {idempotency_key}"
                );
                Self {
                    idempotency_key: Some(idempotency_key),
                    ..Self::new(Status::Unknown, message)
                }
            }
            // Nothing says that a failure of another kind changed nothing.
            _ => Self::new(Status::Unknown, error),
        }
    }
}

pub(super) fn finish(result: Result<Report, Failure>, as_json: bool) -> ExitCode {
    let status = result.and_then(|report| {
        if !report.text.is_empty() {
            print(&report.text)?;
        }
        Ok(report.status)
    });
    let status = status.unwrap_or_else(|failure| {
        failure.print(as_json);
        failure.status
    });
    ExitCode::from(status as u8)
}

/// Prints help, the version or a usage error, which can quote the user's arguments.
pub(super) fn finish_parsing(error: &clap::Error) -> ExitCode {
    let text = error.render().to_string().lines().map(render::text).collect::<Vec<_>>().join("\n");
    if error.use_stderr() {
        complain(&text);
        return ExitCode::from(Status::Usage as u8);
    }
    finish(Ok(Report { text, status: Status::Complete }), false)
}

/// Writes escaped text and a newline. Returns false if the reader has gone, as `head` does.
pub(super) fn print(text: &str) -> Result<bool, Failure> {
    let mut stdout = io::stdout().lock();
    match writeln!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::new(
            Status::Unwritten,
            format!("the command ran, but its output cannot be written: {error}"),
        )),
    }
}

/// Writes escaped text to standard error.
pub(super) fn complain(text: &str) {
    // If this fails too, only the exit status is left to tell.
    let _ = writeln!(io::stderr(), "{text}");
}
