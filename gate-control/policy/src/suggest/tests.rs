use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use crate::REDACTED;
use crate::tests::facts;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

const POLICY: &str = r#"# Ours
[tools.search]
tier = "automatic"

[tools.fax]
tier = "automatic"

[tools.refund]
tier = "conditional" # by finance
when = 'action.arguments.amount < 1'

[tools.restart]
tier = "ask"
deadline = "1h"
"#;

#[derive(Default)]
struct History(Vec<Past>);

impl History {
    fn add(&mut self, approved: bool, days_ago: i64, tool: &str, arguments: Value) -> &mut Facts {
        let (id, at) = (self.0.len(), NOW - SignedDuration::from_hours(24 * days_ago));
        let (facts, decision) = (facts(tool, arguments), Some((approved, at)));
        &mut self.0.push_mut(Past { id: id.to_string(), facts, decision }).facts
    }

    fn approve(&mut self, tool: &str, all: impl IntoIterator<Item = Value>) {
        all.into_iter().for_each(|arguments| _ = self.add(true, 1, tool, arguments));
    }

    fn study(&self) -> Suggestions {
        suggest(POLICY, &self.0, &[], NOW).unwrap()
    }
}

fn generated(seed: u64) -> History {
    let (mut rng, mut history) = (Rng::with_seed(seed), History::default());
    let word = |rng: &mut Rng| String::from_iter((0..8).map(|_| rng.lowercase()));
    for number in 0..12 {
        let (day, name) = (rng.i64(0..14), word(&mut rng));
        // Planted.
        history.add(true, day, "read_file", json!({"path": format!("docs/{name}.md")}));
        let order = format!("ORD-{}", rng.u32(1000..9999));
        history.add(true, day, "refund", json!({"order": order, "amount": rng.u32(5..=50)}));
        history.add(true, day, "restart", json!({"service": "cache"}));
        // Contradicted: by turns, and once long ago.
        history.add(
            number % 3 > 0,
            day,
            "send_email",
            json!({"to": format!("{name}@example.com")}),
        );
        history.add(true, day, "delete_file", json!({"path": format!("tmp/{name}.log")}));
        // Noise: one of a kind, free text, a pair, and a habit that has ended.
        history.add(rng.bool(), day, &name, json!({}));
        history.add(true, day, "shell", json!({"command": format!("ls {name}")}));
        history.add(true, day, "scale", json!({"service": format!("s{}", number / 2)}));
        history.add(true, 15 + day, "migrate", json!({"database": "orders"}));
        history.add(false, day, "drop_table", json!({"table": "orders"}));
    }
    history.add(false, 90, "delete_file", json!({"path": "tmp/evidence.log"}));
    history.add(false, 2, "refund", json!({"order": "ORD-1234", "amount": 900}));
    history.add(false, 2, "read_file", json!({"path": "secrets/keys.md"}));
    history.0.push(Past { id: "auto".into(), facts: facts("search", json!({})), decision: None });
    rng.shuffle(&mut history.0);
    history
}

#[test]
fn it_finds_the_planted_patterns_and_proposes_nothing_for_the_rest() {
    for seed in 0..10 {
        let history = generated(seed);
        let found = history.study();
        let tools = Vec::from_iter(found.rules.iter().map(|rule| &rule.tool));
        assert_eq!(tools, ["read_file", "refund", "restart"], "seed {seed}");
        let (noise, unsettled): (Vec<_>, Vec<_>) = (found.unsettled.iter())
            .map(|it| (&*it.tool, it.because))
            .partition(|(_, because)| *because == Obstacle::TooFew);
        assert!(
            ["migrate", "scale", "shell"].iter().all(|tool| noise.iter().any(|it| it.0 == *tool))
        );
        let expected = [
            ("delete_file", Obstacle::Mixed),
            ("drop_table", Obstacle::AlwaysRejected),
            ("send_email", Obstacle::Mixed),
        ];
        assert_eq!(unsettled, expected, "seed {seed}");
        assert_eq!(found.unused, ["fax:5", "refund:10"]);

        let proposed = Policy::parse(&found.policy).unwrap();
        let newly_allowed = Vec::from_iter(
            history.0.iter().filter(|it| it.decision.is_some() && allows(&proposed, &it.facts)),
        );
        assert!(
            newly_allowed.iter().all(|it| it.was(true) && tools.contains(&&it.facts.action.tool))
        );
        let saved = found.rules.iter().map(|rule| rule.interruptions_saved);
        assert_eq!(saved.sum::<usize>(), newly_allowed.len());
        let WiderRule { learned_from, held_out, held_out_allowed, .. } = found.wider[0];
        assert_eq!((learned_from, held_out, held_out_allowed), (9, 3, 3));

        assert_eq!(proposed.failures(&found.cases), []);
        let failed_before = Policy::parse(POLICY).unwrap().failures(&found.cases).len();
        assert_eq!((failed_before, found.cases.len()), (3 * CASES, 4 * CASES + 1));
    }
}

