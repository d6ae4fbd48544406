use model::api::{ActionFacts, GrantFacts};
use serde_json::{Value, json};

use super::*;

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

pub fn facts(tool: &str, arguments: Value) -> Facts {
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
        assert_eq!(ruling.is_automatic(), ruling.rule.is_some());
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
    assert!(Policy::default().decide(&facts("search", json!({}))).ask().is_some());
}

#[test]
fn a_pattern_that_denies_comes_first_and_then_the_most_specific_and_then_the_default() {
    let text = "[defaults]\ntier = 'deny'\n[tools.'mcp__*']\ntier = 'ask'\n\
                [tools.'mcp__docs__*']\ntier = 'automatic'\n[tools.'*drop']\ntier = 'deny'";
    let policy = Policy::parse(text).unwrap();
    let tools = ["mcp__docs__read", "mcp__mail__send", "mcp__docs__drop", "xmcp__docs__read"];
    let rulings = tools.map(|it| Expectation::from(&policy.decide(&facts(it, json!({}))).handling));
    use Expectation::{Ask, Automatic, Deny};
    assert_eq!(rulings, [Automatic, Ask, Deny, Deny]);
}

#[test]
fn a_pattern_that_the_first_release_stored_allows_nothing() {
    let stored = Policy::parse_stored("[tools.'docs_*']\ntier = 'automatic'", Language::FIRST);
    assert!(stored.unwrap().decide(&facts("docs_read", json!({}))).ask().is_some());
}

#[test]
fn a_new_approver_spares_no_request_whose_condition_saw_a_redacted_field() {
    let old = with_condition("action.arguments.token != 'prod'") + "redact = 'token'\n";
    let [old, same, new] = [&old, &format!("#\n{old}"), &format!("{old}approver = 'sec'")]
        .map(|text| Policy::parse(text).unwrap());
    let stored = facts("t", json!({ "token": REDACTED }));
    assert!(old.rules_like(&same, &stored) && !old.rules_like(&new, &stored));
}

#[test]
fn no_condition_sees_prose() {
    let text = with_condition("action.arguments == {'n': 1}") + "prose = 'why'";
    let policy = Policy::parse(&text).unwrap();
    assert!(policy.decide(&facts("t", json!({ "n": 1, "why": "any words" }))).is_automatic());
    assert!(!policy.decide(&facts("t", json!({ "n": 1, "how": "any words" }))).is_automatic());
}

#[test]
fn a_tool_inherits_the_terms_that_it_does_not_set() {
    let policy = Policy::parse(SAMPLE).unwrap();
    let minutes = SignedDuration::from_mins;
    let unknown = policy.decide(&facts("other", json!({}))).ask().unwrap().clone();
    assert_eq!((unknown.escalate_after, unknown.deadline), (minutes(30), minutes(240)));

    let deploy = policy.decide(&facts("deploy", json!({})));
    let expected = Ask {
        approver: Some("release".into()),
        backup: Some("on-call".into()),
        escalate_after: minutes(5),
        deadline: minutes(10),
        hold_tokens: true,
    };
    assert_eq!((deploy.ask(), deploy.valid_for), (Some(&expected), minutes(1)));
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
        ("backup =", "tier = 'conditional'\nbackup =", 4, "needs a condition"),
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
        (" <= 50'", ".matches(\"(a{999}){999}\")'", 15, "1000 at most"),
        (" <= 50'", r#".matches(r"\pL{999}")'"#, 15, "pattern_bytes"),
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
        "action.arguments.n + 1.0 == 4 && action.arguments.n < 3.5",
        "type(action.arguments.n) == double && string(action.arguments.n) == '3' && true",
        "action.arguments.to.all(to, to.endsWith('@x.test'))",
        "action.arguments.to.exists_one(to, to.matches('^a@')) && matches(grant.name, '^team/')",
        "action.arguments.to.filter(to, to.contains('b')).map(to, size(to)) == [8]",
        "action.arguments.map(key, key) == ['n', 'odd key', 'to']",
        "has(action.arguments.n) && !has(action.effect) && action.arguments['odd key'] == null",
        "action.tool in ['t'] && {'a': 1}.a == 1 ? true : false",
        &vec!["action.arguments.n == 3"; 100].join(" && "),
    ] {
        let ruling = rule(condition, arguments.clone());
        assert!(ruling.is_automatic(), "{condition}: {}", ruling.why);
    }
}

#[test]
fn numbers_are_doubles_so_actions_that_share_a_digest_share_a_ruling() {
    for (condition, spellings, is_automatic) in [
        ("n / 100 <= 20", &["2099", "2099.0", "2.099e3"][..], false),
        ("n / 100.0 <= 20", &["2099", "2099.0"], false),
        ("n / 100.0 <= 20", &["2000", "2000.0", "2e3"], true),
        ("int(n) % 2 == 1 && n in [5] && [0, 1][n - 4.0] == 1", &["5", "5.0", "5e0"], true),
        ("type(n) == int", &["5", "5.0", "5e0"], false),
        ("1.0 / n > 0.0 && string(n) == '0'", &["0", "-0", "-0.0", "0e5"], true),
    ] {
        for n in spellings {
            let condition = format!("action.arguments.all(n, {condition})");
            let ruling = rule(&condition, serde_json::from_str(&format!("[{n}]")).unwrap());
            assert_eq!(ruling.is_automatic(), is_automatic, "{condition} on {n}: {}", ruling.why);
        }
    }
    assert!(rule("action.arguments / 100 <= 20", json!(5)).why.contains("write 2.0"));
}

