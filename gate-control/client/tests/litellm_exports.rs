//! LiteLLM's keys, from its table and from its API.
#![allow(clippy::unwrap_used)]

use gate_control_client::import::litellm::{Converted, convert};
use jiff::Timestamp;
use model::ids::Digest;
use serde_json::{Value, json};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn token(number: u8) -> String {
    Digest::of(format!("sk-{number}")).to_string()
}

fn keys() -> [Value; 4] {
    [
        json!({ "token": token(1), "key_alias": "Search bot", "team_id": "t1", "models": ["small"], "tpm_limit": 6000,
                "expires": "2099-01-31T12:00:00", "max_budget": 25.5, "rpm_limit": 0, "spend": 3.2, "metadata": {}, "blocked": null }),
        json!({ "token": token(2), "team_id": "t1", "models": ["all-team-models"], "blocked": true, "user_id": "ada" }),
        json!({ "token": token(3), "key_alias": "wild", "models": ["openai/*"], "metadata": { "secret": "sk-provider" } }),
        json!({ "token": token(4), "key_alias": "old", "models": [], "expires": "2020-01-01T00:00:00Z" }),
    ]
}

fn teams() -> String {
    json!([{ "team_id": "t1", "team_alias": "Search", "models": ["small", "large"], "tpm_limit": 9000, "blocked": false }]).to_string()
}

fn read(keys: &str, teams: Option<&str>) -> (Value, Vec<String>) {
    let Converted { rows, not_carried_over } =
        convert(keys.as_bytes(), teams.map(str::as_bytes), NOW).unwrap();
    let grants = rows.into_iter().map(|row| (row.grant.name.clone(), json!(row.grant)));
    let mut omissions =
        Vec::from_iter(not_carried_over.into_iter().map(|it| format!("{}: {}", it.name, it.what)));
    omissions.sort();
    (grants.collect(), omissions)
}

#[test]
fn hashes_teams_models_expiries_blocks_and_rates_are_kept_and_the_rest_is_listed() {
    let (grants, omissions) =
        read(&json!({ "keys": keys(), "total_count": 4 }).to_string(), Some(&teams()));

    let fields = |name: &str, fields: &[&str]| {
        Value::from_iter(fields.iter().map(|it| grants[name][it].clone()))
    };
    assert_eq!(grants.as_object().unwrap().len(), 4);
    assert_eq!(
        fields("Search", &["models", "rate", "labels"]),
        json!([["small", "large"], "9000/min", { "team": "Search" }])
    );
    assert_eq!(
        fields("Search/Search-bot", &["key_sha256", "models", "rate", "expires"]),
        json!([token(1), ["small"], "6000/min", "2099-01-31T12:00:00Z"])
    );
    assert_eq!(
        fields(&format!("Search/key-{}", &token(2)[..8]), &["models", "paused", "owner"]),
        json!([[], true, "ada"])
    );
    assert_eq!(grants["wild"]["paused"], true);
    assert_eq!(
        omissions,
        [
            "Search/Search-bot: max_budget = 25.5",
            "Search/Search-bot: rpm_limit = 0",
            "old: the whole key: it expired at 2020-01-01T00:00:00Z",
            "wild: every model, so it is paused: give it its models, and resume it",
            "wild: metadata",
            "wild: the model \"openai/*\", which is a pattern or is not its team's",
        ]
    );
}

#[test]
fn every_export_gives_the_same_grants() {
    let expected = read(&json!(keys()).to_string(), Some(&teams()));
    let [one, two, three, four] = [1, 2, 3, 4].map(token);
    let table = format!(
        "token,key_alias,team_id,models,tpm_limit,expires,max_budget,rpm_limit,spend,metadata,blocked,user_id\n\
         {four},old,,{{}},,2020-01-01 00:00:00,,,0,{{}},,\n\
         {one},Search bot,t1,{{small}},6000,2099-01-31 12:00:00,25.5,0,3.2,{{}},f,\n\
         {two},,t1,{{all-team-models}},,,,,0,{{}},t,ada\n\n\
         {three},wild,,{{openai/*}},,NULL,,,0,\"{{\"\"secret\"\": \"\"sk-provider\"\"}}\",,\n"
    );
    let pages = Vec::from_iter(
        keys().chunks(2).map(|page| json!({ "keys": page, "total_count": 4 }).to_string()),
    );
    let infos = (1..).zip(keys()).map(|(number, mut info)| {
        info.as_object_mut().unwrap().remove("token");
        json!({ "key": format!("sk-{number}"), "info": info }).to_string()
    });
    let spreadsheet = format!(
        "\u{feff}Our keys\r\n{}",
        table.replace(',', ";").replacen("token", "Token", 1).replace('\n', "\r\n")
    );
    let teams = "team_id,team_alias,models,tpm_limit,blocked\nt1,Search,\"{small,large}\",9000,f\n";
    for export in [table, spreadsheet, pages.join("\n"), infos.collect()] {
        assert_eq!(read(&export, Some(teams)), expected, "{export}");
    }
}

#[test]
fn a_team_without_its_record_is_said_to_lack_its_limits() {
    let (_, omissions) = read(&json!(keys()).to_string(), None);
    assert!(
        omissions.iter().any(|it| it.starts_with("t1: the team's own models")),
        "{omissions:?}"
    );
}

#[test]
fn an_export_that_lacks_something_is_refused() {
    for (export, expected) in [
        (json!({ "keys": keys(), "total_count": 9 }), "4 of 9 records"),
        (json!({ "keys": [token(1)] }), "return_full_object=true"),
        (json!([{ "key_alias": "a" }]), "row 1: it has no token"),
        (json!([{ "token": "abc" }]), "row 1: its token is no SHA-256"),
    ] {
        let message = convert(export.to_string().as_bytes(), None, NOW).unwrap_err().message;
        assert!(message.contains(expected), "{message}");
    }
}
