//! Lists and searches grants, a bounded page at a time.

use axum::Json;
use driver::View;
use ledger::{Details, Grant, Permission, Principal, Selector};
use model::api::{self as types, GrantPage, GrantQuery, Labels};
use model::limits;
use model::problem::{Result, refuse};

use super::caller::Caller;
use super::http::{Answer, Query};
use crate::present;

const PAGE_GRANTS: usize = 1000;
/// A page looks at no more grants than this, so that a search cannot delay a heartbeat.
const PAGE_SCAN: usize = 5000;

pub(super) async fn list(
    caller: Caller,
    Query(query): Query<GrantQuery>,
) -> Answer<Json<GrantPage>> {
    let list = move |view: &View<'_>, principal| page(view, &principal, &query);
    let mut page = caller.read_view(Permission::ReadGrants, list).await?;
    caller
        .look_up(Vec::from_iter(page.grants.iter_mut().filter_map(|it| it.state_cause.as_mut())))
        .await;
    Ok(Json(page))
}

fn page(view: &View<'_>, principal: &Principal, query: &GrantQuery) -> Result<GrantPage> {
    let (ledger, tree, now) = (view.ledger, view.ledger.tree(), view.now);
    if query.state == Some(types::State::Erased) {
        refuse!(
            Invalid,
            "erased grants have no names to list; `haltgate audit --kind erased` shows their ids"
        );
    }
    let labels = match query.label.as_deref().map(|label| label.split_once('=')) {
        Some(Some((key, value))) => Labels::from([(key.to_owned(), value.to_owned())]),
        Some(None) => refuse!(Invalid, "a label is written KEY=VALUE"),
        None => Labels::new(),
    };
    let selector = Selector::new(query.owner.as_deref(), &labels)?;
    if u8::from(query.under.is_some()) + u8::from(query.parent.is_some()) + u8::from(query.roots)
        > 1
    {
        refuse!(Invalid, "give only one of `under`, `parent` and `roots`");
    }
    let search = query.search.as_ref().map(|text| text.trim().to_lowercase());
    limits::TEXT_BYTES.check("the search", search.as_ref().map_or(0, String::len))?;
    let top = match query.under.as_ref().or(query.parent.as_ref()) {
        Some(name) => Some(ledger.find(principal, name)?),
        None => principal.top().and_then(|own| tree.get(own)),
    };
    let is_wanted = |grant: &Grant| {
        let in_state = match query.state {
            Some(state) => !grant.is_staged() && present::state(ledger, grant.id, now).0 == state,
            None => grant.is_current(),
        };
        in_state
            && selector.matches(grant)
            && search.as_ref().is_none_or(|text| mentions(&grant.details, text))
    };

    let (prefix, after) =
        (top.map_or("", |top| &top.details.name), query.after.as_deref().unwrap_or(""));
    // To a caller who reaches one tree, its top is the only root.
    let beside_top = || prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)].to_owned();
    let level =
        query.parent.as_ref().map(|_| format!("{prefix}/")).or(query.roots.then(beside_top));
    let candidates: Box<dyn Iterator<Item = &Grant>> = match &level {
        Some(level) => Box::new(tree.level(level, prefix.max(after))),
        None => Box::new(tree.by_name(prefix.max(after))),
    };
    let mut rest = candidates
        .take_while(|grant| grant.details.name.starts_with(prefix))
        // A cursor is a name, so it must not be a neighbour's that merely starts the same way.
        .filter(|grant| {
            grant.details.name != after && top.is_none_or(|top| is_at_or_below(grant, top))
        });
    let limit = query.limit.unwrap_or(PAGE_GRANTS).clamp(1, PAGE_GRANTS);
    let (mut grants, mut last) = (Vec::new(), None);
    for grant in rest.by_ref().take(PAGE_SCAN) {
        last = Some(grant);
        grants.extend(is_wanted(grant).then(|| present::grant(ledger, grant, now)));
        if grants.len() == limit {
            break;
        }
    }
    Ok(GrantPage { grants, next: rest.next().and(last).map(Grant::name) })
}

fn is_at_or_below(grant: &Grant, top: &Grant) -> bool {
    grant.id == top.id || grant.details.name.as_bytes().get(top.details.name.len()) == Some(&b'/')
}

/// `text` is in lower case.
fn mentions(details: &Details, text: &str) -> bool {
    let labels = details.labels.iter().map(|(key, value)| format!("{key}={value}"));
    let has_it = |field: &String| field.to_lowercase().contains(text);
    [&details.name, &details.owner].into_iter().chain(&details.purpose).any(has_it)
        || labels.into_iter().any(|label| has_it(&label))
}
