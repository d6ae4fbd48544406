//! CSV. Rows are numbered as a spreadsheet shows them: empty ones count, and a wrapped one is one.

use std::io::Read;

use csv::{ByteRecord, ReaderBuilder, StringRecord};
use model::api::{ImportRow, Problem};
use model::limits::IMPORT_ROW_BYTES;

use super::columns::{Column, trim};
use super::numbers::Comma;
use super::{Rows, in_row, invalid, quote};

/// Of those that fit equally well, the last is taken.
pub(super) const DELIMITERS: [u8; 4] = [b'|', b'\t', b';', b','];
/// How many rows with text may come before the header.
const TITLE_ROWS: usize = 20;

pub(super) struct Record<'a> {
    pub row: u64,
    pub cells: StringRecord,
    source: &'a str,
}

struct Header {
    row: u64,
    /// `None` is a column without a heading, which must stay empty.
    columns: Vec<Option<Column>>,
}

pub(super) fn parse(text: &str, rows: &mut Rows) -> Result<(), Problem> {
    let (delimiter, header) = find_header(text)?;
    let comma = if delimiter == b',' { Comma::Thousands } else { Comma::Unknown };
    for record in records(text, delimiter) {
        let record = record?;
        if record.row < header.row && !header.is_title(&record) {
            let message =
                format!("it is above the header, in row {}; move or delete it", header.row);
            return Err(in_row(record.row, message));
        }
        // Files that were joined repeat their header.
        if record.row > header.row && !header.is_repeated_by(&record) {
            let grant = header.read(&record, comma).map_err(|fault| in_row(record.row, fault))?;
            rows.push(grant)?;
        }
    }
    Ok(())
}

/// The delimiter and the early row that, together, name the most columns.
fn find_header(text: &str) -> Result<(u8, Header), Problem> {
    let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
        early_records(text, delimiter).map(move |record| (delimiter, record))
    });
    let known = |record: &Record| record.cells.iter().filter_map(Column::named).count();
    let (delimiter, record) = candidates
        .filter(|(_, record)| known(record) > 0)
        .max_by_key(|(_, record)| (known(record), std::cmp::Reverse(record.row)))
        .ok_or_else(|| {
            no_header(
                text,
                "the file has no header; save it as CSV in UTF-8, with a first row that names \
                 its columns (name,owner,budget), or as JSON Lines with nothing but objects",
            )
        })?;
    let mut columns = Vec::new();
    for heading in &record.cells {
        let column = (!trim(heading).is_empty()).then(|| Column::next(heading, &columns));
        columns.push(column.transpose().map_err(|fault| in_row(record.row, fault))?);
    }
    if !columns.contains(&Some(Column::Name)) {
        return Err(in_row(record.row, "the header has no column \"name\"; add it"));
    }
    Ok((delimiter, Header { row: record.row, columns }))
}

/// Those that could be the header.
pub(super) fn early_records(text: &str, delimiter: u8) -> impl Iterator<Item = Record<'_>> {
    records(text, delimiter).take(TITLE_ROWS + 1).map_while(Result::ok)
}

/// The refusal of a file that has none, unless an early row was too long to be read.
pub(super) fn no_header(text: &str, message: &str) -> Problem {
    let too_long = records(text, b',').take(TITLE_ROWS + 1).find_map(Result::err);
    too_long.unwrap_or_else(|| invalid(message))
}

/// The records that have any text. Nothing after an error may be used.
pub(super) fn records(
    text: &str,
    delimiter: u8,
) -> impl Iterator<Item = Result<Record<'_>, Problem>> {
    let mut reader = (ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true))
        .from_reader(text.as_bytes().take(0));
    let (mut row, mut start) = (0, 0);
    let records = std::iter::from_fn(move || {
        // The reader passes over empty lines without counting them.
        let empty_lines = text[start..].bytes().take_while(|&byte| byte == b'\n').count();
        (row, start) = (row + 1 + empty_lines as u64, start + empty_lines);
        // It holds a whole record, so it is given little more than the limit.
        reader.get_mut().set_limit(empty_lines as u64 + IMPORT_ROW_BYTES.max + 1);
        let mut cells = ByteRecord::new();
        // A flexible reader of bytes in memory has no way to fail.
        reader.read_byte_record(&mut cells).ok().filter(|&more| more)?;
        let end = usize::try_from(reader.position().byte()).ok()?;
        let what = "its length, up to the next line break outside quotes,";
        if let Err(problem) = IMPORT_ROW_BYTES.check(what, end - start) {
            return Some(Err(problem.in_row(row)));
        }
        let source = &text[std::mem::replace(&mut start, end)..end];
        Some(Ok(Record { row, cells: StringRecord::from_byte_record_lossy(cells), source }))
    });
    records.filter(|record| !record.as_ref().is_ok_and(|record| record.filled() == 0))
}

impl Record<'_> {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !trim(cell).is_empty()).count()
    }
}

impl Header {
    /// Whether `record` is a title or a note, and not a grant that sorting has put on top.
    fn is_title(&self, record: &Record) -> bool {
        let name = self.cells(record).find(|(column, _)| *column == Some(Column::Name));
        let name = name.map_or("", |(_, cell)| trim(cell));
        let is_name = !name.is_empty() && !name.contains([' ', ':', '#', '=']);
        !is_name || (record.filled() == 1 && !name.contains('/'))
    }

    fn is_repeated_by(&self, record: &Record) -> bool {
        record.cells.len() == self.columns.len()
            && self.cells(record).all(|(column, cell)| match column {
                Some(_) => column == Column::named(cell),
                None => trim(cell).is_empty(),
            })
    }

    fn read(&self, record: &Record, comma: Comma) -> Result<ImportRow, String> {
        // The reader lets an open quote swallow the rows after it.
        if record.source.trim_end().contains('\n') && record.source.matches('"').count() % 2 == 1 {
            return Err("a quote (\") is never closed; close or delete it".to_owned());
        }
        let mut row = ImportRow { row: record.row, ..ImportRow::default() };
        for (index, (column, cell)) in self.cells(record).enumerate() {
            match column {
                Some(column) => column.fill(&mut row, unquote(cell)?, comma)?,
                None if trim(cell).is_empty() => {}
                None => {
                    return Err(format!(
                        "{} is in column {}, which has no heading; delete it or, if it belongs \
                         to the cell before it, put quotes around both",
                        quote(trim(cell)),
                        index + 1
                    ));
                }
            }
        }
        Ok(row)
    }

    fn cells<'a>(&self, record: &'a Record) -> impl Iterator<Item = (Option<Column>, &'a str)> {
        self.columns.iter().copied().chain(std::iter::repeat(None)).zip(&record.cells)
    }
}

/// After a space, as in `a, "b"`, the reader takes quotes for text and splits between them.
pub(super) fn unquote(cell: &str) -> Result<&str, String> {
    let Some(rest) = trim(cell).strip_prefix('"').filter(|_| !cell.starts_with('"')) else {
        return Ok(cell);
    };
    rest.strip_suffix('"').filter(|inner| !inner.contains('"')).ok_or_else(|| {
        format!("there is a space before the opening quote of {}; delete it", quote(rest))
    })
}