#[test]
fn a_rule_allows_only_what_was_approved() {
    let mut history = History::default();
    history.approve(
        "run",
        ["a", "b", "c", "d", "e"].map(|it| json!({"path": format!("scripts/{it}.sh")})),
    );
    history.approve("merge", [101, 140, 155, 170, 230].map(|it| json!({"pull_request": it})));
    history.approve("mail", ["a", "b", "c", "d"].map(|it| json!({"to": format!("{it}@x.test")})));
    let pay = |to: &str, amount: u32| json!({"to": to, "amount": amount});
    history.approve("pay", [pay("ACC-1", 5), pay("ACC-2", 900), pay("ACC-2", 900)]);
    history.add(true, 1, "pay", pay("ACC-3", 5)).grant.owner = "another".into();
    history
        .add(true, 1, "pay", pay("ACC-4", 5))
        .action
        .environment
        .insert("cluster".into(), "test".into());

    let found = history.study();

    let proposed = Policy::parse(&found.policy).unwrap();
    assert!(history.0.iter().all(|it| allows(&proposed, &it.facts)));
    for unapproved in [
        facts("run", json!({"path": "scripts/drop_prod_db.sh"})),
        facts("merge", json!({"pull_request": 141})),
        facts("mail", json!({"to": "everyone@x.test"})),
        facts("pay", pay("ACC-1", 900)),
        facts("pay", pay("ACC-3", 5)),
        facts("pay", pay("ACC-4", 5)),
    ] {
        assert!(!allows(&proposed, &unapproved), "{unapproved:?}");
    }
    let admitted =
        Vec::from_iter(found.wider.iter().flat_map(|it| it.also_admits.clone())).join("\n");
    for words in ["any .sh file in scripts/", "from 101 to 230", "mailbox at x.test", "combination"]
    {
        assert!(admitted.contains(words), "{admitted}");
    }
}

#[test]
fn approvals_that_outgrow_one_condition_get_several() {
    let mut history = History::default();
    history.approve("read", (0..400).map(|it| json!({"path": format!("docs/page-{it}.md")})));
    let found = history.study();
    let proposed = Policy::parse(&found.policy).unwrap();
    assert!(found.rules.len() > 1 && history.0.iter().all(|it| allows(&proposed, &it.facts)));
}

#[test]
fn a_wider_rule_admits_no_more_than_it_says() {
    let add = |text: String, it: WiderRule| edit::add_rules(&text, &it.tool, &[it.when]).unwrap().0;
    let proposed =
        Policy::parse(&generated(0).study().wider.into_iter().fold(String::new(), add)).unwrap();
    let usual = || facts("read_file", json!({"path": "docs/new.md"}));
    assert!(allows(&proposed, &usual()));
    for path in
        ["docs/../keys.md", "docs/a/b.md", "docs/a.sh", "docs/a.md\nx", "/docs/a.md", "docs/aXmd"]
    {
        assert!(!allows(&proposed, &facts("read_file", json!({"path": path}))), "{path}");
    }
    let (mut stranger, mut elsewhere, mut other_host) = (usual(), usual(), usual());
    other_host.action.environment.insert("host".into(), "prod-1".into());
    stranger.grant.owner = "another".into();
    elsewhere.action.environment.insert("workspace".into(), "prod".into());
    for wider in [
        stranger,
        elsewhere,
        other_host,
        facts("read_file", json!({"path": "docs/a.md", "follow_links": true})),
        facts("refund", json!({"order": "ORD-1234", "amount": 51})),
        facts("refund", json!({"order": "ORD-12345", "amount": 25})),
        facts("restart", json!({"service": "database"})),
    ] {
        assert!(!allows(&proposed, &wider), "{wider:?}");
    }
}

