//! Every route under `/v1`. The permissions here are for readers; each handler checks its own.

use ledger::Permission::*;
use model::api::*;

use super::openapi::Route;
use super::{
    acting, approvals, audit, backup, explain, fleet, grants, import, listing, overview, policy,
    receipts, runs, scrape, teams, tokens, usage,
};

/// A write that waits for gates answers 202 if its caller's wait ends first.
const DONE: &[u16] = &[200, 202];
const CREATED: &[u16] = &[201, 202];

pub(super) fn all() -> Vec<Route> {
    [of_grants(), of_the_fleet(), of_approvals(), of_the_policy()].into_iter().flatten().collect()
}

fn of_grants() -> Vec<Route> {
    // A name may hold slashes, so the handler splits the action off the end.
    const ANY_PATH: &str = "/v1/grants/{*path}";
    vec![
        Route::get("/v1/grants", listing::list)
            .does(ReadGrants, "List grants, by name")
            .query::<GrantQuery>()
            .gives::<GrantPage>(),
        Route::write::<NewGrant, _>("/v1/grants", grants::create)
            .does(CreateAndEnd, "Create a grant")
            .gives::<CreatedGrant>()
            .statuses(CREATED),
        Route::get("/v1/grants/{name}", grants::show)
            .matching(ANY_PATH)
            .does(ReadGrants, "Show a grant")
            .gives::<Grant>(),
        Route::write::<ActionRequest, _>("/v1/grants/{name}/{action}", grants::act)
            .matching(ANY_PATH)
            .actions(Action::ALL.map(Action::as_str))
            .does(CreateAndEnd, "Stop or change a grant. A key may only revoke and complete, and only an admin may erase")
            .gives::<Receipt>()
            .gives::<Preview>()
            .statuses(DONE),
        Route::write::<Selection, _>("/v1/selections/{action}", grants::select)
            .actions(grants::SELECTABLE.map(Action::as_str))
            .does(Operate, "Act on every grant of an owner, or with some labels")
            .gives::<Receipt>()
            .gives::<Preview>()
            .statuses(DONE),
        Route::write::<Import, _>("/v1/imports", import::import)
            .does(Operate, "Create many grants, all or none")
            .gives::<Imported>()
            .statuses(CREATED),
        Route::post::<Import, _>("/v1/apply", import::apply)
            .does(Operate, "Bring many grants into line with their rows, all or none")
            .query::<ApplyOptions>()
            .gives::<Applied>()
            .statuses(DONE),
        Route::post::<NewCheckIn, _>("/v1/check-in", grants::check_in)
            .does(Act, "Check in, so that the key's grant is not held as unattended")
            .gives::<CheckIn>(),
        Route::get("/v1/usage", usage::report)
            .does(ReadActivity, "Report who spent what, over a span of time")
            .query::<UsageQuery>()
            .gives::<UsageReport>(),
        Route::get("/v1/metrics", teams::metrics)
            .does(ReadActivity, "Give each team's usage, for Prometheus")
            .query::<TeamsQuery>()
            .gives_other(scrape::MEDIA_TYPE),
        Route::post::<KeyQuestion, _>("/v1/explain", explain::explain)
            .does(ReadActivity, "Say why gates would refuse a key")
            .gives::<Explanation>(),
    ]
}

