use std::collections::HashSet;

use fastrand::Rng;
use model::api::{Action, ActionRequest, Code, NewGrant, NewToken, Role, State};
use model::limits;
use model::problem::Result;

use super::*;
use crate::fixtures::*;
use crate::tests::replay;
use crate::{Command, Decision, Entry, Event, Ledger, Request};

/// The ledger never reads a policy's text.
const POLICY: &str = "the first";

struct World {
    ledger: Ledger,
    log: Vec<Entry>,
    now: Timestamp,
}

impl World {
    /// With the grants `a`, `a/sub` which `a` delegated, and `b`.
    fn new() -> Self {
        let (ledger, first) = founded();
        let mut world = Self { ledger, log: vec![first], now: START };
        let approvers = ["lead", "on-call", "other"].map(|name| {
            let new = NewToken { name: name.into(), role: Role::Approver, under: None };
            request("admin", Command::CreateToken(new), name)
        });
        let sub = Command::Create(NewGrant { name: "sub".into(), ..NewGrant::default() });
        let sub = request("key of a", sub, "key of a/sub");
        let rest = [create("a", None), sub, create("b", None), policy(POLICY)];
        approvers.iter().chain(&rest).for_each(|request| world.run(request).unwrap());
        world
    }

    fn run(&mut self, request: &Request) -> Result<()> {
        self.pass(0);
        let Decision::Applied(entry) = self.ledger.execute(request, self.now)? else {
            panic!("not a repeat");
        };
        self.log.push(entry);
        Ok(())
    }

    fn pass(&mut self, minutes: i64) {
        self.now += SignedDuration::from_mins(minutes);
        if let due = self.ledger.due(self.now)
            && !due.is_empty()
        {
            self.log.push(self.ledger.record(self.now, due));
        }
    }

    fn ask(&mut self, grant: &str, tool: &str, call_id: &str) -> ApprovalId {
        self.run(&ask(grant, tool, call_id)).unwrap();
        let grant = self.ledger.tree.named(grant).unwrap().id;
        self.ledger.approvals.calls(grant, call_id).next().unwrap().id
    }

    fn decide(&mut self, who: &str, id: ApprovalId, approves: bool) -> Result<(), Code> {
        self.run(&step(who, id, decision(approves))).map_err(|problem| problem.code)
    }

    /// Fails with the denial's reason.
    fn claim(&mut self, id: ApprovalId) -> Result<(), String> {
        let Approval { grant, terms, .. } = self.get(id);
        let key = format!("key of {}", self.ledger.name_of(*grant));
        let claim = step(&key, id, ApprovalAction::Claim { digest: terms.digest, process: None });
        self.run(&claim).map_err(|it| it.denial.map_or(it.message, |denial| denial.reason))
    }

    fn act(&mut self, name: &str, action: Action) {
        self.run(&act(name, action, ActionRequest::default())).unwrap();
    }

    fn get(&self, id: ApprovalId) -> &Approval {
        self.ledger.approvals.get(id).unwrap()
    }

    fn state_of(&self, grant: &str) -> State {
        self.ledger.state(self.ledger.tree.named(grant).unwrap().id).0
    }
}

#[test]
fn a_request_escalates_to_its_backup_and_then_expires() {
    let mut world = World::new();
    let [first, second] = ["1", "2"].map(|call| world.ask("a", "pay", call));
    world.pass(9);
    assert_eq!(world.decide("on-call", first, true), Err(Code::Forbidden));
    world.pass(1);
    assert_eq!(world.decide("other", first, true), Err(Code::Forbidden));
    world.decide("on-call", first, true).unwrap();
    assert_eq!(world.decide("lead", first, false), Err(Code::Conflict));

    world.pass(5);
    assert_eq!(world.claim(first).unwrap_err(), "approval_expired");
    assert!(world.get(second).is_pending());
    world.pass(45);
    assert_eq!(world.decide("lead", second, true), Err(Code::Conflict));
    assert_ne!(world.ask("a", "pay", "2"), second);
}

#[test]
fn a_hold_lasts_until_the_last_decision_and_bars_no_claim() {
    let mut world = World::new();
    let [first, second] = ["1", "2"].map(|call| world.ask("a", "deploy", call));
    assert!(world.ledger.concerns_gates(world.log.last().unwrap()));
    world.decide("lead", first, true).unwrap();
    assert_eq!(
        [world.state_of("a/sub"), world.state_of("b")],
        [State::AwaitingApproval, State::Active]
    );

    world.claim(first).unwrap();
    assert!(!world.ledger.concerns_gates(world.log.last().unwrap()));
    world.decide("lead", second, false).unwrap();
    assert_eq!(world.state_of("a/sub"), State::Active);
}

