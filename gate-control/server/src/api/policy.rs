//! The policy and its regression set.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use ledger::{
    ApprovalId, ApprovalText, Command, Details, GrantId, Ledger, Permission, PolicyVersion,
    RulesChange,
};
use model::api::{
    Case, CaseChanges, Cases, Code, Facts, GrantFacts, NewPolicy, PolicyQuery, PolicyText, Problem,
    ToolCall, Wait,
};
use model::problem::{Result, refuse};
use model::ruling::Language;
use model::{limits, secret, text_file};
use policy::Policy;

use super::approvals::unreadable;
use super::caller::{Attempt, Caller};
use super::http::{Answer, Query};
use super::{binding, http};
use crate::present;
use crate::workers::Workers;

/// Keeps the policy in force compiled.
#[derive(Clone, Debug, Default)]
pub(super) struct Policies(Arc<Mutex<Arc<InForce>>>);

#[derive(Debug, Default)]
pub(super) struct InForce {
    pub(super) version: u64,
    text: String,
    language: Language,
    compiled: OnceLock<Result<Policy>>,
}

impl Policies {
    /// It compiles nothing, since it runs on the driver's thread.
    pub(super) fn in_force(&self, ledger: &Ledger) -> Arc<InForce> {
        let rules = ledger.rules();
        let (version, text) = (rules.version(), rules.current().map_or("", |it| &it.text));
        let language = rules.current().map_or(Language::CURRENT, |it| it.language);
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // After a restore, a version's number can come round again.
        if cached.version != version || cached.text != text || cached.language != language {
            let (text, compiled) = (text.to_owned(), OnceLock::new());
            *cached = Arc::new(InForce { version, text, language, compiled });
        }
        Arc::clone(&cached)
    }
}

impl InForce {
    pub(super) fn compiled(&self) -> Result<&Policy> {
        let compile = || Policy::parse_stored(&self.text, self.language).inspect(warn_if_suspended);
        self.compiled.get_or_init(compile).as_ref().map_err(|problem| {
            Code::Unavailable.because(format!("the stored policy cannot be used: {problem}"))
        })
    }
}

/// A request that is made while a new policy is checked is not among these, and so is voided.
struct OpenApprovals {
    policy: Arc<InForce>,
    requests: Vec<(ApprovalId, GrantId, Arc<ApprovalText>)>,
    grants: HashMap<GrantId, GrantFacts>,
}

impl OpenApprovals {
    fn of(ledger: &Ledger, policies: &Policies) -> Self {
        let (mut requests, mut grants) = (Vec::new(), HashMap::new());
        for it in ledger.approvals().open() {
            grants.entry(it.grant).or_insert_with(|| facts_of(ledger, it.grant));
            requests.push((it.id, it.grant, Arc::clone(&it.text)));
        }
        Self { policy: policies.in_force(ledger), requests, grants }
    }

    fn spared_by(&self, new: &Policy) -> Vec<ApprovalId> {
        let spared = self.requests.iter().filter_map(|(id, grant, text)| {
            let action: ToolCall = serde_json::from_str(&text.request.as_ref()?.json).ok()?;
            let facts = Facts { action: action.into(), grant: self.grants.get(grant)?.clone() };
            self.policy.compiled().ok()?.rules_like(new, &facts).then_some(*id)
        });
        spared.collect()
    }
}

/// An agent describes the children that it delegates, so a rule sees what an operator wrote above.
pub(super) fn facts_of(ledger: &Ledger, grant: GrantId) -> GrantFacts {
    let family = ledger.tree().get(ledger.family_of(grant)).map(|it| it.details.clone());
    let Details { owner, purpose, models, labels, .. } = family.unwrap_or_default();
    GrantFacts { name: ledger.name_of(grant), owner, purpose, models, labels }
}

fn warn_if_suspended(policy: &Policy) {
    let tools = policy.suspended_tools();
    if !tools.is_empty() {
        tracing::warn!(
            ?tools,
            "these tools' rules may mean something else in this release, so they ask; review \
             the policy and apply it again"
        );
    }
}

pub(super) async fn show(
    caller: Caller,
    Query(PolicyQuery { version }): Query<PolicyQuery>,
) -> Answer<Json<PolicyText>> {
    Ok(Json(caller.read(Permission::ReadFleet, move |ledger, _| text_at(ledger, version)).await?))
}

