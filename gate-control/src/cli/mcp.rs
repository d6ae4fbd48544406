//! `haltgate mcp`: an MCP server behind the policy.

use std::env;
use std::ffi::OsString;

use agents::mcp::{self, Options, Server};
use clap::{ArgGroup, Args};
use client::Client;
use ureq::http::{HeaderName, HeaderValue, Uri};

use super::args::Global;
use super::outcome::{Failure, Report, Status};

#[derive(Args)]
#[command(group = ArgGroup::new("server").required(true))]
pub(super) struct Mcp {
    /// The URL of a server that speaks streamable HTTP
    #[arg(group = "server", value_name = "SERVER_URL")]
    server_url: Option<String>,
    /// The server's command
    #[arg(group = "server", last = true)]
    command: Vec<OsString>,
    /// Give its tools to the policy as mcp__NAME__TOOL
    #[arg(long)]
    name: Option<String>,
    /// Send the server that header, with the value of that environment variable
    #[arg(long, value_name = "HEADER=VARIABLE", conflicts_with = "command")]
    header_from: Vec<String>,
}

pub(super) fn run(global: &Global, options: Mcp) -> Result<Report, Failure> {
    let Mcp { server_url, command, name, header_from } = options;
    let server = match command.split_first() {
        Some((program, arguments)) => Server::Command(program.clone(), arguments.to_vec()),
        None => {
            let headers = header_from.iter().map(|it| header(it)).collect::<Result<_, _>>()?;
            Server::Url(url(&server_url.unwrap_or_default())?, headers)
        }
    };
    let config = global.config()?;
    let options = Options { server, name, outage_grace: config.outage_grace };
    mcp::serve(Client::new(&config)?, options)
        .map_err(|it| Failure::new(Status::Unreachable, it))?;
    Ok(Report::SILENT)
}

/// Neither of these quotes what it was given, which may be a secret.
fn url(text: &str) -> Result<Uri, Failure> {
    let url =
        text.parse().ok().filter(|it: &Uri| matches!(it.scheme_str(), Some("http" | "https")));
    let cure = "the server's URL starts with http:// or https://, and a command comes after `--`";
    url.ok_or_else(|| Failure::new(Status::Usage, cure))
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue), Failure> {
    let parse = || {
        let (name, variable) = text.split_once('=')?;
        let mut value = HeaderValue::try_from(env::var(variable).ok()?).ok()?;
        value.set_sensitive(true);
        Some((name.parse().ok()?, value))
    };
    let cure =
        "--header-from takes a header and a variable that is set, as in Authorization=DOCS_AUTH";
    parse().ok_or_else(|| Failure::new(Status::Usage, cure))
}
