//! Checks what an agent sends, and reduces an action to what is bound, compared and stored.

use ledger::Digest;
use model::api::{Code, ToolCall};
use model::json;
use model::limits::{FIELD_BYTES, JSON_DEPTH, TEXT_BYTES};
use model::problem::{Result, refuse};
use policy::{Policy, redact};
use serde::Serialize;
use serde_json::{Number, Value};

use super::caller::Caller;

pub(super) fn check(action: &ToolCall) -> Result<()> {
    let ToolCall { tool, arguments, call_id, plan_version, effect, environment } = action;
    for (what, text) in [("`tool`", tool), ("`call_id`", call_id)] {
        FIELD_BYTES.check(what, text.len())?;
        if text.trim().is_empty() {
            refuse!(Invalid, "{what} is empty");
        }
    }
    FIELD_BYTES.check("`plan_version`", plan_version.as_ref().map_or(0, String::len))?;
    TEXT_BYTES.check("`effect`", effect.as_ref().map_or(0, String::len))?;
    for value in environment.values().chain([arguments]) {
        check_depth(value)?;
        if large_numbers(value).iter().any(|number| number.is_f64()) {
            refuse!(Invalid, "a number of 2^53 or more must be an integer of 64 bits, or a string");
        }
    }
    Ok(())
}

/// What is bound and compared.
pub(super) fn without_prose(policy: &Policy, mut action: ToolCall) -> ToolCall {
    policy.remove_prose(&action.tool, &mut action.arguments);
    action
}

/// Covers redacted fields too. It is keyed, so the log confirms no guess at them.
pub(super) fn digest(caller: &Caller, action: &ToolCall) -> Result<Digest> {
    Ok(caller.sign(&[b"action", &canonical(action)?]))
}

pub(super) fn process(caller: &Caller, name: Option<&str>) -> Option<Digest> {
    name.map(|name| caller.sign(&[b"process", name.as_bytes()]))
}

/// A new call id, effect or environment does not make a rejected action a new one. The first is the
/// same for a sub-agent, and the second under a policy that redacts other fields.
pub(super) fn fingerprints(
    caller: &Caller,
    action: &ToolCall,
    redacted: &ToolCall,
) -> Result<[Digest; 2]> {
    let essentials = |it: &ToolCall| canonical(&(&it.tool, &it.arguments, &it.plan_version));
    Ok([Digest::of(essentials(redacted)?), caller.sign(&[b"fingerprint", &essentials(action)?])])
}

pub(super) fn redacted(mut action: ToolCall, fields: &[String]) -> ToolCall {
    let mut environment = Value::from_iter(action.environment);
    redact(&mut action.arguments, fields);
    redact(&mut environment, fields);
    action.environment = serde_json::from_value(environment).unwrap_or_default();
    let mut effect = Value::from(action.effect);
    redact(&mut effect, fields);
    action.effect = effect.as_str().map(str::to_owned);
    action
}

/// RFC 8785 makes every number a double. So large integers follow it, with all their digits.
fn canonical(value: &impl Serialize) -> Result<Vec<u8>> {
    let write = || {
        let mut bytes = serde_json_canonicalizer::to_vec(value).ok()?;
        for number in large_numbers(&serde_json::to_value(value).ok()?) {
            bytes.extend(format!(" {number}").bytes());
        }
        Some(bytes)
    };
    write().ok_or_else(|| Code::Invalid.because("the action cannot be written as RFC 8785 JSON"))
}

/// Answers wrap a value in a few more levels, and clients must be able to read them.
pub(super) fn check_depth(value: &Value) -> Result<()> {
    fn depth(value: &Value) -> usize {
        children(value).map(|child| 1 + depth(child)).max().unwrap_or(0)
    }
    JSON_DEPTH.check("the nesting", depth(value))
}

fn large_numbers(value: &Value) -> Vec<&Number> {
    let own = value.as_number().filter(|number| json::is_large(number));
    own.into_iter().chain(children(value).flat_map(large_numbers)).collect()
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    value.as_array().into_iter().flatten().chain(fields)
}
