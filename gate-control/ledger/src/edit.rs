//! A grant's models, labels and purpose, and the rules for changing them.
//!
//! Each grant keeps only its own list of models, so a model that a team gains reaches every grant
//! below it that has no list.

use gate_protocol::{NO_MODEL, common_models};
use model::api::{ActionRequest, Labels};
use model::problem::{Result, refuse};
use model::text;

use super::{Change, Details, Event, Grant, GrantId, Ledger, ScopeChange, Text};

impl Ledger {
    /// The models that the grant's own list and its ancestors' all allow. Empty is every model.
    pub fn scope_of(&self, id: GrantId) -> Vec<String> {
        let lists = self.tree.ancestors(id).map(|it| &it.details.models);
        lists.filter(|it| !it.is_empty()).fold(Vec::new(), |all, list| common_models(&all, list))
    }

    pub(super) fn edit(&self, target: &Grant, request: &ActionRequest) -> Result<Vec<Change>> {
        let text = self.edit_text(target, request)?;
        let limits = self.edit_limits(target, request)?.map(Change::from);
        match Vec::from_iter(text.into_iter().chain(limits)) {
            changes if changes.is_empty() => {
                refuse!(Invalid, "edit needs models, labels, a purpose or a limit")
            }
            changes => Ok(changes),
        }
    }

    /// Whether giving the grant that list is a stop.
    pub(super) fn narrows(&self, target: &Grant, models: &[String]) -> bool {
        let mut models = models.to_vec();
        models.sort();
        self.scope_change(target, &models) == ScopeChange::Narrower
    }

    /// A list of its own for a child of `parent`, in order.
    pub(super) fn own_models(
        &self,
        parent: Option<GrantId>,
        asked: &[String],
    ) -> Result<Vec<String>> {
        let (mut models, inherited) =
            (text::models(asked)?, parent.map(|id| self.scope_of(id)).unwrap_or_default());
        let is_wider = |model: &&String| !inherited.is_empty() && !inherited.contains(model);
        if let Some(wider) = models.iter().find(is_wider) {
            refuse!(
                Invalid,
                "the parent does not cover the model {wider:?}; choose among {inherited:?}"
            );
        }
        models.sort();
        models.dedup();
        Ok(models)
    }

    fn edit_text(&self, target: &Grant, request: &ActionRequest) -> Result<Option<Change>> {
        let ActionRequest { models, labels, purpose, .. } = request;
        if models.is_none() && labels.is_empty() && purpose.is_none() {
            return Ok(None);
        }
        let mut details = target.details.clone();
        if let Some(models) = models {
            details.models = self.own_models(target.parent, models)?;
        }
        if purpose.is_some() {
            details.purpose = text::prose("the purpose", purpose.as_deref())?;
        }
        details.labels = labels_after(&details, labels)?;
        let scope = models
            .as_ref()
            .map_or(ScopeChange::Same, |_| self.scope_change(target, &details.models));
        let event = Event::Edited { grant: target.id, scope };
        Ok(Some(Change { event, text: Some(Text::Grant(details)) }))
    }

    /// A list that adds nothing counts as a stop, so that repeating one waits for the gates again.
    fn scope_change(&self, target: &Grant, models: &[String]) -> ScopeChange {
        let (before, inherited) =
            (self.scope_of(target.id), target.parent.map(|id| self.scope_of(id)));
        let after = common_models(&inherited.unwrap_or_default(), models);
        let only_adds =
            after != before && (before == [NO_MODEL] || common_models(&before, &after) == before);
        if models.is_empty() || only_adds { ScopeChange::Wider } else { ScopeChange::Narrower }
    }
}

fn labels_after(details: &Details, edits: &Labels) -> Result<Labels> {
    let (removed, set): (Labels, Labels) =
        edits.clone().into_iter().partition(|(_, value)| value.trim().is_empty());
    let mut labels = details.labels.clone();
    for key in removed.keys().map(|key| key.trim()) {
        if labels.remove(key).is_none() {
            refuse!(NotFound, "{} has no label {key:?} to remove", details.name);
        }
    }
    labels.extend(text::labels(&set)?);
    text::labels(&labels)
}
