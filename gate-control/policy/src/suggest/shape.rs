//! What makes two actions alike, and the wider condition that a group of them suggests.
//!
//! Values are listed unless a group has shown three that differ. Even then, only an amount, a file's
//! name, a mailbox or the digits of an identifier may vary. Free text never does.

use std::collections::{BTreeMap, BTreeSet};

use model::api::Facts;
use serde_json::{Number, Value};

use super::ALIKE;
use crate::REDACTED;

const ARGUMENTS: &str = "action.arguments";
/// A number under such a name says which, not how much, so it has no range.
const IDENTIFIERS: [&str; 9] =
    ["account", "code", "id", "no", "number", "pid", "pin", "port", "uid"];
const WORD: &str = "[A-Za-z0-9_-]+";
const MAILBOX: &str = "[A-Za-z0-9._+-]+";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub(super) tool: String,
    /// In CEL.
    workspace: Option<String>,
    /// By the CEL that selects each.
    fields: BTreeMap<String, Kind>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// With how many fields, so that a rule allows no extra one.
    Object(usize),
    Number,
    Like(Pattern),
    /// In CEL.
    Exactly(String),
    Redacted,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pattern {
    regex: String,
    /// What it admits, for people.
    meaning: String,
}

pub(super) struct Generalization {
    /// For any owner and host.
    pub(super) condition: String,
    /// The arguments that it allows and nobody approved, for people.
    pub(super) admits: Vec<String>,
}

impl Shape {
    pub(super) fn of(facts: &Facts) -> Self {
        let fields = fields(facts)
            .into_iter()
            .map(|(path, value)| (Kind::of(&path, value), path))
            .map(|(kind, path)| (path, kind));
        Self {
            tool: facts.action.tool.clone(),
            workspace: facts.action.environment.get("workspace").map(Value::to_string),
            fields: fields.collect(),
        }
    }

    /// `group` must be of this shape, with nothing redacted.
    pub(super) fn generalize(&self, group: &[&Facts]) -> Generalization {
        let mut clauses = vec![match &self.workspace {
            Some(workspace) => format!("action.environment.workspace == {workspace}"),
            None => "!has(action.environment.workspace)".to_owned(),
        }];
        let (mut admits, mut varying) = (Vec::new(), 0);
        let group = Vec::from_iter(group.iter().map(|facts| fields(facts)));
        for (path, kind) in &self.fields {
            let values = || group.iter().filter_map(|fields| fields.get(path).copied());
            let distinct = BTreeSet::from_iter(values().map(Value::to_string));
            varying += usize::from(distinct.len() > 1 && !matches!(kind, Kind::Object(_)));
            clauses.push(match kind {
                Kind::Object(size) => format!("size({path}) == {size}"),
                Kind::Number
                    if distinct.len() >= ALIKE
                        && let Some((least, most)) = range(values()) =>
                {
                    admits.push(format!("{path}: any number from {least} to {most}"));
                    format!("{path} >= {least} && {path} <= {most}")
                }
                Kind::Like(Pattern { regex, meaning }) if distinct.len() >= ALIKE => {
                    admits.push(format!("{path}: {meaning}"));
                    format!("{path}.matches({})", Value::from(format!("^{regex}$")))
                }
                _ => one_of(path, distinct),
            });
        }
        admits.extend((varying > 1).then(|| "any combination of its fields' values".to_owned()));
        Generalization { condition: clauses.join(" && "), admits }
    }

    /// Whether that action may have had this shape, before some of it was redacted.
    pub(super) fn could_hide_in(&self, facts: &Facts) -> bool {
        let other = Self::of(facts);
        let is_hidden = |kind: &Kind| *kind == Kind::Redacted;
        let fits =
            |(path, kind)| self.fields.get(path).is_some_and(|own| own == kind || is_hidden(kind));
        other.tool == self.tool
            && other.fields.values().any(is_hidden)
            && other.fields.iter().all(fits)
    }
}

impl Kind {
    fn of(path: &str, value: &Value) -> Self {
        match value {
            Value::Object(fields) if !fields.is_empty() => Self::Object(fields.len()),
            Value::Number(_) if !is_identifier(path) => Self::Number,
            _ if value.to_string().contains(REDACTED) => Self::Redacted,
            Value::String(text) if let Some(pattern) = pattern(text) => Self::Like(pattern),
            _ => Self::Exactly(value.to_string()),
        }
    }
}

