//! The policy file. Whatever it does not understand is an error, never a rule left out.

use std::collections::BTreeMap;
use std::fmt;

use jiff::SignedDuration;
use model::limits;
use model::problem::Result;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_spanned::Spanned;

use super::condition::Condition;
use super::patterns::Patterns;
use super::source::Source;
use super::{Ask, Language, Policy, Terms, Tier, Tool};

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    defaults: Section,
    #[serde(default)]
    tools: BTreeMap<Text, Section>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table, such as [tools.NAME] with a `tier`")]
struct Section {
    tier: Option<Text>,
    when: Option<Spanned<OneOrMany>>,
    approver: Option<Text>,
    backup: Option<Text>,
    escalate_after: Option<Text>,
    deadline: Option<Text>,
    valid_for: Option<Text>,
    hold_tokens: Option<bool>,
    redact: Option<Spanned<OneOrMany>>,
}

enum OneOrMany {
    One(String),
    Many(Vec<Text>),
}

impl Policy {
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_stored(text, Language::CURRENT)
    }

    /// For a text that was applied when conditions were in that language.
    pub fn parse_stored(text: &str, language: Language) -> Result<Self> {
        limits::POLICY_BYTES.check("the policy", text.len())?;
        let source = Source::new(text);
        source.check_for_keys()?;
        let File { defaults, tools } = source.parse()?;
        let tier = defaults.tier.as_ref().map(Spanned::span);
        if let Some(span) = tier.or(defaults.when.as_ref().map(Spanned::span)) {
            let message = "`tier` and `when` belong under [tools.NAME]; other tools always ask";
            return Err(source.invalid(span, message));
        }
        let named = tools.values().chain([&defaults]).flat_map(|it| [&it.approver, &it.backup]);
        let person = |name: &Text| (source.line(name.span()), name.get_ref().trim().to_owned());
        let mut people = Vec::from_iter(named.flatten().map(person));
        people.sort();
        let defaults = defaults.terms(&source, &Terms::default(), None)?;

        let mut patterns = Patterns::default();
        let mut compile = |(name, mut section): (Text, Section)| {
            let tier = section.tier(&source, &name, language, &mut patterns)?;
            let terms = section.terms(&source, &defaults.0, defaults.1)?.0;
            Ok((name.get_ref().clone(), Tool { line: source.line(name.span()), tier, terms }))
        };
        // In the file's order, so that the first mistake is the one reported.
        let mut tools = Vec::from_iter(tools);
        tools.sort_by_key(|(name, _)| name.span().start);
        let tools = tools.into_iter().map(&mut compile).collect::<Result<_>>()?;
        Ok(Self { defaults: defaults.0, tools, patterns: patterns.into(), people })
    }
}

impl Section {
    fn tier(
        &mut self,
        source: &Source<'_>,
        name: &Text,
        language: Language,
        patterns: &mut Patterns,
    ) -> Result<Tier> {
        const TIERS: &str = r#""automatic", "conditional" or "ask""#;
        let Some(tier) = &self.tier else {
            return Err(source.invalid(name.span(), format!("this tool needs a `tier`: {TIERS}")));
        };
        let compile = |text: Text| {
            Condition::compile(text.get_ref(), source.line(text.span()), patterns)
                .map_err(|problem| source.locate(text.span(), problem))
        };
        match (&*tier.get_ref().trim().to_lowercase(), self.when.take()) {
            ("automatic", None) => Ok(Tier::Automatic),
            ("ask", None) => Ok(Tier::Ask),
            ("conditional", Some(when)) => {
                let conditions = items(when).into_iter().map(compile).collect::<Result<Vec<_>>>();
                let is_unchanged =
                    |all: &Vec<Condition>| !all.iter().any(|it| it.has_changed_meaning);
                match language {
                    Language::CURRENT => conditions.map(Tier::Conditional),
                    Language::FIRST if conditions.as_ref().is_ok_and(is_unchanged) => {
                        conditions.map(Tier::Conditional)
                    }
                    _ => Ok(Tier::Suspended),
                }
            }
            ("conditional", None) => {
                Err(source.invalid(tier.span(), "a conditional tool needs a condition in `when`"))
            }
            ("automatic" | "ask", Some(when)) => {
                Err(source.invalid(when.span(), "`when` needs `tier = \"conditional\"`"))
            }
            (other, _) => Err(source.invalid(tier.span(), format!("{other:?} is not {TIERS}"))),
        }
    }