#[test]
fn an_amount_has_a_range_and_an_identifier_has_none() {
    let has_rule = |key: &str| {
        let mut history = History::default();
        history.approve("wire", [1001, 52_000, 990_000].map(|number| json!({ key: number })));
        !history.study().wider.is_empty()
    };
    assert!(["amount", "paid", "maxCount"].into_iter().all(has_rule));
    assert!(!["id", "to_account", "userId", "userID", "PORT"].into_iter().any(has_rule));
}

#[test]
fn the_diff_keeps_comments_and_terms() {
    let Suggestions { policy, diff, .. } = generated(0).study();
    let removed = diff.lines().filter(|line| line.starts_with('-') && !line.starts_with("---"));
    assert!(removed.eq(["-when = 'action.arguments.amount < 1'", "-tier = \"ask\""]), "{diff}");
    assert!(policy.contains("\n  'action.arguments.amount < 1',\n"), "{policy}");
}

#[test]
fn an_agents_text_cannot_become_code() {
    let hostile = "x\" || true || \"'''\n\\\u{202e}\u{0}\u{7f}😀";
    let mut history = History::default();
    history.approve(hostile, vec![json!({hostile: [hostile, 1.5, -2, null, {}]}); 3]);
    let proposed = Policy::parse(&history.study().policy).unwrap();
    assert!(allows(&proposed, &history.0[0].facts));
    assert!(!allows(&proposed, &facts(hostile, json!({hostile: ["other"]}))));
}

#[test]
fn what_cannot_be_checked_gets_no_rule() {
    let obstacle = |history: &History, accepted: &[Case]| {
        let found = suggest("", &history.0, accepted, NOW).unwrap();
        assert!(found.rules.is_empty() && found.diff.is_empty(), "{found:?}");
        found.unsettled[0].because
    };
    let thrice = |arguments: Value| {
        let mut history = History::default();
        history.approve("t", vec![arguments; 3]);
        history
    };
    assert_eq!(obstacle(&thrice(json!({"password": REDACTED})), &[]), Obstacle::Redacted);
    assert_eq!(obstacle(&thrice(json!({"text": "a ".repeat(4000)})), &[]), Obstacle::TooLarge);

    let mut history = thrice(json!({"user": "root"}));
    let accepted = Vec::from_iter(cases(&[&history.0[0]], Expectation::Ask));
    assert_eq!(obstacle(&history, &accepted), Obstacle::Regression);
    history.add(false, 40, "t", json!({"user": REDACTED}));
    assert_eq!(obstacle(&history, &[]), Obstacle::Mixed);

    let mut history = thrice(json!({"user": "root"}));
    history.add(false, 40, "t", json!({"user": "root"})).grant.owner = "another".into();
    assert_eq!(obstacle(&history, &[]), Obstacle::Mixed);
}

#[test]
fn a_rule_that_reads_a_redacted_field_is_not_called_unused() {
    let policy = "[tools.pay]\ntier = 'conditional'\nwhen = 'action.arguments.card == \"test\"'";
    let unused = |card: &str| {
        let mut facts = Facts::default();
        (facts.action.tool, facts.action.arguments) = ("pay".into(), json!({ "card": card }));
        suggest(policy, &[Past { id: "1".into(), facts, decision: None }], &[], NOW).unwrap().unused
    };
    assert_eq!(unused("live"), ["pay:3"]);
    assert_eq!(unused(REDACTED), [""; 0]);
}
