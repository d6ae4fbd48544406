//! The columns of an import, and what the text of each means.

use model::api::{ImportRow, Problem, Removable};
use model::spending::{self, Period, Rate};

use super::numbers::{self, Comma};
use super::{lists, quote, times};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Column {
    Name,
    Parent,
    Owner,
    Purpose,
    Models,
    Labels,
    Budget,
    Per,
    WarnAt,
    Rate,
    Burst,
    CheckIn,
    Expires,
    Review,
    KeySha256,
    Paused,
}

const HEADINGS: [(&str, Column); 16] = [
    ("name", Column::Name),
    ("parent", Column::Parent),
    ("owner", Column::Owner),
    ("purpose", Column::Purpose),
    ("models", Column::Models),
    ("labels", Column::Labels),
    ("budget", Column::Budget),
    ("per", Column::Per),
    ("warn_at", Column::WarnAt),
    ("rate", Column::Rate),
    ("burst", Column::Burst),
    ("check_in", Column::CheckIn),
    ("expires", Column::Expires),
    ("review", Column::Review),
    ("key_sha256", Column::KeySha256),
    ("paused", Column::Paused),
];

impl Column {
    /// Ignores letter case, spacing and punctuation.
    pub(super) fn named(heading: &str) -> Option<Self> {
        let found = HEADINGS.iter().find(|(known, _)| letters(known).eq(letters(heading)));
        found.map(|&(_, column)| column)
    }

    /// Refuses a heading that is unknown or repeated, since a limit under it would be lost.
    pub(super) fn next(heading: &str, seen: &[Option<Self>]) -> Result<Self, String> {
        let Some(column) = Self::named(heading) else {
            return Err(format!(
                "{} is not a column; rename or delete it. The columns are {}",
                quote(trim(heading)),
                HEADINGS.map(|(heading, _)| heading).join(", ")
            ));
        };
        if seen.contains(&Some(column)) {
            return Err(format!("the column {} appears twice; delete one", quote(trim(heading))));
        }
        Ok(column)
    }

    /// Sets this column of a row from a cell. An empty cell leaves it unset.
    pub(super) fn fill(self, row: &mut ImportRow, cell: &str, comma: Comma) -> Result<(), String> {
        let (grant, cell) = (&mut row.grant, trim(cell));
        if cell.is_empty() {
            return Ok(());
        }
        let about = |column| move |fault| format!("{column} {} {fault}", quote(cell));
        match self {
            Self::Name => grant.name = cell.to_owned(),
            Self::Parent => grant.parent = Some(cell.to_owned()),
            Self::Owner => grant.owner = Some(cell.to_owned()),
            // A cell can wrap, but a purpose is one line.
            Self::Purpose => grant.purpose = Some(cell.replace(['\n', '\t'], " ")),
            Self::Models => grant.models = lists::models(cell)?,
            Self::Labels => grant.labels = lists::labels(cell)?,
            Self::Budget => grant.budget = numbers::tokens(cell, comma).map_err(about("budget"))?,
            Self::Burst => grant.burst = numbers::tokens(cell, comma).map_err(about("burst"))?,
            Self::Per => grant.per = limit(cell, |it| Ok(Period::parse(it)?.to_string()))?,
            Self::Rate => {
                let count =
                    cell.split(|c: char| c == '/' || c.is_alphabetic()).next().map_or("", trim);
                // Only to refuse a count that could be a decimal.
                if count.contains(',') {
                    numbers::tokens(count, comma).map_err(about("rate"))?;
                }
                grant.rate = limit(cell, |it| Ok(Rate::parse(it)?.to_string()))?
            }
            Self::CheckIn => {
                grant.check_in = limit(cell, |it| spending::check_in(it).map(|_| it.to_owned()))?
            }
            Self::WarnAt => grant.warn_at = limit(cell, spending::warn_at)?,
            Self::Expires => {
                grant.expires = times::time(cell).map_err(|it| about("expires")(it.to_string()))?
            }
            Self::Review => {
                grant.review = times::time(cell).map_err(|it| about("review")(it.to_string()))?
            }
            Self::KeySha256 => grant.key_sha256 = Some(digest(cell)?),
            Self::Paused => {
                grant.paused = is_true(cell).map_err(|it| about("paused")(it.to_owned()))?
            }
        }
        self.note_removal(row);
        Ok(())
    }

    /// Call when the row says something in this column, which may be `none`.
    pub(super) fn note_removal(self, ImportRow { grant, remove, .. }: &mut ImportRow) {
        remove.extend(match self {
            Self::Models if grant.models.is_empty() => Some(Removable::Models),
            Self::Budget if grant.budget.is_none() => Some(Removable::Budget),
            Self::Per if grant.per.is_none() => Some(Removable::Per),
            Self::Rate if grant.rate.is_none() => Some(Removable::Rate),
            Self::CheckIn if grant.check_in.is_none() => Some(Removable::CheckIn),
            Self::Expires if grant.expires.is_none() => Some(Removable::Expires),
            Self::Review if grant.review.is_none() => Some(Removable::Review),
            _ => None,
        });
    }
}

fn limit<T>(cell: &str, parse: fn(&str) -> Result<T, Problem>) -> Result<Option<T>, String> {
    let parsed = (!spending::is_off(cell)).then(|| parse(cell)).transpose();
    parsed.map_err(|problem| format!("{} cannot be used: {problem}", quote(cell)))
}

/// Also drops the invisible characters that come with pasted text.
pub(super) fn trim(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{200b}' | '\u{feff}'))
}

/// What is left of a heading without its letter case, spacing and punctuation.
pub(super) fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
}

pub(super) fn is_true(cell: &str) -> Result<bool, &'static str> {
    match cell.to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "0" => Ok(false),
        _ => Err("is neither true nor false"),
    }
}

pub(super) fn digest(cell: &str) -> Result<String, &'static str> {
    if cell.len() == 64 && cell.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(cell.to_ascii_lowercase());
    }
    // The cell is not repeated, since it may be the key itself.
    Err("key_sha256 is not 64 hexadecimal digits; give the key's SHA-256, never the key")
}
