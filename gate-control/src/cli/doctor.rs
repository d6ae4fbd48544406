//! `haltgate doctor`: takes each step that a gate takes to connect, and stops at the first to fail.
//! Given a grant's key, it checks the hooks of coding agents instead.

use std::fmt::Display;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use agents::hook::{self, Host};
use client::Client;
use gate_core::{Config, Gate};
use model::api::{Code, Problem, Role};
use serde::Serialize;
use serde_json::json;
use ureq::http::Uri;

use super::args::Global;
use super::outcome::{Failure, Report, Status};
use super::render;

#[derive(Debug, Serialize)]
pub(super) struct Check {
    /// Absent on a check of the settings.
    pub url: Option<String>,
    pub check: &'static str,
    pub ok: bool,
    pub detail: String,
}

struct Examination<'a> {
    url: Option<&'a str>,
    checks: &'a mut Vec<Check>,
}

pub(super) fn run(global: &Global) -> Result<Report, Failure> {
    let mut checks = Vec::new();
    let settings = Config::from_env_with(global.url.clone(), None).and_then(|config| {
        Ok((Vec::from_iter(config.urls()?.into_iter().map(str::to_owned)), config))
    });
    let summary =
        settings.as_ref().map(|(_, config)| format!("the gate's name is {}", config.name));
    Examination { url: None, checks: &mut checks }.note("settings", summary);
    if let Ok((urls, mut config)) = settings {
        config.name = format!("doctor@{}", config.name);
        for url in urls {
            config.url.clone_from(&url);
            Examination { url: Some(&url), checks: &mut checks }.examine(&config);
        }
    }
    let ok = checks.iter().all(|check| check.ok);
    let report =
        global.report(&json!({ "ok": ok, "checks": checks }), |_| render::checks(&checks))?;
    Ok(Report { status: if ok { report.status } else { Status::Refused }, ..report })
}

impl Examination<'_> {
    fn examine(&mut self, config: &Config) -> Option<()> {
        let began = Instant::now();
        self.note("network", dial(&config.url, config.timeout))?;
        let dial_time = began.elapsed();
        let identity = Client::new(config).and_then(|client| client.whoami());
        let is_answered = |code| matches!(code, Code::Unauthenticated | Code::Forbidden);
        let answer = match &identity {
            Err(error) if !error.code().is_some_and(is_answered) => Err(error),
            _ => Ok("a control plane answers"),
        };
        self.note("server", answer)?;
        let hosts = Vec::from_iter(Host::ALL.into_iter().filter(|host| host.is_present()));
        if let Some(agent) = identity.as_ref().ok().filter(|it| it.is_agent() && !hosts.is_empty())
        {
            self.note("token", Ok::<_, String>(format!("it is the key of {}", agent.name)));
            hosts.into_iter().for_each(|host| _ = self.note("hook", installed_hook(host)));
            return Some(());
        }
        let role = identity.map_err(|error| error.to_string()).and_then(|it| match &*it.role {
            role if role == Role::Gate.as_str() => Ok(format!("{} has the role gate", it.name)),
            role if role == Role::Observer.as_str() => {
                Ok(format!("{} has the role observer, so its gates enforce nothing", it.name))
            }
            role => Err(format!("{} has the role {role}; a gate needs gate.token", it.name)),
        });
        self.note("token", role)?;
        self.note("lease", lease(config, dial_time))
    }

    fn note(
        &mut self,
        check: &'static str,
        found: Result<impl Display, impl Display>,
    ) -> Option<()> {
        let (ok, url) = (found.is_ok(), self.url.map(str::to_owned));
        let detail = found.map_or_else(|it| it.to_string(), |it| it.to_string());
        self.checks.push(Check { url, check, ok, detail });
        ok.then_some(())
    }
}

fn installed_hook(host: Host) -> Result<String, Problem> {
    let file = host.file_with_hook()?;
    hook::check(host, &file)?;
    Ok(format!("{} makes {host} ask before every tool", file.display()))
}

fn dial(url: &str, timeout: Duration) -> Result<String, String> {
    let url: Uri = url.parse().map_err(|error| format!("the URL is malformed: {error}"))?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    let addresses = (host, port).to_socket_addrs();
    let mut failure = format!("{host} has no address; check the name and DNS");
    let mut passed = String::new();
    for address in addresses.map_err(|error| format!("{failure} ({error})"))? {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(_) => return Ok(format!("{address} accepts connections{passed}")),
            Err(error) => {
                let cure = "check that `haltgate serve` runs, its --listen, and any firewall";
                failure = format!("cannot connect to {address} ({error}); {cure}");
                passed += &format!(", but {address} does not ({error})");
            }
        }
    }
    Err(failure)
}

/// The gate says goodbye when it is dropped, so no later stop waits for it.
fn lease(config: &Config, dial_time: Duration) -> Result<String, String> {
    let gate = Gate::connect(config.clone()).map_err(|error| {
        if dial_time > config.timeout / 2 {
            format!("{error}. Connecting alone took {dial_time:.1?}, so check DNS and each address")
        } else {
            format!(
                "{error}. The JSON API works, so a proxy may be blocking HTTP/2 or gRPC streams"
            )
        }
    })?;
    let status = gate.status();
    // An observer starts without one.
    if status.lease_remaining.is_zero() {
        return Err(status
            .problem
            .map_or_else(|| "the gate got no lease in time".to_owned(), |it| it.to_string()));
    }
    let (revision, left) = (status.revision, status.lease_remaining.as_millis());
    Ok(format!("a gate synced to revision {revision}, and had {left} ms of its lease left"))
}
