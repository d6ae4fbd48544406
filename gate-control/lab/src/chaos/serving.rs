//! A `haltgate serve` process of our own.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use super::{Process, TIMEOUT};

/// For [`serve`] to listen on a port that is free.
pub const ANY_PORT: &str = "127.0.0.1:0";

/// Runs `program` with its data and its log in `folder`, and returns once it listens.
pub fn serve(
    program: &Path,
    folder: &Path,
    listen: &str,
    options: &[String],
) -> io::Result<(Process, SocketAddr)> {
    let (mut serve, log) = (Command::new(program), folder.join("log"));
    serve.env_clear().env("HALTGATE_LOG", "error").stderr(File::create(&log)?);
    serve.args(["serve", "--listen", listen, "--data"]).arg(folder.join("data")).args(options);
    let process = Process::spawn(&mut serve)?;
    let line = process.read_line(TIMEOUT)?.unwrap_or_default();
    let Some(Ok(address)) = line.split_once("http://").map(|(_, address)| address.parse()) else {
        let cause = fs::read_to_string(log)?;
        return Err(io::Error::other(format!("its control plane failed: {}", cause.trim())));
    };
    Ok((process, address))
}

/// The token for `role` that the first start in `folder` wrote.
pub fn token(folder: &Path, role: &str) -> io::Result<String> {
    fs::read_to_string(folder.join(format!("data/{role}.token")))
}
