use serde_json::{Value, json};

use super::*;
use crate::api::types::{ActionFacts, GrantFacts};

const SAMPLE: &str = r#"# Who decides
[defaults]
approver = "lead"
backup = "on-call"
escalate_after = "30m"
deadline = "4h"
redact = "password"

[tools.search]
tier = "automatic"

[tools.refund]
tier = "conditional"
when = [
  'action.arguments.amount <= 50',
  """
  grant.labels.team == "billing" &&
  action.arguments.amount <= 500""",
]

[tools.deploy]
tier = "Ask"
approver = "release"
deadline = "10m"
valid_for = "1m"
hold_tokens = true
redact = ["env.token"]
"#;

pub(crate) fn facts(tool: &str, arguments: Value) -> Facts {
    Facts {
        action: ActionFacts { tool: tool.into(), arguments, ..ActionFacts::default() },
        grant: GrantFacts { name: "team/agent".into(), ..GrantFacts::default() },
    }
}

fn with_condition(condition: &str) -> String {
    format!("[tools.t]\ntier = 'conditional'\nwhen = '''{condition}'''\n")
}

fn rule(condition: &str, arguments: Value) -> Ruling {
    Policy::parse(&with_condition(condition)).unwrap().decide(&facts("t", arguments))
}

fn refusal(text: &str) -> String {
    Policy::parse(text).unwrap_err().message
}

#[test]
fn each_tier_rules_as_it_says_and_an_unknown_tool_asks() {
    let policy = Policy::parse(SAMPLE).unwrap();
    let rule_for = |facts: &Facts| {
        let ruling = policy.decide(facts);
        assert_eq!(ruling.ask.is_none(), ruling.rule.is_some());
        ruling.rule
    };
    assert_eq!(rule_for(&facts("search", json!({}))).unwrap(), "search:9");
    assert_eq!(rule_for(&facts("refund", json!({"amount": 49.5}))).unwrap(), "refund:15");
    let mut large = facts("refund", json!({"amount": 51}));
    assert_eq!(rule_for(&large), None);
    large.grant.labels.insert("team".into(), "billing".into());
    assert_eq!(rule_for(&large).unwrap(), "refund:16");
    for tool in ["deploy", "Search", "search ", ""] {
        assert_eq!(rule_for(&facts(tool, json!({}))), None, "{tool:?}");
    }
    assert!(Policy::default().decide(&facts("search", json!({}))).ask.is_some());
}

#[test]
fn a_tool_inherits_the_terms_that_it_does_not_set() {
    let policy = Policy::parse(SAMPLE).unwrap();
    let minutes = SignedDuration::from_mins;
    let unknown = policy.decide(&facts("other", json!({}))).ask.unwrap();
    assert_eq!((unknown.escalate_after, unknown.deadline), (minutes(30), minutes(240)));

    let deploy = policy.decide(&facts("deploy", json!({})));
    let expected = Ask {
        approver: Some("release".into()),
        backup: Some("on-call".into()),
        escalate_after: minutes(5),
        deadline: minutes(10),
        hold_tokens: true,
    };
    assert_eq!((deploy.ask, deploy.valid_for), (Some(expected), minutes(1)));
    assert_eq!(deploy.redact, ["password", "env.token"]);
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let (clean, windows) = (Policy::parse(SAMPLE).unwrap(), Policy::parse(&windows).unwrap());
    for tool in ["search", "refund", "deploy", "other"] {
        let mut facts = facts(tool, json!({"amount": 100}));
        facts.grant.labels.insert("team".into(), "billing".into());
        assert_eq!(clean.decide(&facts), windows.decide(&facts));
    }
}

#[test]
fn a_mistake_is_an_error_that_names_its_line() {
    let key = format!("hg_{}", "a".repeat(64));
    for (right, wrong, line, cause) in [
        ("[defaults]", "[default]", 2, "unknown field `default`"),
        ("backup =", "bakup =", 4, "unknown field `bakup`"),
        ("backup =", "tier = 'automatic'\nbackup =", 4, "belong under [tools.NAME]"),
        ("\"lead\"", "\" \"", 3, "empty"),
        ("\"lead\"", &format!("'{key}'"), 3, "must not be stored"),
        ("\"30m\"", "\"5h\"", 5, "shorter than the deadline"),
        ("\"4h\"", "\"4\"", 6, "not a duration"),
        ("\"4h\"", "4", 6, "expected a string"),
        ("\"4h\"", "\"0s\"", 6, "zero"),
        ("\"4h\"", "\"9999y\"", 6, "wait_seconds"),
        ("tier = \"automatic\"", "", 9, "needs a `tier`"),
        ("\"automatic\"", "\"auto\"", 10, "\"auto\" is not"),
        ("\"automatic\"", "\"conditional\"", 10, "needs a condition"),
        ("\"conditional\"", "\"automatic\"", 14, "`when` needs"),
        ("<= 50'", "<='", 15, "not CEL"),
        ("'action.arguments", "'action.argumnets", 15, "no `argumnets`"),
        ("'action.arguments", "'args", 15, "`args` is unknown"),
        (" <= 50'", ".startswith(\"a\")'", 15, "no function `startswith`"),
        (" <= 50'", ".matches(\"(\")'", 15, "unclosed group"),
        (" <= 50'", ".matches(grant.name)'", 15, "written out"),
        (" <= 50'", ".matches(\"(a{999}){999}\")'", 15, "pattern_bytes"),
        ("[tools.deploy]", "[tools.search]", 21, "duplicate"),
        ("hold_tokens", "hold_token", 26, "unknown field `hold_token`"),
    ] {
        let clean = SAMPLE.replacen(right, wrong, 1);
        for text in [format!("\u{feff}{}", clean.replace('\n', "\r\n")), clean] {
            let message = refusal(&text);
            assert!(message.starts_with(&format!("line {line}: ")), "{wrong}: {message}");
            assert!(message.contains(cause) && !message.contains(&key), "{wrong}: {message}");
        }
    }
}

