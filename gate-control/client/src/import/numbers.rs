//! Numbers of tokens as spreadsheets format them.

use model::limits::BUDGET_TOKENS;
use model::spending;

/// What the lone comma in `1,234` means in this file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Comma {
    Thousands,
    /// Files from places that write decimal commas do not separate their cells with commas.
    Unknown,
}

const NOT_WHOLE: &str =
    "is not a whole number of tokens; write plain digits (100000), or leave it empty for no limit";

/// `None` is no limit. An error continues a sentence that begins with the cell.
pub(super) fn tokens(cell: &str, comma: Comma) -> Result<Option<u64>, String> {
    let cell = cell.to_ascii_lowercase();
    if matches!(cell.as_str(), "unlimited" | "none") {
        return Ok(None);
    }
    if cell.ends_with(['k', 'm', 'b']) && !cell.contains(',') {
        return spending::tokens("", &cell).map(Some).map_err(|_| NOT_WHOLE.to_owned());
    }
    let number = cell.strip_prefix('+').unwrap_or(&cell);
    let digits = scientific(number).unwrap_or_else(|| digits(number, comma))?;
    let tokens = digits.parse().ok().filter(|&tokens| tokens <= BUDGET_TOKENS.max);
    let over = || format!("is over the limit {} ({})", BUDGET_TOKENS.name, BUDGET_TOKENS.max);
    tokens.map(Some).ok_or_else(over)
}

/// For a number like `1.500000e+06`, which is exact only if it shows every digit.
fn scientific(number: &str) -> Option<Result<String, String>> {
    let (mantissa, exponent) = number.split_once('e')?;
    let (first, rest) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let (digits, exponent) = (format!("{first}{rest}"), exponent.parse().ok()?);
    if first.len() != 1 || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    match rest.split_at_checked(exponent) {
        Some((whole, fraction)) => {
            fraction.bytes().all(|byte| byte == b'0').then(|| Ok(format!("{first}{whole}")))
        }
        None => Some(Err("may have been rounded by a spreadsheet; write every digit".to_owned())),
    }
}

/// The digits of a whole number, without its thousands separators or a fraction of zeros.
fn digits(number: &str, comma: Comma) -> Result<String, String> {
    if let Some(digits) = ungroup(number) {
        let marks = number.replace(|c: char| c.is_ascii_digit(), "");
        if marks == "." || (marks == "," && comma == Comma::Unknown) {
            return Err(format!("could be a decimal; write {digits} if that is what it means"));
        }
        return Ok(digits);
    }
    let whole = number.rfind(['.', ',']).and_then(|at| {
        let (whole, mark, fraction) = (&number[..at], &number[at..=at], &number[at + 1..]);
        // `1000,000` is as likely a slip for a million as a thousand with three decimals.
        let zeros = matches!(fraction, "0" | "00");
        (zeros && !whole.contains(mark)).then_some(whole)
    });
    whole.and_then(ungroup).ok_or_else(|| NOT_WHOLE.to_owned())
}

/// Accepts plain digits, or groups of three with one kind of separator.
fn ungroup(number: &str) -> Option<String> {
    let Some(mark) = number.chars().find(|c| !c.is_ascii_digit()) else {
        return (!number.is_empty()).then(|| number.to_owned());
    };
    let is_separator = mark.is_whitespace() || matches!(mark, ',' | '.' | '_' | '\'' | '’');
    let is_group = |(index, group): (usize, &str)| {
        let lengths = if index == 0 { 1..=3 } else { 3..=3 };
        lengths.contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
    };
    (is_separator && number.split(mark).enumerate().all(is_group)).then(|| number.replace(mark, ""))
}
