//! Codex's settings. Codex skips a hook until its hash is marked as trusted there, and only Codex
//! knows that hash, so it is asked.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fmt, mem, thread};

use model::api::{Code, Problem};
use model::problem::{Result, refuse};
use serde_json::{Value, json};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, value};

use super::Host;
use super::settings::{HookCommand, is_ours, items, position_of_ours};

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn parse(text: &str) -> Result<Value> {
    // The error's own text quotes the line, which may hold a secret.
    toml_edit::de::from_str(text).map_err(|error| {
        let before = &text[..text.floor_char_boundary(error.span().unwrap_or_default().start)];
        invalid(format!("line {}: {}", before.matches('\n').count() + 1, error.message()))
    })
}

pub(super) fn merge(text: &str, command: &HookCommand) -> Result<String> {
    let settings = parse(text)?;
    let mut document: DocumentMut = text.parse().map_err(invalid)?;
    table(&mut document, "features")?["hooks"] = value(true);
    for event in Host::Codex.events() {
        let entry = &mut table(&mut document, "hooks")?[event];
        let mut groups = match mem::take(entry).into_array_of_tables() {
            Ok(groups) => groups,
            Err(it) if it.is_none() || it.as_array().is_some_and(|it| it.is_empty()) => {
                ArrayOfTables::new()
            }
            Err(_) => return Err(invalid(format!("`hooks.{event}` is not a list of tables"))),
        };
        let group = toml_edit::ser::to_document(&command.group(Host::Codex, event));
        let group = group.map_err(invalid)?.into_table();
        // Trust goes by position, so the user's own hooks must keep theirs.
        let earlier = position_of_ours(Host::Codex, &settings["hooks"][event])?;
        match earlier.and_then(|place| groups.get_mut(place)) {
            Some(earlier) => earlier.extend(group),
            None => groups.push(group),
        }
        *entry = groups.into();
    }
    Ok(document.to_string())
}

/// Marks these, which are ours, and no other hook.
pub(super) fn trust(text: &str, hooks: &[Value]) -> Result<String> {
    let mut document: DocumentMut = text.parse().map_err(invalid)?;
    for hook in hooks.iter().filter(|hook| hook["source"] == "user") {
        let (Some(key), Some(hash)) = (hook["key"].as_str(), hook["currentHash"].as_str()) else {
            continue;
        };
        let state = table(table(table(&mut document, "hooks")?, "state")?, key)?;
        (state["enabled"], state["trusted_hash"]) = (value(true), value(hash));
    }
    Ok(document.to_string())
}

pub(super) fn check_trust(hooks: &[Value]) -> Result<()> {
    let runs = |hook: &&Value| {
        hook["enabled"] == true
            && matches!(hook["trustStatus"].as_str(), Some("trusted" | "managed"))
    };
    for event in ["preToolUse", "postToolUse"] {
        if !hooks.iter().filter(runs).any(|hook| hook["eventName"] == event) {
            refuse!(
                Conflict,
                "Codex does not trust the {event} hook here, or has hooks switched off, so tools \
                 run unchecked; run `haltgate hook install codex`"
            );
        }
    }
    Ok(())
}

/// Our hooks, as Codex sees them from the current directory.
pub(super) fn listed_hooks() -> Result<Vec<Value>> {
    let answer = ask_codex().map_err(|error| {
        Code::Unavailable.because(format!(
            "`codex app-server` did not list its hooks ({error}), so Codex may skip this one; put \
             `codex` on the PATH, and try again"
        ))
    })?;
    let hooks = items(&answer["result"]["data"][0]["hooks"]).iter();
    Ok(hooks.filter(|hook| is_ours(Host::Codex, hook)).cloned().collect())
}

fn ask_codex() -> io::Result<Value> {
    let client = json!({ "name": "haltgate", "version": env!("CARGO_PKG_VERSION") });
    let messages = [
        json!({ "id": 1, "method": "initialize", "params": { "clientInfo": client } }),
        json!({ "method": "initialized" }),
        json!({ "id": 2, "method": "hooks/list", "params": { "cwds": [env::current_dir()?.to_string_lossy()] } }),
    ];
    let mut command = Command::new("codex");
    command.arg("app-server").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut codex = command.spawn()?;
    let (mut input, output) =
        codex.stdin.take().zip(codex.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let (send, answer) = mpsc::channel();
    thread::spawn(move || {
        let lines = BufReader::new(output).lines().map_while(io::Result::ok);
        let mut answers = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        answers.find(|it| it["id"] == 2).map(|it| send.send(it))
    });
    let asked = messages.iter().try_for_each(|message| writeln!(input, "{message}"));
    let answer = asked.and_then(|()| answer.recv_timeout(TIMEOUT).map_err(io::Error::other));
    // The end of its input also ends the program behind a launcher.
    drop(input);
    codex.kill().and_then(|()| codex.wait()).and(answer)
}

fn table<'a>(parent: &'a mut Table, key: &str) -> Result<&'a mut Table> {
    let entry = parent.entry(key).or_insert_with(|| {
        let mut table = Table::new();
        table.set_implicit(true);
        table.into()
    });
    *entry = mem::take(entry).into_table().map_or_else(|other| other, Item::Table);
    entry.as_table_mut().ok_or_else(|| invalid(format!("`{key}` is not a table")))
}

fn invalid(cause: impl fmt::Display) -> Problem {
    Code::Invalid.because(format!("Codex cannot use this as its settings: {cause}"))
}