#[test]
fn conditions_have_the_standard_functions_and_macros() {
    let arguments = json!({"n": 3, "to": ["a@x.test", "b@x.test"], "odd key": null});
    for condition in [
        "action.arguments.n + 1 == 4 && action.arguments.n < 3.5",
        "type(action.arguments.n) == int && string(action.arguments.n) == '3' && true",
        "action.arguments.to.all(to, to.endsWith('@x.test'))",
        "action.arguments.to.exists_one(to, to.matches('^a@')) && matches(grant.name, '^team/')",
        "action.arguments.to.filter(to, to.contains('b')).map(to, size(to)) == [8]",
        "action.arguments.map(key, key) == ['n', 'odd key', 'to']",
        "has(action.arguments.n) && !has(action.effect) && action.arguments['odd key'] == null",
        "action.tool in ['t'] && {'a': 1}.a == 1 ? true : false",
        &vec!["action.arguments.n == 3"; 100].join(" && "),
    ] {
        let ruling = rule(condition, arguments.clone());
        assert_eq!(ruling.ask, None, "{condition}: {}", ruling.why);
    }
}

#[test]
fn a_condition_that_fails_asks_and_quotes_no_value() {
    for (condition, cause) in [
        ("action.arguments.missing == 1", "absent"),
        ("!(action.arguments.missing == 1)", "absent"),
        ("action.arguments.text", "true or false"),
        ("1", "true or false"),
        ("action.arguments.text < 5", "types"),
        ("int(action.arguments.text) > 0", "types"),
        ("1 / (size(action.arguments) - 1) == 0", "types"),
        ("action.arguments.text.all(c, true)", "types"),
    ] {
        let Ruling { ask, why, .. } = rule(condition, json!({"text": "s3cret"}));
        assert!(
            ask.is_some() && why.contains(cause) && !why.contains("s3cret"),
            "{condition}: {why}"
        );
    }
}

#[test]
fn a_panic_in_the_interpreter_asks() {
    let mut policy = Policy::parse(&with_condition("true")).unwrap();
    let Tier::Conditional(conditions) = &mut policy.tools.get_mut("t").unwrap().tier else {
        panic!("not conditional");
    };
    // The interpreter panics on a node of no kind.
    conditions[0].expression = Default::default();
    assert!(policy.decide(&facts("t", json!({}))).ask.is_some());
}

#[test]
fn a_costly_condition_is_cut_short_and_asks() {
    let arguments = json!({"list": vec![0; 5000], "text": "a".repeat(60_000)});
    let doubling = |step: &str| format!("size([action.arguments.text]{}) > 0", step.repeat(24));
    for condition in [
        "action.arguments.list.all(a, action.arguments.list.all(b, a == b)) || true",
        "action.arguments.list.all(a, action.arguments.text != '') || true",
        "action.arguments.list.all(a, !(1 in action.arguments.list))",
        "action.arguments.text.matches('(a?){200}b') || true",
        &doubling(".map(x, x + x)"),
        &doubling(".map(x, [x, x])"),
        &format!("{}true{}", "[0,1,2,3,4,5,6,7,8,9].all(x, ".repeat(12), ")".repeat(12)),
    ] {
        let Ruling { ask, why, .. } = rule(condition, arguments.clone());
        assert!(ask.is_some() && why.contains("ruling_steps"), "{condition}: {why}");
    }
    assert_eq!(rule("action.arguments.list.all(a, a == 0)", arguments).ask, None);
}

#[test]
fn a_deep_condition_is_refused_and_deep_arguments_are_not() {
    for condition in [
        format!("{}true{}", "!(".repeat(1300), ")".repeat(1300)),
        format!("{}1{} == []", "[".repeat(2000), "]".repeat(2000)),
        format!("1{} > 0", "+1".repeat(2000)),
        format!("action.arguments{}", ".a".repeat(2000)),
        format!("action.arguments{}", "[0]".repeat(1300)),
        format!("{}true", "true?true:".repeat(400)),
    ] {
        assert!(refusal(&with_condition(&condition)).starts_with("line 3: "));
    }
    let deep = (0..127).fold(json!(1), |inner, _| json!([inner]));
    let deepest = format!("action.arguments{} != action.arguments", " + []".repeat(27));
    assert_eq!(rule(&deepest, deep).why, "none of the policy's conditions for this tool holds");
}

#[test]
fn declared_fields_are_redacted_at_any_depth() {
    let mut arguments = json!({
        "PassWord": {"a": 1}, "old_password": 1, "token": 2,
        "steps": [{"password": 3, "env": [{"token": 4}]}],
    });
    redact(&mut arguments, &["password".into(), "Env.token".into()]);
    let expected = json!({
        "PassWord": REDACTED, "old_password": 1, "token": 2,
        "steps": [{"password": REDACTED, "env": [{"token": REDACTED}]}],
    });
    assert_eq!(arguments, expected);
}
