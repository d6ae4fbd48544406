//! What the hook adds to a coding agent's tool call that needs no person.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, iter};

use gate_control::api::types::{NewGrant, NewPolicy};
use haltgate_benches::Target::AtMostTimes;
use haltgate_benches::{Report, Row};
use lab::bench::{Distribution, OwnPlane};
use serde_json::json;

use crate::Options;

const POLICY: &str = include_str!("../../../../examples/coding-agent/policy.toml");

pub fn run(options: &Options, report: &mut Report) -> io::Result<()> {
    // The default name starts with a dot, and the policy asks about any such folder.
    let (program, repository) = (env::current_exe()?, tempfile::TempDir::with_prefix("work")?);
    let plane = OwnPlane::start(&program, Vec::new())?;
    let admin = plane.access()?.client()?;
    let policy = NewPolicy { text: POLICY.into(), ..NewPolicy::default() };
    admin.apply_policy(&policy).map_err(io::Error::other)?;
    let grant =
        NewGrant { name: "coder".into(), owner: Some("bench".into()), ..NewGrant::default() };
    let key = admin.create_grant(&grant).map_err(io::Error::other)?.key.unwrap_or_default();
    for words in ["init --quiet", "-c user.name=b -c user.email=b commit --allow-empty --message=b"]
    {
        finish(Command::new("git").args(words.split(' ')).current_dir(&repository), "")?;
    }

    let [mut hook, mut whoami] = <[Distribution; 2]>::default();
    for call in 0..options.size(500, 20) {
        let event = json!({
            "hook_event_name": "PreToolUse", "session_id": "1", "cwd": repository.path(),
            "tool_name": "Bash", "tool_input": { "command": format!("git log -n {call} | wc -l") },
        });
        let runs = [(&["hook", "claude"][..], event.to_string()), (&["whoami"], String::new())];
        for ((arguments, input), times) in iter::zip(runs, [&mut hook, &mut whoami]) {
            let mut command = Command::new(&program);
            command.args(arguments).env("HALTGATE_URL", plane.url()).env("HALTGATE_TOKEN", &key);
            let start = Instant::now();
            finish(&mut command, &input)?;
            times.record(start.elapsed());
        }
    }
    let row = Row::new("an automatic call through the hook, p50", hook.quantile(0.5));
    report.add(row.beside("haltgate whoami, p50", whoami.quantile(0.5)).target(AtMostTimes(3.0)));
    Ok(())
}

fn finish(command: &mut Command, input: &str) -> io::Result<()> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    child.stdin.take().map_or(Ok(()), |mut pipe| pipe.write_all(input.as_bytes()))?;
    match child.wait()? {
        status if status.success() => Ok(()),
        status => Err(io::Error::other(format!("{:?} ended with {status}", command.get_args()))),
    }
}
