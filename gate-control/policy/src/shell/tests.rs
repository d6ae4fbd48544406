use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};

use fastrand::Rng;
use model::api::Cases;
use serde_json::json;

use super::commands;
use crate::Policy;
use crate::tests::facts;

const STARTER: &str = include_str!("../../../../examples/coding-agent/policy.toml");
const STARTER_CASES: &str = include_str!("../../../../examples/coding-agent/cases.json");

const ALLOWED: &[&str] =
    &["git status", "ls -la src", "git log -n 3", "grep -in 'a b' src", "pwd", "cat \"a.txt\""];
/// No such program exists where they are run.
const ASKED: &[&str] = &["danger now", "git push", "git diff --output=x", "cat ../up", "ls /"];
#[rustfmt::skip]
const FORMS: &[&str] = &[
    "A; B", "A && B", "A || B", "A | B", "A\nB", "A & B", "A |& B", "A;B", "A &&\nB", "A \\\nB",
    "A\\\nB", "A\n\\\nB", "A\rB", "A #B", "A # c\nB", "A#c; B", "(A; B)", "{ A; B; }", "! A",
    "A $(B)", "A `B`", "A \"$(B)\"", "A \"`B`\"", "A '$(B)'", "A <(B)", "A >(B)", "A ${x:-$(B)}",
    "A $((`B`))", "A $'\\'' ; B '", "A \"\\\" ; B\"", "A '\\' ; B", "A \\' ; B \\'", "A 'x'\"; B\"",
    "A > out", "A >> out", "A 2> out", "A &> out", "A >| out", "A <> out", "A >&out", "A < in",
    "A 2>&1", "A 2>&1 B", "A 2>/dev/null", "A >/dev/null/../../out", "A >/dev/null B", "> out A",
    "A <<E\n$(B)\nE", "A <<< $(B)", "X=1 A", "X=$(B) A", "PATH=. A", "A; X=1", "time A", "A *",
    "A {a,/}", "A ~", "A a=~", "A $HOME", "A ''", "ls() { B; }; A", "if A; then B; fi",
    "for x in 1; do B; done", "eval 'A'", "sh -c 'A'", "A\u{a0}B", "A\u{2028}B", "A\u{b}B",
];
const STRAYS: &[char] =
    &['\'', '"', '\\', '\n', ' ', '\t', ';', '&', '|', '$', '`', '#', '>', '<', '=', '~', '2', '!'];

/// Runs nothing: with no programs and no built-ins, every command reaches the handler. Each writes a
/// file of its own, since those of a pipeline run at once.
const RECORDER: &str = r#"
command_not_found_handle() { printf '%s\0' "$@" > "$RECORDS/$BASHPID"; return "$STATUS"; }
enable -n cd echo pwd test true false exec
PATH=/nonexistent
eval "$1"
wait"#;

fn script(rng: &mut Rng, depth: u8) -> String {
    if depth == 0 {
        let from = if rng.u8(..4) == 0 { ASKED } else { ALLOWED };
        return from[rng.usize(..from.len())].to_owned();
    }
    let among = if rng.bool() { 5 } else { FORMS.len() };
    let form = FORMS[rng.usize(..among)];
    let mut text = String::new();
    for c in form.chars() {
        match c {
            'A' | 'B' if !form.contains("PATH") || text.ends_with(' ') => {
                let depth = rng.u8(..depth);
                text += &script(rng, depth);
            }
            c => text.push(c),
        }
    }
    if rng.u8(..4) == 0 {
        text.insert(
            text.floor_char_boundary(rng.usize(..=text.len())),
            STRAYS[rng.usize(..STRAYS.len())],
        );
    }
    text
}

/// Every command that bash runs, whether they all succeed or all fail. It must write no file.
fn run_by_bash(script: &str) -> BTreeSet<Vec<String>> {
    let [records, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(folder.path().join("--output=found-by-a-glob"), "").unwrap();
    for status in ["0", "1"] {
        let mut bash = Command::new("bash");
        bash.args(["--norc", "-c", RECORDER, "bash", script]).current_dir(&folder);
        bash.env("RECORDS", records.path()).env("STATUS", status).env("HOME", "/home");
        bash.stdin(Stdio::null()).output().unwrap();
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "{script:?} wrote a file");
    let records = fs::read_dir(&records).unwrap().map(|it| fs::read_to_string(it.unwrap().path()));
    records.map(|it| it.unwrap().split_terminator('\0').map(str::to_owned).collect()).collect()
}

#[test]
fn a_script_is_automatic_only_if_all_that_bash_would_run_of_it_is() {
    let policy = Policy::parse(STARTER).unwrap();
    let is_automatic = |script: &str| {
        let mut facts = facts("Bash", json!({ "command": script }));
        facts
            .action
            .environment
            .extend(["directory", "revision"].map(|it| (it.into(), json!("a"))));
        policy.decide(&facts).is_automatic()
    };
    assert!(ALLOWED.iter().all(|it| is_automatic(it)) && !ASKED.iter().any(|it| is_automatic(it)));

    let mut rng = Rng::with_seed(21);
    let scripts = BTreeSet::from_iter((0..2500).map(|_| script(&mut rng, 2)));
    let automatic = Vec::from_iter(scripts.iter().filter(|it| is_automatic(it)));
    assert!(automatic.len() > 200 && automatic.len() < scripts.len() / 2, "{}", automatic.len());
    for script in automatic {
        let read = BTreeSet::from_iter(commands(script).unwrap());
        for words in run_by_bash(script) {
            assert!(read.contains(&words), "{script:?} runs {words:?}, and was read as {read:?}");
            let quoted = words[1..].iter().map(|word| match word.contains('\'') {
                true => format!(" \"{word}\""),
                false => format!(" '{word}'"),
            });
            let alone = format!("{}{}", words[0], String::from_iter(quoted));
            assert!(is_automatic(&alone), "{script:?} runs {alone:?}, which would ask");
        }
    }
}

#[test]
fn words_lose_their_quotes_and_idle_redirects_are_left_out() {
    let read = commands("git log --format='%h %s' HEAD~2 2>&1 | head -n 5\n\nls \"a;b\";");
    let expected: [&[&str]; 3] =
        [&["git", "log", "--format=%h %s", "HEAD~2"], &["head", "-n", "5"], &["ls", "a;b"]];
    assert_eq!(read.unwrap(), expected);
}

#[test]
fn what_the_text_alone_does_not_settle_is_declined() {
    let deep = "$(".repeat(4000);
    let long = "ls;".repeat(3000);
    for script in
        ["", " \n", "# ls", "ls *", "ls $x", "ls ~", "ls >a", "ls &", "ls '", &deep, &long]
    {
        assert_eq!(commands(script), None, "{script:.40}");
    }
    assert_eq!(commands(&("ls&&".repeat(1999) + "ls")).map(|it| it.len()), Some(2000));
}

#[test]
fn the_starter_policy_passes_its_cases() {
    let Cases { cases } = serde_json::from_str(STARTER_CASES).unwrap();
    assert_eq!(Policy::parse(STARTER).unwrap().failures(&cases), []);
    assert!(!Policy::default().failures(&cases).is_empty());
}