#[test]
fn a_pause_delays_a_claim_and_every_other_stop_voids_it() {
    let approved = || {
        let mut world = World::new();
        let ids = ["a/sub", "b"].map(|grant| world.ask(grant, "search", "1"));
        (world, ids)
    };
    let (mut world, [id, _]) = approved();
    world.act("a", Action::Pause);
    assert_eq!(world.claim(id).unwrap_err(), "paused");
    world.act("a", Action::Resume);
    world.claim(id).unwrap();

    for (action, reason) in [(Action::Revoke, "revoked"), (Action::Complete, "completed")] {
        let (mut world, [id, bystander]) = approved();
        world.act("a", action);
        assert_eq!(world.claim(id).unwrap_err(), reason);
        world.claim(bystander).unwrap();
    }

    let (mut world, [id, _]) = approved();
    let expires = |when: &str| ActionRequest { expires: Some(when.into()), ..Default::default() };
    world.run(&act("a", Action::Extend, expires("1m"))).unwrap();
    world.pass(1);
    world.run(&act("a", Action::Extend, expires("never"))).unwrap();
    assert_eq!(world.claim(id).unwrap_err(), "grant_stopped");

    let (mut world, [id, _]) = approved();
    world.act("a/sub", Action::Rotate);
    assert_eq!(world.get(id).void_because, Some(VoidCause::KeyRotated));

    let (mut world, [id, _]) = approved();
    world.ledger.record(START, vec![Event::Restored { history: 2 }.into()]);
    assert_eq!(world.claim(id).unwrap_err(), "restored");
    world
        .run(&act("a", Action::Release, ActionRequest { tree: true, ..Default::default() }))
        .unwrap();
    let again = world.run(&ask("a/sub", "search", "1")).unwrap_err();
    assert_eq!(again.denial.unwrap().reason, "restored");
}

#[test]
fn only_a_different_policy_voids_approvals_and_outdates_rulings() {
    let mut world = World::new();
    let id = world.ask("a", "search", "1");
    world.run(&policy(POLICY)).unwrap();
    assert_eq!(world.get(id).state, ApprovalState::Approved);

    world.run(&policy("")).unwrap();
    assert_eq!(world.claim(id).unwrap_err(), "policy_changed");
    assert_eq!(world.run(&ask("a", "search", "2")).unwrap_err().code, Code::VersionMismatch);
}

#[test]
fn a_rejection_binds_the_whole_family_and_repeats_pause_the_asker() {
    let mut world = World::new();
    let rejected = world.ask("a/sub", "pay", "1");
    world.decide("lead", rejected, false).unwrap();
    assert_eq!(world.ask("a/sub", "pay", "1"), rejected);

    for (grant, call) in [("a", "2"), ("a/sub", "3"), ("a/sub", "4")] {
        assert_eq!(world.state_of("a/sub"), State::Active);
        let repeat = world.ask(grant, "pay", call);
        assert_eq!(world.get(repeat).repeat_of(), Some(rejected));
        assert_eq!(world.claim(repeat).unwrap_err(), "rejected");
    }
    assert_eq!([world.state_of("a"), world.state_of("a/sub")], [State::Active, State::Paused]);
    assert!(!world.run(&ask("a/sub", "pay", "5")).unwrap_err().denial.unwrap().retryable);
    let strangers = world.ask("b", "pay", "1");
    assert!(world.get(strangers).is_pending());
}

#[test]
fn a_call_id_names_one_action() {
    let mut world = World::new();
    let first = world.ask("a", "pay", "1");
    let second = world.ask("a", "search", "1");
    assert_eq!(world.get(first).void_because, Some(VoidCause::ActionChanged));

    world.claim(second).unwrap();
    assert_eq!(world.ask("a", "search", "1"), second);
    let refusal = world.run(&ask("a", "pay", "1")).unwrap_err();
    assert_eq!(refusal.denial.unwrap().reason, "already_claimed");
}

