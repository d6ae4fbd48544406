//! The report of usage, as a table and as CSV.

use model::api::{UsageReport, UsageTotal};

use super::layout::{number, paragraphs, table, time};
use super::text;

pub(crate) fn usage(report: &UsageReport) -> String {
    let span = format!("From {} until {}.", time(report.since), time(report.until));
    if report.rows.is_empty() {
        return format!("{span} Nothing was spent.");
    }
    let counts = |it: &UsageTotal| [it.tokens, it.prompt_tokens, it.output_tokens];
    let line = |key: &str, [all, prompt, output]: [u64; 3]| {
        [key.to_owned(), number(all), number(prompt), number(output)]
    };
    let sum =
        |kind: usize| report.rows.iter().map(|it| counts(it)[kind]).fold(0, u64::saturating_add);
    let rows = report.rows.iter().map(|it| {
        let start = it.start.map(|start| time(start) + "  ").unwrap_or_default();
        line(&(start + if it.key.is_empty() { "(none)" } else { &it.key }), counts(it))
    });
    let rows = rows.chain([line("(all)", [0, 1, 2].map(sum))]);
    paragraphs([
        Some(span),
        Some(table([&report.by.to_uppercase(), "TOKENS", "PROMPT", "OUTPUT"], rows)),
    ])
}

/// It has no final newline.
pub(crate) fn usage_csv(report: &UsageReport) -> csv::Result<String> {
    let mut bytes = Vec::new();
    let mut writer =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(&mut bytes);
    let has_periods = report.rows.iter().any(|row| row.start.is_some());
    let header = ["key", "tokens", "prompt_tokens", "output_tokens"];
    writer.write_record(header.into_iter().chain(has_periods.then_some("start")))?;
    for UsageTotal { key, start, tokens, prompt_tokens, output_tokens } in &report.rows {
        writer.serialize((
            cell(key),
            tokens,
            prompt_tokens,
            output_tokens,
            Vec::from_iter(start.map(time)),
        ))?;
    }
    writer.flush()?;
    drop(writer);
    Ok(String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned())
}

/// A spreadsheet would run a cell that begins like a formula. One that splits cells at semicolons
/// can begin one there, whatever the quotes say.
fn cell(key: &str) -> String {
    let harmless =
        |part: &str| match part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']) {
            true => format!("'{part}"),
            false => part.to_owned(),
        };
    Vec::from_iter(text(key).split(';').map(harmless)).join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_is_a_formula_or_steers_a_terminal() {
        let row = |key: &str| UsageTotal {
            key: key.into(),
            start: None,
            tokens: 3,
            prompt_tokens: 1,
            output_tokens: 2,
        };
        let rows = ["=1+1", " @x", "a;-b", "c,\"d\"\n\u{1b}", ""].map(row).into();
        let (since, until) = Default::default();
        let csv = usage_csv(&UsageReport { since, until, by: "owner".into(), rows }).unwrap();
        let expected = r#""key","tokens","prompt_tokens","output_tokens"
"'=1+1",3,1,2
"' @x",3,1,2
"a;'-b",3,1,2
"c,""d""\n\u{1b}",3,1,2
"",3,1,2"#;
        assert_eq!(csv, expected);
    }
}