/// Who asked, and where. A rejection from anyone or anywhere else still counts against a rule.
pub(super) fn askers(group: &[&Facts]) -> String {
    const HOST: &str = "action.environment.host";
    let owners = group.iter().map(|facts| Value::from(&*facts.grant.owner).to_string());
    let hosts = || group.iter().map(|facts| facts.action.environment.get("host"));
    let named = BTreeSet::from_iter(hosts().flatten().map(Value::to_string));
    let host = match (hosts().any(|host| host.is_none()), named.is_empty()) {
        (_, true) => format!("!has({HOST})"),
        (true, false) => format!("(!has({HOST}) || {})", one_of(HOST, named)),
        (false, false) => one_of(HOST, named),
    };
    format!("{} && {host}", one_of("grant.owner", owners.collect()))
}

/// By the last word of its last key: `id`, `user_id` or `userId`.
fn is_identifier(path: &str) -> bool {
    let key = path.trim_end_matches(['"', ']']);
    let word = key.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
    let is_it = |name: &&str| {
        let capitalized = name[..1].to_uppercase() + &name[1..];
        word.eq_ignore_ascii_case(name) || word.ends_with(&capitalized) || word.ends_with("ID")
    };
    IDENTIFIERS.iter().any(is_it)
}

fn fields(facts: &Facts) -> BTreeMap<String, &Value> {
    let (mut all, mut unvisited) =
        (BTreeMap::new(), vec![(ARGUMENTS.to_owned(), &facts.action.arguments)]);
    while let Some((path, value)) = unvisited.pop() {
        for (key, inner) in value.as_object().into_iter().flatten() {
            unvisited.push((format!("{path}[{}]", Value::from(&**key)), inner));
        }
        all.insert(path, value);
    }
    all
}

/// What may vary in a text, if anything. No pattern admits a space, a slash or `..` of its own.
fn pattern(text: &str) -> Option<Pattern> {
    let is_made_of = |text: &str, marks: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    if let Some((mailbox, domain)) = text.split_once('@') {
        let is_address = is_made_of(mailbox, "._+-") && is_made_of(domain, ".-");
        return is_address.then(|| Pattern {
            regex: format!("{MAILBOX}@{}", literally(domain)),
            meaning: format!("any mailbox at {domain}"),
        });
    }
    if let Some((folder, file)) = text.rsplit_once('/')
        && let Some((stem, extension)) = file.split_once('.')
        && is_made_of(folder, "/._-")
        && is_made_of(stem, "_-")
        && is_made_of(extension, ".")
    {
        return Some(Pattern {
            regex: format!("{}/{WORD}[.]{}", literally(folder), literally(extension)),
            meaning: format!("any .{extension} file in {folder}/"),
        });
    }
    // Without a name before them, digits could be an account, an address or an amount.
    let name = text.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = text.len() - name.len();
    let is_named =
        name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.ends_with(['-', '_', '#']);
    (digits > 0 && is_named && is_made_of(name, "-_#")).then(|| Pattern {
        regex: format!("{name}[0-9]{{{digits}}}"),
        meaning: format!("{name} followed by any {digits} digits"),
    })
}

/// For text in which only the dot means anything to a regular expression.
fn literally(text: &str) -> String {
    text.replace('.', "[.]")
}

fn range<'a>(values: impl Iterator<Item = &'a Value>) -> Option<(&'a Number, &'a Number)> {
    let mut numbers = Vec::from_iter(values.filter_map(Value::as_number));
    let size = |number: &Number| number.as_f64().unwrap_or_default();
    numbers.sort_by(|one, other| size(one).total_cmp(&size(other)));
    numbers.first().copied().zip(numbers.last().copied())
}

/// JSON is CEL too.
fn one_of(path: &str, values: BTreeSet<String>) -> String {
    match &Vec::from_iter(values)[..] {
        [value] => format!("{path} == {value}"),
        values => format!("{path} in [{}]", values.join(", ")),
    }
}
