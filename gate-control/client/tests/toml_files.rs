//! A file of grants in TOML gives the rows that a table does.
#![allow(clippy::unwrap_used)]

use gate_control_client::import::parse;
use model::api::{NewGrant, Removable};

fn grants(text: &str) -> Vec<NewGrant> {
    parse(text.as_bytes()).unwrap().into_iter().map(|row| row.grant).collect()
}

#[test]
fn every_spelling_gives_the_same_grants() {
    let table = grants(
        "name,owner,models,labels,budget,expires\nteam,ada,a|b,env=prod,1000000,2099-01-31\nteam/x,,,,,\n",
    );
    for text in [
        "[grants.team]\nowner='ada'\nmodels=['a','b']\nlabels={env='prod'}\nbudget=1_000_000\nexpires=2099-01-31\n[grants.'team/x']",
        "\u{feff}# The fleet\r\n\r\n[Grants.\"team/x\"]\r\n[Grants.team]\r\nOwner = \"ada\"\r\nMODELS = \"a, b\"\r\nbudget = \"1M\"\r\nexpires = \"31 Jan 2099\"\r\n[Grants.team.labels]\r\nenv = \"prod\"\r\n",
        "grants.team = { owner = 'ada', models = ['a', 'b'], labels = ['env=prod'], budget = 1e6, expires = 2099-01-31T00:00:00Z }\ngrants.'team/x' = {}",
    ] {
        assert_eq!(grants(text), table, "{text}");
    }
}

#[test]
fn none_removes_a_limit_and_an_empty_cell_leaves_it() {
    let rows = parse(b"name,owner,budget,rate,models\na,o,none,,*\nb,o,,off,\n").unwrap();
    assert_eq!(
        [&rows[0].remove[..], &rows[1].remove],
        [&[Removable::Budget, Removable::Models][..], &[Removable::Rate]]
    );
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (text, expected) in [
        ("[grants.a]\nowner='o'\n\nbugdet=5", "line 4: \"bugdet\" is not a column"),
        ("[grant.a]\nowner='o'", "line 1: \"grant\" is not known here"),
        (
            "[grants.a]\nowner='o'\n[grants.a.b]\nbudget=1",
            "line 3: \"b\" is not a key of a grant; for a child, write [grants.\"a/b\"]",
        ),
        ("[grants.a]\nowner='o'\n[grants.a]", "line 3: duplicate key"),
        ("[grants.a]\nowner=hg_0123", "line 2: "),
        ("[grants.a]\nowner='o'\nbudget=1.5", "line 3: budget \"1.5\""),
        ("[grants]\na=1", "line 2: \"a\" is no table"),
        ("\n[grants.a]\nbudget=1", "row 2: \"a\" has no owner"),
    ] {
        let message = parse(text.as_bytes()).unwrap_err().message;
        assert!(message.starts_with(expected) && !message.contains("hg_"), "{message}");
    }
}
