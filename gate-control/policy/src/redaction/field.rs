//! A field of `redact`, and the names that count as spellings of it.

/// What the two halves of a name-value pair are called.
pub(super) const NAME_LABELS: &[&str] = &["name", "key", "header", "field", "k"];
pub(super) const VALUE_LABELS: &[&str] = &["value", "values", "val", "v"];
/// What has a name and a value, as in `{"header_name": …, "value": …}`.
const PAIR_KINDS: &[&str] =
    &["env", "field", "header", "key", "param", "parameter", "secret", "var", "variable"];

/// More than any spelling of a field has. It bounds the work on one name.
const LONGEST_SPELLING: usize = 256;

/// The examples are for `Card.security_code`.
pub(super) struct Field {
    /// `.card.securitycode`
    path: String,
    /// `cardsecuritycode`
    whole: String,
    /// `card`
    parent: Option<String>,
    /// `securitycode`
    last: String,
    has_several_words: bool,
}

impl Field {
    pub(super) fn new(field: &str) -> Self {
        let folded = String::from_iter(fold(field));
        let mut segments = folded.rsplit('.').map(str::to_owned);
        let mut pairs = field.chars().zip(field.chars().skip(1));
        Self {
            path: format!(".{folded}"),
            whole: folded.replace('.', ""),
            last: segments.next().unwrap_or_default(),
            parent: segments.next(),
            has_several_words: pairs.any(|(before, first)| starts_a_word(before, first)),
        }
    }

    /// Whether it names `key`, with which the folded `path` ends. Headers and variables take
    /// prefixes, as in `Proxy-Authorization` and `DB_PASSWORD`, but `file_name` is not `name`.
    pub(super) fn is_key(&self, path: &str, key: &str) -> bool {
        let is_variable = || !key.contains(|c: char| c.is_lowercase() || c.is_whitespace());
        let takes_a_prefix = || self.has_several_words || key.contains('-') || is_variable();
        path.ends_with(&self.path) || (ends_with_words(key, &self.whole) && takes_a_prefix())
    }

    /// Whether `text` ends with it or, inside its parent, with its last segment.
    pub(super) fn ends(&self, text: &str, is_inside_parent: bool) -> bool {
        ends_with_words(text, if is_inside_parent { &self.last } else { &self.whole })
    }

    pub(super) fn is_inside(&self, path: &str) -> bool {
        let above = self.parent.as_ref().and_then(|parent| path.strip_suffix(parent));
        above.is_some_and(|above| above.ends_with('.'))
    }

    pub(super) fn parent_ends(&self, text: &str) -> bool {
        self.parent.as_ref().is_some_and(|parent| ends_with_words(text, parent))
    }
}

/// A name without its letter case and the marks between its words.
pub(super) fn fold(name: &str) -> impl Iterator<Item = char> {
    let letters = name.chars().filter(|c| !matches!(c, '_' | '-' | ' '));
    // Greek has two small sigmas.
    letters.flat_map(char::to_lowercase).map(|c| if c == 'ς' { 'σ' } else { c })
}

pub(super) fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

pub(super) fn ends_with_label(name: &str, labels: &[&str]) -> bool {
    labels.iter().any(|label| ends_with_words(name, label))
}

/// `ParameterKey` goes with `ParameterValue`, but `recipient_name` does not go with `value`.
pub(super) fn are_a_pair(name_key: &str, value_key: &str) -> bool {
    let stem = |key, labels: &[&str]| {
        let label = labels.iter().find(|label| ends_with_words(key, label))?;
        Some(String::from_iter(fold(key)).strip_suffix(label)?.to_owned())
    };
    let is_general = |stem: &str| stem.is_empty() || PAIR_KINDS.contains(&stem);
    let stems =
        stem(value_key, VALUE_LABELS).and_then(|it| Some((stem(name_key, NAME_LABELS)?, it)));
    stems.is_some_and(|(name, value)| name == value || (is_general(&name) && is_general(&value)))
}

/// Whether the last whole words of `text` fold to `letters`.
fn ends_with_words(text: &str, letters: &str) -> bool {
    let mut wanted = letters.chars().rev().peekable();
    let mut chars = text.chars().rev().take(LONGEST_SPELLING);
    let mut second = None;
    while let Some(first) = chars.next() {
        if matches!(first, '_' | '-' | '.' | ' ' | '[') {
            continue;
        }
        if wanted.next() != first.to_lowercase().next() {
            return false;
        }
        if wanted.peek().is_none() {
            // As in `XAPIKey`, and `PGPASSWORD`, whose words nothing marks.
            let is_among_capitals = first.is_uppercase() && second.is_some();
            return chars.next().is_none_or(|it| starts_a_word(it, first) || is_among_capitals);
        }
        second = Some(first);
    }
    false
}

fn starts_a_word(before: char, first: char) -> bool {
    !before.is_alphanumeric() || (first.is_uppercase() && !before.is_uppercase())
}
