//! The readers of other programs' files and of typed text. The input's first byte chooses one.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::sync::LazyLock;
use std::time::Duration;

use agents::hook::{self, Answer, Host};
use client::import::{litellm, trace};
use ledger::fixtures::START;
use model::api::{ActionFacts, Facts};
use model::spending::{self, Period, Rate};
use policy::Policy;
use serde_json::{Value, json};

const ONLY_LS: &str = r#"[tools.Bash]
tier = "conditional"
when = "commands(action.arguments.command).all(c, c[0] == 'ls')""#;
const IDLE_REDIRECTS: [&str; 6] =
    ["2>&1", "2>/dev/null", "2> /dev/null", ">/dev/null", "> /dev/null", "</dev/null"];

pub fn run(input: &[u8]) {
    let Some((choice, bytes)) = input.split_first() else { return };
    let text = String::from_utf8_lossy(bytes);
    match choice % 8 {
        0 => litellm_export(bytes),
        1 => _ = trace::parse(bytes),
        2 => limits(&text),
        3 => hook_event(bytes),
        4 => policy_file(&text),
        5 => redaction(&text),
        _ => shell_script(&text),
    }
}

/// A NUL parts the keys from the teams.
fn litellm_export(bytes: &[u8]) {
    let mut files = bytes.splitn(2, |byte| *byte == 0);
    let Ok(converted) = litellm::convert(files.next().unwrap_or_default(), files.next(), START)
    else {
        return;
    };
    let mut paths = BTreeSet::new();
    for grant in converted.rows.iter().map(|row| &row.grant) {
        let path = grant.path();
        assert!(
            path.rsplit_once('/').is_none_or(|(parent, _)| paths.contains(parent)),
            "{path} has no parent"
        );
        assert!(paths.insert(path), "a grant twice");
        assert!(
            grant.key_sha256.as_ref().is_none_or(|hash| hash.len() == 64),
            "a key that is no hash"
        );
    }
}

/// What a limit was read as must be read as itself.
fn limits(text: &str) {
    if let Ok(rate) = Rate::parse(text) {
        assert_eq!(Rate::parse(&rate.to_string()).ok(), Some(rate));
    }
    if let Ok(period) = Period::parse(text) {
        assert_eq!(Period::parse(&period.to_string()).ok(), Some(period));
        assert!(period.end_after(START) > START);
    }
    if let Ok(tokens) = spending::tokens("budget", text) {
        assert_eq!(spending::tokens("budget", &tokens.to_string()).ok(), Some(tokens));
    }
    assert_ne!(spending::check_in(text).ok(), Some(Duration::ZERO));
    assert!(spending::warn_at(text).ok() <= Some(100));
}

fn hook_event(bytes: &[u8]) {
    let no_control_plane = || Err("there is none".to_owned());
    let answer = hook::answer(
        Host::Claude,
        Cursor::new(bytes.to_vec()),
        no_control_plane,
        Duration::from_secs(20),
    );
    assert!(!matches!(answer, Answer::NoObjection), "a tool ran with nobody asked");
}

fn policy_file(text: &str) {
    let Ok(policy) = Policy::parse(text) else { return };
    let facts = bash("git status");
    let ruling = policy.decide(&facts);
    assert_eq!(ruling.handling, policy.decide(&facts).handling);
}

fn redaction(text: &str) {
    let (fields, secret) = (["api_key".to_owned()], "0f9a7c41e2b8d653");
    let value = serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    let mut arguments = json!([value, { "apiKey": secret }]);
    policy::redact(&mut arguments, &fields);
    assert_eq!(arguments[1]["apiKey"], policy::REDACTED);
}

/// A second, cruder reading must agree that all of it is `ls`.
fn shell_script(script: &str) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| Policy::parse(ONLY_LS).expect("a policy"));
    if !POLICY.decide(&bash(script)).is_automatic() {
        return;
    }
    let (mut bare, mut quote) = (String::new(), None);
    for character in script.chars() {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (None, _) => bare.push(character),
            (Some(open), _) if open == character => (quote, bare) = (None, bare + "x"),
            (Some('"'), '$' | '`' | '\\') => panic!("an expansion within quotes"),
            (Some(_), _) => {}
        }
    }
    let bare =
        IDLE_REDIRECTS.iter().fold(bare, |bare, it| bare.replace(it, " ")).replace("&&", ";");
    assert!(quote.is_none() && !bare.contains(|it| "$`\\(){}[]<>*?#!&".contains(it)), "{bare:?}");
    let mut names = bare.split([';', '|', '\n']).filter_map(|it| it.split_whitespace().next());
    assert!(names.all(|name| name == "ls"), "{bare:?}");
}

fn bash(script: &str) -> Facts {
    let action = ActionFacts {
        tool: "Bash".into(),
        arguments: json!({ "command": script }),
        ..ActionFacts::default()
    };
    Facts { action, ..Facts::default() }
}
