//! Writes that end in a receipt: to one grant, to a selection, or to the fleet's switch.

use model::api::{Action, ActionRequest, Labels, Selection};

use super::args::{Change, Global, One, Switch, Target};
use super::outcome::{Failure, Report, Status};
use super::render;

/// `request` carries what is particular to `action`.
pub(super) fn one(
    global: &Global,
    action: Action,
    one: One,
    request: ActionRequest,
) -> Result<Report, Failure> {
    let Change { reason, if_version, write } = one.change;
    let request = ActionRequest { reason, if_version, ..request };
    global.receipt(&global.writer(write)?.act(&one.name, action, &request)?)
}

pub(super) fn target(
    global: &Global,
    action: Action,
    target: Target,
    tree: bool,
) -> Result<Report, Failure> {
    let Target { name, owner, labels: pairs, dry_run, change } = target;
    if let Some(name) = name {
        let request = ActionRequest { tree, ..ActionRequest::default() };
        return one(global, action, One { name, change }, request);
    }
    let Change { reason, if_version, write } = change;
    let selection = Selection { owner, labels: labels(pairs)?, reason, if_version, dry_run };
    if dry_run {
        return global.report(&global.client()?.preview(action, &selection)?, render::preview);
    }
    global.receipt(&global.writer(write)?.select(action, &selection)?)
}

/// `action` is `Pause` or `Resume`.
pub(super) fn switch(global: &Global, action: Action, switch: Switch) -> Result<Report, Failure> {
    if !switch.all && switch.model.is_none() {
        return target(global, action, switch.target, false);
    }
    let Change { reason, if_version, write } = switch.target.change;
    let request =
        ActionRequest { reason, if_version, model: switch.model, ..ActionRequest::default() };
    let client = global.writer(write)?;
    global.receipt(&match action {
        Action::Resume => client.resume_all(&request)?,
        _ => client.pause_all(&request)?,
    })
}

/// A key given twice is refused: keeping either value would stop less than the user meant.
pub(super) fn labels(pairs: Vec<(String, String)>) -> Result<Labels, Failure> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        if labels.contains_key(&key) {
            let message = format!("--label {key} is given twice; a grant has one value for a key");
            return Err(Failure::new(Status::Usage, message));
        }
        labels.insert(key, value);
    }
    Ok(labels)
}