#[test]
fn what_is_an_error_in_cel_asks_whichever_way_it_is_compared() {
    for operand in [
        "[] + action.arguments",
        "string(action.arguments.large)",
        "double('1e999')",
        "uint('+5')",
        "9223372036854775807 + 1",
        "int(1e19)",
        "[1][0.5]",
        "{'a': 1, 'a': 2}",
        "'a' < 1",
        "[1, 0].exists_one(n, 1 / n == 1)",
    ] {
        for condition in [format!("({operand}) == null"), format!("({operand}) != null")] {
            assert!(rule(&condition, json!({"large": 1e9})).ask().is_some(), "{condition}");
        }
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    let condition = format!("action.arguments.matches({})", Value::from(pattern));
    let ruling = rule(&condition, text.into());
    assert!(ruling.is_automatic() || ruling.why.starts_with("none of"), "{}", ruling.why);
    ruling.is_automatic()
}

#[test]
fn patterns_are_read_as_re2_reads_them() {
    for (pattern, matched, unmatched) in [
        ("[;&&|]", "ls; rm x", "ls"),
        ("^[a~~b]$", "~", "c"),
        ("^[+--]$", ",", "."),
        ("^[a[b]]$", "[]", "b"),
        ("^[]a-]$", "]", "b"),
        ("^[[:alpha:][:^ascii:]]$", "é", "1"),
        ("^[:alpha:]$", ":", "b"),
        (r"^\w+-\d+$", "desk-12", "désk-١٢"),
        (r"^\w{1,64}$", "a_1", "é"),
        (r"^[\d-z]$", "-", "a"),
        (r"\s", "\x0c", "\x0b\u{a0}"),
        (r"^[^\S]\W\D$", " é١", "\u{a0}é١"),
        (r"\brm\b", "érm", "arm"),
        (r"a\B", "ab", "aé"),
        (r"\<a\>", "<a>", "a"),
        (r"a\b{end}", "a{end}", "a"),
        ("^a{ 2}b{,2}c{02}$", "a{ 2}b{,2}c{02}", "aabbcc"),
        (r"^\Q.*\E+\101\x41\x{41}\0$", ".**AAA\0", "xAAA\0"),
        (r"^\p{Greek}\p{^L}\PN$", "α1a", "a1a"),
        (r"\pC", "\x07", "\u{378}"),
        (r"(?i)^k(?-i:b)$", "\u{212a}b", "kB"),
        ("^a.$", "ab", "ab\n"),
        ("(?ms)^a.b$", "x\na\nb\ny", "xa\nb"),
    ] {
        assert!(matches(pattern, matched) && !matches(pattern, unmatched), "{pattern}");
    }
}

#[test]
fn a_pattern_that_re2_refuses_is_refused() {
    #[rustfmt::skip]
    let patterns = [
        "(?x)a b", "(?u)a", "(?R)a", "(?=a)", "(?<!a)", "a**", "a++", "a{2}{3}", "a{1001}", "a{2,1}",
        "(a{40}|b){40}", r"\u0041", r"\1", r"\C", r"\Z", r"\p{Alphabetic}", r"\p{sc=Greek}",
        "[[:letter:]]", r"[a-\d]", "[z-a]", "[a", "a)", "*a", "\\",
    ];
    for pattern in patterns {
        let condition = format!("action.tool.matches({})", Value::from(pattern));
        assert!(refusal(&with_condition(&condition)).contains("not an RE2"), "{pattern}");
    }
}

#[test]
fn a_stored_condition_whose_meaning_changed_asks_until_it_is_applied_again() {
    let arguments = json!({"n": 5, "c": "é"});
    let stored = |condition: &str| {
        let text = format!("{}[tools.other]\ntier = 'automatic'", with_condition(condition));
        let policy = Policy::parse_stored(&text, Language::FIRST).unwrap();
        assert!(policy.decide(&facts("other", json!({}))).is_automatic());
        policy.decide(&facts("t", arguments.clone()))
    };
    // Each of these asked in the first language, and holds in this one.
    for condition in [
        r"!action.arguments.c.matches(r'\w')",
        "action.arguments.c.matches('[a&&é]')",
        "action.arguments.n / 2.0 > 2.0",
        "action.arguments.n + 0.5 == 5.5",
        "type(action.arguments.n) != int",
        "[action.arguments.n].all(n, n * n / (n + n) > 2)",
    ] {
        assert!(rule(condition, arguments.clone()).is_automatic(), "{condition}");
        assert!(stored(condition).why.contains("applies it again"), "{condition}");
    }
    assert!(stored("!action.arguments.c.matches('(?x) a')").why.contains("applies it again"));
    for unchanged in [
        "action.arguments.n > 0 && action.arguments.n <= 20 && -action.arguments.n in [-5]",
        "!action.arguments.c.matches('(?i)^docs/([a-z0-9_-]+|.{2,3})[.]md$')",
        "action.arguments.map(key, key + '!').exists_one(key, size(key) == 2 && key < 'd')",
    ] {
        assert!(stored(unchanged).is_automatic(), "{unchanged}");
    }
    let later = Policy::parse_stored(&with_condition("true"), Language(2)).unwrap();
    assert_eq!(later.suspended_tools(), ["t"]);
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
        let Ruling { handling, why, .. } = rule(condition, json!({"text": "s3cret"}));
        assert!(
            matches!(handling, Handling::Ask(_)) && why.contains(cause) && !why.contains("s3cret"),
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
    assert!(policy.decide(&facts("t", json!({}))).ask().is_some());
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
        let Ruling { handling, why, .. } = rule(condition, arguments.clone());
        assert!(
            matches!(handling, Handling::Ask(_)) && why.contains("ruling_steps"),
            "{condition}: {why}"
        );
    }
    assert!(rule("action.arguments.list.all(a, a == 0)", arguments).is_automatic());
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