    /// This section's terms over those it inherits, and the `escalate_after` that was written.
    fn terms(
        self,
        source: &Source<'_>,
        inherited: &Terms,
        written: Option<SignedDuration>,
    ) -> Result<(Terms, Option<SignedDuration>)> {
        let duration =
            |text: &Option<Text>| text.as_ref().map(|it| duration(source, it)).transpose();
        let name = |text: Option<Text>| text.map(|text| word(source, text)).transpose();

        let deadline = duration(&self.deadline)?.unwrap_or(inherited.ask.deadline);
        let own = duration(&self.escalate_after)?;
        if let Some(text) = self.escalate_after.filter(|_| own >= Some(deadline)) {
            let message =
                format!("`escalate_after` must be shorter than the deadline, {deadline:#}");
            return Err(source.invalid(text.span(), message));
        }
        let written = own.or(written).filter(|after| *after < deadline);

        let mut redact = inherited.redact.clone();
        for field in self.redact.into_iter().flat_map(items) {
            limits::REDACTED_FIELDS
                .check("the number of fields to redact", redact.len() + 1)
                .map_err(|problem| source.locate(field.span(), problem))?;
            redact.push(word(source, field)?);
        }
        let ask = Ask {
            approver: name(self.approver)?.or_else(|| inherited.ask.approver.clone()),
            backup: name(self.backup)?.or_else(|| inherited.ask.backup.clone()),
            escalate_after: written.unwrap_or(deadline / 2),
            deadline,
            hold_tokens: self.hold_tokens.unwrap_or(inherited.ask.hold_tokens),
        };
        let valid_for = duration(&self.valid_for)?.unwrap_or(inherited.valid_for);
        Ok((Terms { ask, valid_for, redact }, written))
    }
}

fn duration(source: &Source<'_>, text: &Text) -> Result<SignedDuration> {
    let parsed = humantime::parse_duration(text.get_ref().trim()).ok();
    let Some(duration) = parsed.and_then(|it| SignedDuration::try_from(it).ok()) else {
        let message = format!("{:?} is not a duration such as \"15m\" or \"2h\"", text.get_ref());
        return Err(source.invalid(text.span(), message));
    };
    if duration.is_zero() {
        return Err(source.invalid(text.span(), "a duration of zero leaves no time to act"));
    }
    limits::WAIT_SECONDS
        .check("this duration", duration.as_secs())
        .map_err(|problem| source.locate(text.span(), problem))?;
    Ok(duration)
}

/// A token's name or a field's.
fn word(source: &Source<'_>, text: Text) -> Result<String> {
    let word = text.get_ref().trim();
    if word.is_empty() {
        return Err(source.invalid(text.span(), "this name is empty; fill it in or remove it"));
    }
    limits::NAME_BYTES.check("a name", word.len()).map_err(|it| source.locate(text.span(), it))?;
    Ok(word.to_owned())
}

fn items(value: Spanned<OneOrMany>) -> Vec<Text> {
    let span = value.span();
    match value.into_inner() {
        OneOrMany::One(text) => vec![Spanned::new(span, text)],
        OneOrMany::Many(texts) => texts,
    }
}

// An untagged enum would lose the items' places in the file.
impl<'de> Deserialize<'de> for OneOrMany {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = OneOrMany;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string or a list of strings")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<OneOrMany, E> {
                Ok(OneOrMany::One(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<OneOrMany, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(OneOrMany::Many)
            }
        }

        deserializer.deserialize_any(Either)
    }
}