fn of_the_fleet() -> Vec<Route> {
    vec![
        Route::get("/v1/whoami", tokens::whoami)
            .does(Identify, "Name the caller")
            .gives::<Identity>(),
        Route::get("/v1/overview", overview::show)
            .does(ReadActivity, "Show what needs attention")
            .gives::<Overview>(),
        Route::get("/v1/fleet", fleet::show).does(ReadActivity, "Show the switch").gives::<Fleet>(),
        Route::write::<ActionRequest, _>("/v1/fleet/{action}", fleet::switch)
            .actions(fleet::SWITCHES.map(Action::as_str))
            .does(OperateFleet, "Pause or resume the whole fleet, or one model")
            .gives::<Receipt>()
            .gives::<Preview>()
            .statuses(DONE),
        Route::get("/v1/gates", fleet::gates).does(ReadActivity, "List the gates").gives::<Gates>(),
        Route::write::<Forgetting, _>("/v1/gates/{gate}/forget", fleet::forget)
            .does(OperateFleet, "Forget a gate that is lost")
            .gives::<Receipt>()
            .statuses(DONE),
        Route::get("/v1/receipts/{id}", receipts::show)
            .does(ReadActivity, "Show what a write achieved")
            .gives::<Receipt>(),
        Route::get("/v1/audit", audit::list)
            .does(ReadActivity, "Read or follow the audit trail")
            .query::<AuditQuery>()
            .gives::<AuditPage>(),
        Route::get("/v1/audit/verify", audit::verify)
            .does(ReadFleet, "Check the audit trail's hash chain")
            .gives::<Verification>(),
        Route::get("/v1/tokens", tokens::list).does(Administer, "List tokens").gives::<Tokens>(),
        Route::write::<NewToken, _>("/v1/tokens", tokens::create)
            .does(Administer, "Create a token")
            .gives::<Receipt>()
            .statuses(CREATED),
        Route::write::<ActionRequest, _>("/v1/tokens/{name}/revoke", tokens::revoke)
            .does(Administer, "Revoke a token, and void its approvals that are unclaimed")
            .gives::<Receipt>()
            .statuses(DONE),
        Route::get("/v1/backup", backup::download)
            .does(Administer, "Download a copy of the store")
            .gives_other(backup::MEDIA_TYPE),
    ]
}

fn of_approvals() -> Vec<Route> {
    vec![
        Route::get("/v1/approvals", approvals::list)
            .does(ReadGrants, "List approvals, the newest first")
            .query::<ApprovalQuery>()
            .gives::<ApprovalPage>(),
        Route::write::<NewApproval, _>("/v1/approvals", acting::ask)
            .does(Act, "Ask to take an action")
            .gives::<Approval>(),
        Route::get("/v1/approvals/stats", approvals::stats)
            .does(ReadActivity, "Count approvals, and time decisions")
            .gives::<ApprovalStats>(),
        Route::get("/v1/approvals/{id}", approvals::show)
            .does(ReadGrants, "Show an approval, or wait for its decision")
            .query::<AwaitDecision>()
            .gives::<Approval>(),
        Route::write::<ApprovalDecision, _>(
            "/v1/approvals/{id}/approve",
            approvals::decide::<true>,
        )
        .does(Decide, "Approve a pending action")
        .gives::<Approval>(),
        Route::write::<ApprovalDecision, _>(
            "/v1/approvals/{id}/reject",
            approvals::decide::<false>,
        )
        .does(Decide, "Reject a pending action, for good within its plan version")
        .gives::<Approval>(),
        Route::write::<Reassignment, _>("/v1/approvals/{id}/reassign", approvals::reassign)
            .does(Reassign, "Hand a pending action to another approver")
            .gives::<Approval>(),
        Route::write::<ApprovalDecision, _>("/v1/approvals/{id}/withdraw", approvals::withdraw)
            .does(
                Withdraw,
                "Make a request void, whether pending or approved, before it is claimed",
            )
            .gives::<Approval>(),
        Route::write::<Claim, _>("/v1/approvals/{id}/claim", acting::claim)
            .does(Act, "Use an approval up, just before the action runs")
            .gives::<Approval>(),
        Route::write::<ActionOutcome, _>("/v1/approvals/{id}/outcome", acting::finish)
            .does(Act, "Record how a claimed action ended")
            .gives::<Approval>(),
        Route::get("/v1/approvals/{id}/run", runs::load)
            .does(Act, "Load the run that is stored with a request")
            .gives::<RunState>(),
        Route::write::<RunState, _>("/v1/approvals/{id}/run", runs::save)
            .does(Act, "Store a paused run with its request")
            .gives::<Approval>(),
    ]
}

fn of_the_policy() -> Vec<Route> {
    vec![
        Route::get("/v1/policy", policy::show)
            .does(ReadFleet, "Show the policy")
            .query::<PolicyQuery>()
            .gives::<PolicyText>(),
        Route::write::<NewPolicy, _>("/v1/policy", policy::apply)
            .does(Administer, "Apply a policy that passes the regression set")
            .gives::<PolicyText>(),
        Route::get("/v1/policy/cases", policy::cases)
            .does(ReadFleet, "List the regression set")
            .gives::<Cases>(),
        Route::write::<CaseChanges, _>("/v1/policy/cases", policy::change_cases)
            .does(Administer, "Add to the regression set, or remove from it")
            .gives::<Cases>(),
    ]
}
