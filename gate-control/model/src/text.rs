//! The rules for users' text, applied before any of it is stored.

use crate::api::Labels;
use crate::limits::{self, Limit};
use crate::problem::{Result, refuse};
use crate::secret;

/// One segment of a grant's name, or a token's name. It is safe in a URL and a shell.
pub fn name(text: &str) -> Result<()> {
    limits::NAME_BYTES.check("a name", text.len())?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-@+".contains(c);
    if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) || !text.chars().all(allowed) {
        refuse!(
            Invalid,
            "the name {text:?} must start with an ASCII letter or digit, and hold only those and . _ - @ +"
        );
    }
    Ok(())
}

/// Trimmed, and not empty.
pub fn field(what: &str, text: &str) -> Result<String> {
    match checked(limits::FIELD_BYTES, what, text)? {
        Some(text) => Ok(text),
        None => refuse!(Invalid, "{what} is empty"),
    }
}

/// Trimmed, and `None` if empty.
pub fn prose(what: &str, text: Option<&str>) -> Result<Option<String>> {
    checked(limits::TEXT_BYTES, what, text.unwrap_or_default())
}

pub fn models(models: &[String]) -> Result<Vec<String>> {
    limits::MODELS.check("the number of models", models.len())?;
    models.iter().map(|text| model(text)).collect()
}

/// A gate compares a model's name whole, so a pattern or a list would cover nothing that was meant.
pub fn model(text: &str) -> Result<String> {
    const NO_NAMES: [&str; 12] = [
        "all",
        "all-proxy-models",
        "all-team-models",
        "any",
        "false",
        "n/a",
        "nan",
        "no-default-models",
        "none",
        "null",
        "true",
        "\\n",
    ];
    let model = field("a model", text)?;
    if model.contains(['*', '?'])
        || model.ends_with('%')
        || !model.contains(char::is_alphanumeric)
        || model == gate_protocol::NO_MODEL
        || NO_NAMES.iter().any(|word| model.eq_ignore_ascii_case(word))
    {
        refuse!(
            Invalid,
            "the model {model:?} is a pattern or a placeholder; give each model's whole name, or none for all"
        );
    }
    // Brackets can be part of a name, as in `large[1m]`.
    let is_unpaired =
        |(open, close)| model.matches::<char>(open).count() != model.matches::<char>(close).count();
    if model.contains(|c| ",;|{}\"“”\n\t，；、".contains(c))
        || model.starts_with(['[', '(', '\'', '‘', '`'])
        || [('[', ']'), ('(', ')')].into_iter().any(is_unpaired)
    {
        refuse!(
            Invalid,
            "the model {model:?} is a list or part of one; give each model by itself, without quotes"
        );
    }
    Ok(model)
}

pub fn labels(labels: &Labels) -> Result<Labels> {
    limits::LABELS.check("the number of labels", labels.len())?;
    let mut checked = Labels::new();
    for (key, value) in labels {
        if key.contains('=') {
            refuse!(Invalid, "a label's key cannot hold `=`");
        }
        if checked.insert(field("a label's key", key)?, field("a label's value", value)?).is_some()
        {
            refuse!(Invalid, "the label {:?} appears twice; keep one value", key.trim());
        }
    }
    Ok(checked)
}

/// Whoever has left must be found however their name was typed.
pub fn same_owner(one: &str, other: &str) -> bool {
    let fold = |text| str::chars(text).flat_map(char::to_lowercase);
    fold(one).eq(fold(other))
}

fn checked(limit: Limit, what: &str, text: &str) -> Result<Option<String>> {
    limit.check(what, text.len())?;
    if secret::appears_in(text) {
        refuse!(
            Invalid,
            "{what} holds a Haltgate key or token, which must not be stored; leave it out"
        );
    }
    Ok(Some(text.trim().to_owned()).filter(|text| !text.is_empty()))
}
