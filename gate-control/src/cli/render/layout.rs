//! Tables, fields and figures. Every cell is escaped here, so callers pass text as it came.

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use jiff::Timestamp;

use super::text;

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns([header.map(str::to_owned)].into_iter().chain(rows))
}

/// Names and values, leaving out those that have none.
pub(super) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    columns(fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))
}

fn columns<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).add_rows(rows.map(|row| row.map(|cell| text(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Escaped blocks, with an empty line between each two.
pub(super) fn paragraphs(blocks: impl IntoIterator<Item = Option<String>>) -> String {
    blocks.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

pub(super) fn or_dash(value: Option<String>) -> String {
    value.unwrap_or_else(|| "-".to_owned())
}

/// With commas between thousands.
pub(super) fn number(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", self::number(thousands), number % 1000),
    }
}

/// For nouns whose plural adds an s.
pub(crate) fn count(amount: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(amount), if amount == 1 { "" } else { "s" })
}

pub(super) fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub(super) fn micros(micros: u64) -> String {
    match micros {
        ..1_000 => format!("{micros} µs"),
        1_000..1_000_000 => format!("{:.1} ms", micros as f64 / 1e3),
        _ => format!("{:.2} s", micros as f64 / 1e6),
    }
}
