//! Events as the trail shows them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use driver::{Handle, View};
use ledger::{ApprovalId, Change, Details, Entry, Event, GateId};
use model::problem::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use store::records::AsRecord;

use crate::trail::Names;

/// The fields that hold a secret's digest, or a digest that is keyed with a secret. With either, a
/// guess at an adopted key could be tested offline.
const DIGEST_FIELDS: [&str; 2] = ["digest", "process"];
const ARGUMENT_CHARACTERS: usize = 160;

/// What events name only by id, as far as it is still kept.
#[derive(Default)]
pub(super) struct Subjects {
    actions: HashMap<ApprovalId, ActionSummary>,
    gates: HashMap<GateId, String>,
}

#[derive(Serialize)]
struct ActionSummary {
    tool: String,
    /// The start of their JSON.
    arguments: String,
}

impl Subjects {
    pub(super) async fn find(driver: &Handle, events: Vec<&Event>) -> Result<Self> {
        let approvals = BTreeSet::from_iter(events.iter().filter_map(|it| it.approval()));
        let gates = BTreeSet::from_iter(events.into_iter().filter_map(departing_gate));
        if approvals.is_empty() && gates.is_empty() {
            return Ok(Self::default());
        }
        let look = move |&View { ledger, .. }: &View<'_>| {
            let text = |id| Some((id, Arc::clone(&ledger.approvals().get(id)?.text)));
            let name = |id| Some((id, ledger.gate(id)?.name.clone()));
            Ok((
                Vec::from_iter(approvals.into_iter().filter_map(text)),
                gates.into_iter().filter_map(name).collect(),
            ))
        };
        let (texts, gates) = driver.read(look).await?;
        let actions = texts
            .into_iter()
            .filter_map(|(id, text)| Some((id, ActionSummary::of(&text.request.as_ref()?.json)?)));
        Ok(Self { actions: actions.collect(), gates })
    }
}

fn departing_gate(event: &Event) -> Option<GateId> {
    match *event {
        Event::GateLapsed { gate } | Event::GateStruckOff { gate } | Event::GateLost { gate } => {
            Some(gate)
        }
        _ => None,
    }
}

impl ActionSummary {
    fn of(json: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Action<'a> {
            tool: String,
            #[serde(borrow)]
            arguments: &'a RawValue,
        }

        let Action { tool, arguments } = serde_json::from_str(json).ok()?;
        let mut all = arguments.get().chars();
        let mut arguments = String::from_iter(all.by_ref().take(ARGUMENT_CHARACTERS));
        arguments.extend(all.next().map(|_| '…'));
        Some(Self { tool, arguments })
    }
}

/// The event as it is stored, with its grant's name and the text that it set.
pub(super) fn describe(
    names: &Names,
    subjects: &Subjects,
    entry: &Entry,
    change: &Change,
    sees_digests: bool,
) -> Value {
    #[derive(Serialize)]
    struct Described<'a> {
        #[serde(flatten)]
        event: AsRecord<&'a Event>,
        #[serde(flatten)]
        details: Option<AsRecord<&'a Details>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        action: Option<&'a RawValue>,
        #[serde(flatten)]
        summary: Option<&'a ActionSummary>,
        /// What a person said of a decision, or an agent of an outcome.
        #[serde(skip_serializing_if = "Option::is_none")]
        remark: Option<&'a String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        selector: Option<&'a String>,
    }

    let said = change.approval_text();
    let gate = departing_gate(&change.event).and_then(|id| subjects.gates.get(&id));
    let described = Described {
        event: AsRecord(&change.event),
        details: change.details().map(AsRecord),
        action: said.and_then(|said| serde_json::from_str(&said.request.as_ref()?.json).ok()),
        summary: change.event.approval().and_then(|id| subjects.actions.get(&id)),
        remark: said.and_then(|said| said.reason.as_ref().or(said.detail.as_ref())),
        name: change.event.grant().map(|id| names.of(id)).or(gate.cloned()),
        selector: entry.note.as_ref().and_then(|note| note.selector.as_ref()),
    };
    let mut described = serde_json::to_value(described).unwrap_or_default();
    if let Some(fields) = described.as_object_mut().filter(|_| !sees_digests) {
        fields.retain(|field, _| !DIGEST_FIELDS.contains(&field.as_str()));
    }
    described
}