pub(super) async fn apply(
    State(policies): State<Policies>,
    State(workers): State<Workers>,
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<PolicyText>> {
    let (attempt, NewPolicy { text, cases: add, if_version, reason }) = begin(caller, body).await?;
    check_cases(&add)?;
    let text = text_file::decode(text.as_bytes())?;
    let compile = move || {
        let policy = Arc::new(Policy::parse(&text)?);
        let suspended = Policy::parse_stored(&text, Language::FIRST)?.suspended_tools();
        Ok((text, policy, !suspended.is_empty()))
    };
    let (text, policy, has_changed_meaning) = workers.run(compile).await?;
    let named = Arc::clone(&policy);
    let look = move |ledger: &Ledger, _| {
        named.check_people(|name| ledger.check_approver(name))?;
        Ok((cases_of(ledger).cases, OpenApprovals::of(ledger, &policies), ledger.revision()))
    };
    let (mut cases, open, head) = attempt.caller.read(Permission::Administer, look).await?;
    cases.extend(add.iter().cloned());
    let check = move || check_passes(&policy, &cases).map(|()| open.spared_by(&policy));
    let spared = workers.run(check).await?;

    let change = RulesChange {
        policy: Some(text),
        has_changed_meaning,
        spared,
        add,
        remove: Vec::new(),
        if_version,
        reason,
        checked_at: Some(head),
    };
    attempt.write(Command::Rules(change), wait).await?;
    let applied = attempt.caller.driver.read(|view| text_at(view.ledger, None)).await;
    Ok(applied.map(Json).map_err(|_| unreadable())?)
}

pub(super) async fn cases(caller: Caller) -> Answer<Json<Cases>> {
    Ok(caller.read(Permission::ReadFleet, |ledger, _| Ok(Json(cases_of(ledger)))).await?)
}

/// The policy in force need not pass a new case: the next one must.
pub(super) async fn change_cases(
    caller: Caller,
    Query(wait): Query<Wait>,
    body: Body,
) -> Answer<Json<Cases>> {
    let (attempt, CaseChanges { add, remove, reason }) = begin(caller, body).await?;
    check_cases(&add)?;
    let change = RulesChange { add, remove, reason, ..RulesChange::default() };
    attempt.write(Command::Rules(change), wait).await?;
    Ok(attempt
        .caller
        .driver
        .read(|view| Ok(Json(cases_of(view.ledger))))
        .await
        .map_err(|_| unreadable())?)
}

async fn begin<T: serde::de::DeserializeOwned>(caller: Caller, body: Body) -> Answer<(Attempt, T)> {
    let (attempt, body) =
        caller.attempt_unparsed(limits::CASE_BYTES, Permission::Administer, body).await?;
    Ok((attempt, http::parse(&body)?))
}

fn text_at(ledger: &Ledger, version: Option<u64>) -> Result<PolicyText> {
    let rules = ledger.rules();
    match version.unwrap_or(rules.version()) {
        0 => Ok(PolicyText { language: Language::CURRENT.0, ..PolicyText::default() }),
        version if let Some(PolicyVersion { text, language, at, by, .. }) = rules.at(version) => {
            let (applied_at, applied_by) = (Some(*at), Some(present::actor(ledger, by)));
            Ok(PolicyText {
                version,
                text: text.clone(),
                language: language.0,
                applied_at,
                applied_by,
            })
        }
        version => refuse!(
            NotFound,
            "version {version} is not kept; the latest is {}, and the audit trail has the old ones",
            rules.version()
        ),
    }
}

fn cases_of(ledger: &Ledger) -> Cases {
    Cases { cases: ledger.rules().cases().cloned().collect() }
}

fn check_cases(cases: &[Case]) -> Result<()> {
    for case in cases {
        limits::FIELD_BYTES.check("a case's name", case.name.len())?;
        if case.name.trim().is_empty() {
            refuse!(Invalid, "a case needs a name");
        }
        let json = serde_json::to_value(case).unwrap_or_default();
        binding::check_depth(&json["action"]["arguments"])?;
        binding::check_depth(&json["action"]["environment"])?;
        if secret::appears_in(&json.to_string()) {
            refuse!(Invalid, "the case {:?} holds a Haltgate key or token", case.name);
        }
    }
    Ok(())
}

fn check_passes(policy: &Policy, cases: &[Case]) -> Result<(), Problem> {
    match &policy.failures(cases)[..] {
        [] => Ok(()),
        failures @ [first, ..] => refuse!(
            Conflict,
            "the policy fails {} of the {} regression cases, such as {:?}: {}; `haltgate policy \
             test` lists them",
            failures.len(),
            cases.len(),
            first.case,
            first.why
        ),
    }
}