#[test]
fn a_flood_fills_only_its_own_tree_and_pushes_out_only_its_own_routine_requests() {
    let mut world = World::new();
    let (rejected, unknown) = (world.ask("a", "pay", "no"), world.ask("a", "search", "lost"));
    world.decide("lead", rejected, false).unwrap();
    world.claim(unknown).unwrap();
    let lapsed = world.ask("a", "deploy", "twice");
    world.decide("lead", lapsed, true).unwrap();
    let ran = world.ask("a", "search", "twice");
    world.claim(ran).unwrap();
    world
        .run(&step("key of a", ran, ApprovalAction::Finish { succeeded: true, detail: None }))
        .unwrap();
    let flood = |world: &mut World, round: u64| {
        let mut request = ask("a/sub", "search", "");
        for number in 0..limits::TREE_APPROVALS.max {
            let Command::Ask(asking) = &mut request.command else { panic!() };
            asking.text.call_id = format!("{round}-{number}");
            world.run(&request).unwrap();
        }
    };
    let quiet = world.ask("b", "search", "x");
    world.pass(5);
    flood(&mut world, 0);
    assert_eq!(world.run(&ask("a", "search", "x")).unwrap_err().code, Code::Busy);
    let oldest = world.ask("a/sub", "search", "0-0");
    world.ask("b", "search", "y");

    for round in 1..=limits::KEPT_APPROVALS.max / limits::TREE_APPROVALS.max {
        world.pass(5);
        flood(&mut world, round);
    }
    world.pass(5);

    assert_eq!(world.ledger.approvals.iter().count() as u64, limits::KEPT_APPROVALS.max + 3);
    assert!(
        world.ledger.approvals.get(oldest).is_none() && world.ledger.approvals.get(quiet).is_some()
    );
    assert_eq!(world.claim(rejected).unwrap_err(), "rejected");
    assert_eq!(world.claim(unknown).unwrap_err(), "already_claimed");

    // The older request for that call is kept, and must not pass for its last.
    assert!(world.ledger.approvals.get(ran).is_none());
    let again = world.run(&ask("a", "search", "twice")).unwrap_err();
    assert_eq!(again.denial.unwrap().reason, "already_claimed");
}

#[test]
fn an_old_rejection_loses_its_stored_run_and_nothing_else() {
    let mut world = World::new();
    let run = ApprovalAction::SaveRun("x".repeat(limits::RUN_BYTES.count()));
    let rejected = (0..limits::KEPT_APPROVAL_BYTES.max / limits::RUN_BYTES.max).map(|number| {
        let id = world.ask("a", &format!("tool{number}"), &number.to_string());
        world.run(&step("key of a", id, run.clone())).unwrap();
        world.decide("lead", id, false).unwrap();
        id
    });
    let [oldest, next, ..] = Vec::from_iter(rejected)[..] else { panic!() };
    assert!(world.get(oldest).text.run.is_none() && world.get(next).text.run.is_some());
    let repeat = world.ask("a", "tool0", "again");
    assert_eq!(world.get(repeat).repeat_of(), Some(oldest));
}

#[test]
fn in_any_order_an_action_is_claimed_once_and_only_while_all_is_well() {
    let mut claims = 0;
    for seed in 0..40 {
        let (mut rng, mut world, mut claimed) =
            (Rng::with_seed(seed), World::new(), HashSet::new());
        for _ in 0..120 {
            let grant = ["a", "a/sub", "b"][rng.usize(..3)];
            let ids =
                Vec::from_iter(world.ledger.approvals.before(u64::MAX).take(4).map(|it| it.id));
            match (rng.u8(..40), rng.choice(ids)) {
                (0, _) => {
                    let action = [Action::Pause, Action::Revoke, Action::Erase][rng.usize(..3)];
                    _ = world.run(&act(grant, action, ActionRequest::default()));
                }
                (1..3, _) => _ = world.run(&act(grant, Action::Resume, ActionRequest::default())),
                (3..6, _) => world.pass(rng.i64(..).rem_euclid(12)),
                (6, Some(id)) => {
                    _ = world.run(&step("admin", id, ApprovalAction::Withdraw { reason: None }))
                }
                (7..15, Some(id)) => _ = world.decide("lead", id, rng.u8(..4) > 0),
                (15..29, Some(id)) => {
                    let before = world.get(id).clone();
                    if world.claim(id).is_ok() {
                        let state = world.ledger.state(before.grant).0;
                        assert!(matches!(state, State::Active | State::AwaitingApproval), "{seed}");
                        let RequestText { tool, call_id, .. } = before.request().unwrap();
                        assert!(before.decision.is_some() || tool == "search", "{seed}");
                        assert!(before.withdrawn_by.is_none(), "{seed}");
                        assert!(before.claim_by() > Some(world.now), "{seed}");
                        assert!(claimed.insert((before.grant, call_id.clone())), "{seed}");
                    }
                }
                _ => {
                    let tool = ["search", "deploy", "pay"][rng.usize(..3)];
                    _ = world.run(&ask(grant, tool, &rng.u8(..12).to_string()));
                }
            }
            for grant in world.ledger.tree.iter() {
                let open = world.ledger.approvals.open().filter(|it| it.grant == grant.id);
                let holds = open.filter(|it| it.holds_tokens_now()).count();
                assert_eq!(grant.approval_holds as usize, holds, "{seed}");
            }
        }
        assert_same(&replay(&world.log), &world.ledger);
        claims += claimed.len();
    }
    assert!(claims > 100, "only {claims} claims were tested");
}

fn revoke_token(name: &str) -> Request {
    let command = Command::RevokeToken { name: name.into(), request: ActionRequest::default() };
    request("admin", command, "")
}

