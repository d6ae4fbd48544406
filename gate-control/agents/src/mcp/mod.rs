//! A relay between an MCP client and its server, in which each tool call needs a claim.
//!
//! Messages stay plain JSON, so that whatever is not a tool call passes through unchanged. A call
//! is sent on as it was parsed, so the server reads just what was approved.

mod call;
mod http;
mod message;
mod relay;
mod stdio;

use std::ffi::OsString;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use ::http::{HeaderName, HeaderValue, Uri};
use client::Client;
use model::ids::Digest;
use serde_json::Value;

use self::message::Message;
use self::relay::Relay;

/// For calls to withdraw their requests, and again for the server to exit.
const CLOSING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Options {
    pub server: Server,
    /// With one, the policy knows a tool as `mcp__NAME__TOOL`.
    pub name: Option<String>,
    /// How long a call goes on without an answer from the control plane.
    pub outage_grace: Duration,
}

#[derive(Debug)]
pub enum Server {
    /// A program and its arguments.
    Command(OsString, Vec<OsString>),
    Url(Uri, Vec<(HeaderName, HeaderValue)>),
}

/// Takes messages for one side. If that side has gone, its `Inlet` ends.
type Outlet = Box<dyn Fn(Message) + Send + Sync>;
type Inlet = Box<dyn Iterator<Item = io::Result<Message>> + Send>;

/// Serves on standard input and output, until the client leaves. It fails if the server does.
pub fn serve(client: Client, options: Options) -> io::Result<()> {
    let (mut child, to_server, from_server) = match &options.server {
        Server::Command(program, arguments) => start(program, arguments)?,
        Server::Url(url, headers) => {
            let (outlet, inlet) = http::connect(url, headers)?;
            (None, outlet, inlet)
        }
    };
    let relay = Arc::new(Relay::new(client, options, stdio::outlet(io::stdout()), to_server)?);
    let (ended, end) = mpsc::channel();
    let pump = |mut inlet: Inlet, take: fn(&Arc<Relay>, Message), at_its_end| {
        let (relay, ended) = (Arc::clone(&relay), ended.clone());
        let pump = move || inlet.try_for_each(|it| it.map(|message| take(&relay, message)));
        thread::Builder::new().spawn(move || ended.send({ pump }().and(at_its_end)))
    };
    pump(stdio::inlet(io::stdin()), Relay::take_from_client, Ok(()))?;
    pump(from_server, Relay::take_from_server, Err(io::Error::other("the MCP server has gone")))?;
    drop(ended);

    let outcome = end.recv().map_err(io::Error::other);
    relay.cancel_all();
    wait_until(|| relay.is_idle());
    relay.hang_up();
    if let Some(child) = &mut child {
        wait_until(|| !matches!(child.try_wait(), Ok(None)));
        child.kill().and_then(|()| child.wait())?;
    }
    outcome?
}

fn start(program: &OsString, arguments: &[OsString]) -> io::Result<(Option<Child>, Outlet, Inlet)> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
    // The agent's key is not the server's to use.
    for (name, _) in env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"HALTGATE_")) {
        command.env_remove(name);
    }
    let mut child = command.spawn().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot start {}: {error}", program.display()))
    })?;
    let (input, output) =
        child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    Ok((Some(child), stdio::outlet(input), stdio::inlet(output)))
}

fn wait_until(mut is_done: impl FnMut() -> bool) {
    let give_up_at = Instant::now() + CLOSING_TIME;
    while !is_done() && Instant::now() < give_up_at {
        thread::sleep(Duration::from_millis(10));
    }
}

impl Server {
    /// For an approver. Arguments, a path or a query can hold a secret, so none is shown.
    fn describe(&self) -> String {
        match self {
            Self::Command(program, _) => program.to_string_lossy().into_owned(),
            Self::Url(url, _) => url.host().unwrap_or_default().to_owned(),
        }
    }
}

fn version_of(definition: &Value) -> String {
    hex::encode(&Digest::of(definition.to_string()).0[..8])
}
