//! Claude Code's settings. They are edited in place, so their order and layout are kept.

use std::path::Path;
use std::{env, fmt};

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstRootNode};
use model::api::{Code, Problem};
use model::problem::{Result, refuse};
use serde_json::Value;

use super::Host;
use super::settings::{HookCommand, position_of_ours, read_with};

const SWITCH: &str = "disableAllHooks";
pub(super) const MANAGED: &str = "/etc/claude-code/managed-settings.json";

/// Claude Code skips a whole file that is not plain JSON, and so would skip the hook.
pub(super) fn parse(text: &str) -> Result<Value> {
    if text.trim().is_empty() {
        Ok(Value::Null)
    } else {
        serde_json::from_str(text).map_err(invalid)
    }
}

pub(super) fn merge(text: &str, command: &HookCommand) -> Result<String> {
    let settings = parse(text)?;
    let root = CstRootNode::parse(text, &ParseOptions::default()).map_err(invalid)?;
    let top = root.object_value_or_create().ok_or_else(|| invalid("it is not an object"))?;
    let hooks =
        top.object_value_or_create("hooks").ok_or_else(|| invalid("`hooks` is not an object"))?;
    for event in Host::Claude.events() {
        let groups = hooks.array_value_or_create(event);
        let groups = groups.ok_or_else(|| invalid(format!("`hooks.{event}` is not a list")))?;
        let group = to_input(&command.group(Host::Claude, event));
        let earlier = position_of_ours(Host::Claude, &settings["hooks"][event])?;
        match earlier.and_then(|place| groups.elements().get(place)?.as_object()) {
            Some(earlier) => _ = earlier.replace_with(group),
            None => _ = groups.append(group),
        }
    }
    Ok(root.to_string())
}

/// A project's settings outrank the user's, and those that an administrator manages outrank both.
pub(super) fn check_switches(installed_in: &Path) -> Result<()> {
    let managed = read_with(Path::new(MANAGED), parse)?;
    let is_managed = installed_in == Path::new(MANAGED);
    if managed["allowManagedHooksOnly"] == true && !is_managed {
        refuse!(Conflict, "only hooks in {MANAGED} run here; install with `--settings {MANAGED}`");
    }
    let here = env::current_dir().unwrap_or_default();
    let of_projects = here.ancestors().filter(|_| !is_managed).flat_map(|folder| {
        ["settings.json", "settings.local.json"].map(|name| folder.join(".claude").join(name))
    });
    for file in of_projects.chain([installed_in.to_owned(), MANAGED.into()]) {
        if read_with(&file, parse).is_ok_and(|settings| settings[SWITCH] == true) {
            refuse!(
                Conflict,
                "{} sets `{SWITCH}`, so tools run unchecked; remove that",
                file.display()
            );
        }
    }
    Ok(())
}

fn to_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(truth) => CstInputValue::Bool(*truth),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(to_input).collect()),
        Value::Object(fields) => CstInputValue::Object(
            fields.iter().map(|(key, it)| (key.clone(), to_input(it))).collect(),
        ),
    }
}

fn invalid(cause: impl fmt::Display) -> Problem {
    Code::Invalid.because(format!("Claude Code cannot use this as its settings: {cause}"))
}