#[test]
fn revoking_a_token_voids_only_what_it_approved_and_nobody_claimed() {
    let mut world = World::new();
    let [unclaimed, claimed, anothers, pending] =
        ["1", "2", "3", "4"].map(|call| world.ask("a", "pay", call));
    for (who, id) in [("lead", unclaimed), ("lead", claimed), ("admin", anothers)] {
        world.decide(who, id, true).unwrap();
    }
    world.claim(claimed).unwrap();

    world.run(&revoke_token("lead")).unwrap();

    assert_eq!(world.get(unclaimed).void_because, Some(VoidCause::ApproverRevoked));
    assert_eq!(world.claim(unclaimed).unwrap_err(), "approver_revoked");
    assert_eq!(world.get(claimed).state, ApprovalState::Unknown);
    world.claim(anothers).unwrap();
    assert!(world.get(pending).is_pending());
    assert_same(&replay(&world.log), &world.ledger);
}

#[test]
fn a_revocation_that_voided_nothing_leaves_its_claims_standing_and_allows_no_more() {
    let mut world = World::new();
    let [claimed, unclaimed] = ["1", "2"].map(|call| world.ask("a", "pay", call));
    [claimed, unclaimed].into_iter().for_each(|id| world.decide("lead", id, true).unwrap());
    let claim = world.get(claimed).event(ApprovalStep::Claimed { process: None });
    for event in [Event::TokenRevoked { token: "lead".into() }, claim] {
        world.log.push(world.ledger.record(START, vec![event.into()]));
    }

    world.ledger = replay(&world.log);

    assert_eq!(world.claim(unclaimed).unwrap_err(), "approver_revoked");
    assert_eq!(world.claim(claimed).unwrap_err(), "already_claimed");
    assert!(world.ledger.due(START).is_empty());
}

#[test]
fn a_claimed_call_never_runs_again_and_is_forgotten_when_its_grant_ends() {
    let mut world = World::new();
    let mut large = ask("a/sub", "search", "");
    let mut run = |world: &mut World, call_id: &str, outcome: Option<bool>| {
        let Command::Ask(asking) = &mut large.command else { panic!() };
        (asking.text.call_id, asking.text.json) = (call_id.into(), "1".repeat(60_000));
        world.run(&large).map_err(|problem| problem.denial.unwrap().reason)?;
        let id = world.ledger.approvals.before(u64::MAX).next().unwrap().id;
        world.claim(id).unwrap();
        if let Some(succeeded) = outcome {
            world
                .run(&step("key of a/sub", id, ApprovalAction::Finish { succeeded, detail: None }))
                .unwrap();
        }
        Ok::<_, String>(())
    };
    let withdrawn = world.ask("a/sub", "search", "withdrawn");
    world.run(&step("admin", withdrawn, ApprovalAction::Withdraw { reason: None })).unwrap();
    assert_eq!(run(&mut world, "withdrawn", None).unwrap_err(), "withdrawn");
    let outcomes = [Some(true), None, Some(false), None];
    let calls = Vec::from_iter((0..1400).map(|number| (number.to_string(), outcomes[number % 4])));
    calls.iter().for_each(|(call_id, outcome)| run(&mut world, call_id, *outcome).unwrap());

    let dropped = calls.len() - world.ledger.approvals.iter().count();
    assert_eq!(world.ledger.claimed.pages().count(), 2, "{dropped} were dropped");
    for (call_id, _) in &calls[..dropped] {
        assert_eq!(run(&mut world, call_id, None).unwrap_err(), "already_claimed", "{call_id}");
    }
    assert_eq!(run(&mut world, "withdrawn", None).unwrap_err(), "already_claimed");
    world.ask("a", "search", "0");

    world.act("b", Action::Revoke);
    assert_eq!(world.ledger.claimed.pages().count(), 2);
    let mut before = Ledger::default();
    world.ledger.rows().for_each(|row| before.put(row));
    world.ledger.begin_attempt();
    world.act("a", Action::Complete);
    assert_eq!(world.ledger.claimed, ClaimedCalls::default());
    world.ledger.roll_back();
    assert_same(&world.ledger, &before);
}

#[test]
fn a_tree_with_too_many_claimed_calls_is_refused_until_one_of_its_grants_ends() {
    let mut world = World::new();
    let [root, grant] = ["a", "a/sub"].map(|name| world.ledger.tree.named(name).unwrap().id);
    let calls = Vec::from_iter(0..limits::TREE_CLAIMS.max);
    world.ledger.claimed.insert(ClaimsPage { root, grant, number: 0 }, calls);

    assert_eq!(world.run(&ask("a", "search", "1")).unwrap_err().code, Code::LimitExceeded);
    world.ask("b", "search", "1");
    world.act("a/sub", Action::Complete);
    world.ask("a", "search", "1");
}
