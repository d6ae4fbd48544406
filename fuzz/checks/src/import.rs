//! A file through the import's parser and, if it is read, into a control plane.

use std::collections::BTreeSet;

use axum::http::Request;
use client::import;
use model::api::{Import, ImportRow, NewGrant};
use model::limits;
use serde_json::json;

use crate::api::{as_admin, assert_durable};
use crate::rig::Rig;

pub fn run(file: &[u8]) {
    let outcome = import::parse(file);
    if let Ok(text) = str::from_utf8(file)
        && !text.starts_with('\u{feff}')
        && !text.contains('\r')
    {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let saved = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(import::parse(&saved), outcome, "it reads otherwise as UTF-16 with CRLF");
    }
    let Ok(rows) = outcome else { return };
    check_rows(&rows);
    check_all_or_nothing(rows);
}

fn check_rows(rows: &[ImportRow]) {
    assert!(!rows.is_empty(), "an import of nothing");
    let paths = Vec::from_iter(rows.iter().map(|row| row.grant.path()));
    assert_eq!(BTreeSet::from_iter(&paths).len(), rows.len(), "a grant twice");
    assert!(paths.is_sorted_by_key(|path| path.matches('/').count()), "a child before its parent");

    let mut models = rows.iter().flat_map(|row| &row.grant.models);
    assert!(!models.any(|it| it.contains(['*', ',', '{', '"'])), "a list or a pattern as a model");

    // What a limit was read as must be read as itself.
    for ImportRow { grant: NewGrant { budget, expires, review, .. }, .. } in rows {
        assert!(*budget <= Some(limits::BUDGET_TOKENS.max), "a budget past the limit");
        let line = json!({"name": "a/b", "budget": budget, "expires": expires, "review": review});
        let again = import::parse(line.to_string().as_bytes()).expect("its own output").remove(0);
        let NewGrant { budget: same_budget, expires: same_expiry, review: same_review, .. } =
            again.grant;
        assert_eq!((budget, expires, review), (&same_budget, &same_expiry, &same_review));
    }
}

fn check_all_or_nothing(rows: Vec<ImportRow>) {
    let mut rig = Rig::start();
    let import = Import { rows };
    let body = serde_json::to_vec(&import).expect("JSON");
    let (status, answer) = rig.call(as_admin(Request::post("/v1/imports"), body));
    assert!(!status.is_server_error(), "{status}: {answer:?}");
    let grants = rig.grants();
    if !status.is_success() {
        return assert!(grants.is_empty(), "a refused import left {grants:?}");
    }
    assert_eq!(grants.len(), import.rows.len());
    for ImportRow { grant: asked, .. } in &import.rows {
        let made = grants.iter().find(|it| it.name == asked.path()).expect("a grant for each row");
        let limits = (made.budget, made.expires_at.is_some(), made.review_at.is_some());
        assert_eq!(limits, (asked.budget, asked.expires.is_some(), asked.review.is_some()));
        assert_eq!(made.labels.len(), asked.labels.len(), "a label was lost");
        assert!(asked.models.is_empty() || !made.models.is_empty(), "a scope was lost");
    }
    assert_durable(&mut rig);
}
