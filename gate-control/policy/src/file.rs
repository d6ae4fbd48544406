//! The policy file. Whatever it does not understand is an error, never a rule left out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use jiff::SignedDuration;
use model::limits;
use model::problem::Result;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_spanned::Spanned;
use wildmatch::WildMatch;

use super::condition::Condition;
use super::patterns::Patterns;
use super::source::Source;
use super::{Ask, Language, Policy, Terms, Tier, Tool};

const TIERS: &str = r#""automatic", "conditional", "ask" or "deny""#;
pub(super) const WILDCARDS: [char; 2] = ['*', '?'];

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
    prose: Option<Spanned<OneOrMany>>,
    identical_calls: Option<Spanned<u32>>,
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
        let File { mut defaults, tools } = source.parse()?;
        let named = tools.values().chain([&defaults]).flat_map(|it| [&it.approver, &it.backup]);
        let person = |name: &Text| (source.line(name.span()), name.get_ref().trim().to_owned());
        let mut people = Vec::from_iter(named.flatten().map(person));
        people.sort();

        let mut patterns = Patterns::default();
        let line = defaults.tier.as_ref().map_or(0, |tier| source.line(tier.span()));
        let tier = defaults.tier(&source, language, &mut patterns)?;
        let (terms, escalate_after) = defaults.terms(&source, &Terms::default(), None)?;
        let defaults = Tool { line, tier, terms };

        let mut wildcards = Vec::new();
        let mut compile = |(name, mut section): (Text, Section)| {
            if section.tier.is_none() {
                let message = format!("this tool needs a `tier`: {TIERS}");
                return Err(source.invalid(name.span(), message));
            }
            let mut tier = section.tier(&source, language, &mut patterns)?;
            let terms = section.terms(&source, &defaults.terms, escalate_after)?.0;
            let (line, name) = (source.line(name.span()), name.into_inner());
            match name.contains(WILDCARDS) {
                // There it matched nothing.
                true if language.is_first() => tier = Tier::Suspended,
                true => wildcards.push((WildMatch::new(&name), name.clone())),
                false => {}
            }
            Ok((name, Tool { line, tier, terms }))
        };
        // In the file's order, so that the first mistake is the one reported.
        let mut tools = Vec::from_iter(tools);
        tools.sort_by_key(|(name, _)| name.span().start);
        let tools: BTreeMap<_, _> = tools.into_iter().map(&mut compile).collect::<Result<_>>()?;
        wildcards.sort_by_cached_key(|(_, name)| {
            (tools[name].tier != Tier::Deny, Reverse(name.replace(WILDCARDS, "").len()))
        });
        Ok(Self { defaults, tools, wildcards, patterns: patterns.into(), people })
    }
}

impl Section {
    fn tier(
        &mut self,
        source: &Source<'_>,
        language: Language,
        patterns: &mut Patterns,
    ) -> Result<Tier> {
        const STRAY_CONDITION: &str = r#"`when` needs `tier = "conditional"`"#;
        let Some(tier) = &self.tier else {
            let stray = self.when.as_ref().map(|when| source.invalid(when.span(), STRAY_CONDITION));
            return stray.map_or(Ok(Tier::Unset), Err);
        };
        let compile = |text: Text| {
            Condition::compile(text.get_ref(), source.line(text.span()), patterns)
                .map_err(|problem| source.locate(text.span(), problem))
        };
        match (&*tier.get_ref().trim().to_lowercase(), self.when.take()) {
            ("automatic", None) => Ok(Tier::Automatic),
            ("ask", None) => Ok(Tier::Ask),
            ("deny", None) => Ok(Tier::Deny),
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
            ("automatic" | "ask" | "deny", Some(when)) => {
                Err(source.invalid(when.span(), STRAY_CONDITION))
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

        let redact = fields(source, "to redact", &inherited.redact, self.redact)?;
        let prose = fields(source, "that are prose", &inherited.prose, self.prose)?;
        if let Some(zero) = self.identical_calls.as_ref().filter(|it| *it.get_ref() == 0) {
            let message = "`identical_calls` must be at least 1; to bar a tool, deny it";
            return Err(source.invalid(zero.span(), message));
        }
        let identical_calls =
            self.identical_calls.map(Spanned::into_inner).or(inherited.identical_calls);
        let ask = Ask {
            approver: name(self.approver)?.or_else(|| inherited.ask.approver.clone()),
            backup: name(self.backup)?.or_else(|| inherited.ask.backup.clone()),
            escalate_after: written.unwrap_or(deadline / 2),
            deadline,
            hold_tokens: self.hold_tokens.unwrap_or(inherited.ask.hold_tokens),
        };
        let valid_for = duration(&self.valid_for)?.unwrap_or(inherited.valid_for);
        Ok((Terms { ask, valid_for, redact, prose, identical_calls }, written))
    }
}

/// Those that a section inherits, and its own.
fn fields(
    source: &Source<'_>,
    purpose: &str,
    inherited: &[String],
    own: Option<Spanned<OneOrMany>>,
) -> Result<Vec<String>> {
    let mut fields = inherited.to_vec();
    for field in own.into_iter().flat_map(items) {
        limits::REDACTED_FIELDS
            .check(&format!("the number of fields {purpose}"), fields.len() + 1)
            .map_err(|problem| source.locate(field.span(), problem))?;
        fields.push(word(source, field)?);
    }
    Ok(fields)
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
