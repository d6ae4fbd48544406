//! `haltgate verify`.

use clap::Args;
use lab::verify::{self, Finding, Options};
use serde_json::json;

use super::args::Global;
use super::outcome::{Failure, Report, Status};
use super::render;

#[derive(Args)]
pub(super) struct Verify {
    /// The inference server, such as http://127.0.0.1:8000
    #[arg(value_name = "URL", value_parser = server)]
    server: String,
    /// The model to ask for [default: the first that it lists]
    #[arg(long)]
    model: Option<String>,
    /// The length of the replies that are stopped
    #[arg(long, value_name = "TOKENS", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(20..))]
    max_tokens: u32,
}

pub(super) fn run(
    global: &Global,
    Verify { server, model, max_tokens }: Verify,
) -> Result<Report, Failure> {
    let checks = verify::run(&global.client()?, Options { url: server, model, max_tokens })?;
    let any = |is: fn(&Finding) -> bool| checks.iter().any(|it| is(&it.finding));
    let status = if any(|it| matches!(it, Finding::Violated(_))) {
        Status::Refused
    } else if any(|it| matches!(it, Finding::Unproven(_))) {
        Status::Unknown
    } else {
        Status::Complete
    };
    let summary = json!({ "ok": status == Status::Complete, "checks": checks });
    Ok(Report { status, ..global.report(&summary, |_| render::findings(&checks))? })
}

fn server(text: &str) -> Result<String, &'static str> {
    let is_url = ["http://", "https://"].iter().any(|scheme| text.trim().starts_with(scheme));
    is_url.then(|| text.to_owned()).ok_or("it must begin with http:// or https://")
}
