//! The body of `POST /v1/imports`, read a row at a time so that each limit applies before what it
//! limits is held.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use model::api::{ImportRow, Problem};
use model::import_size::ImportSize;
use model::json;
use model::limits::IMPORT_ROW_BYTES;
use model::problem::Code;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

const SHAPE: &str = r#"{"rows": […]} and nothing else"#;

/// The rows of an [`Import`](model::api::Import).
pub(super) fn parse(body: &[u8]) -> Result<Vec<ImportRow>, Problem> {
    let room = Cell::new(IMPORT_ROW_BYTES.count());
    let mut rows =
        Rows { room: &room, rows: Vec::new(), size: ImportSize::default(), refusal: None };
    let mut parser = serde_json::Deserializer::from_reader(Rationed { rest: body, room: &room });
    match parser.deserialize_map(Body(&mut rows)).and_then(|()| parser.end()) {
        Ok(()) if rows.rows.is_empty() => Err(Code::Invalid.because("the import has no rows")),
        Ok(()) => Ok(rows.rows),
        Err(_) if let Some(refusal) = rows.refusal.take() => Err(refusal),
        Err(error) if error.is_io() => Err(IMPORT_ROW_BYTES.exceeded(&rows.next_item())),
        Err(error) => {
            Err(Code::Invalid.because(format!("the body is not what this route takes: {error}")))
        }
    }
}

/// Fails once it has used up its room, which each row renews. So the parser never holds more than a
/// row, whatever the body's shape.
struct Rationed<'a> {
    rest: &'a [u8],
    room: &'a Cell<usize>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest.read(buffer)?;
        self.room.set(self.room.get().checked_sub(count).ok_or(io::ErrorKind::FileTooLarge)?);
        Ok(count)
    }
}

struct Body<'a, 'r>(&'a mut Rows<'r>);

impl<'de> Visitor<'de> for Body<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(SHAPE)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        if entries.next_key::<String>()?.is_some_and(|key| key == "rows") {
            entries.next_value_seed(self.0)?;
            if entries.next_key::<String>()?.is_none() {
                return Ok(());
            }
        }
        Err(Error::custom(format!("expected {SHAPE}")))
    }
}

struct Rows<'a> {
    room: &'a Cell<usize>,
    rows: Vec<ImportRow>,
    size: ImportSize,
    /// The parser's errors are only text, which would lose the code.
    refusal: Option<Problem>,
}

impl Rows<'_> {
    fn push(&mut self, text: &str) -> Result<(), Problem> {
        let row = json::parse(text.as_bytes()).map_err(|error| {
            Code::Invalid
                .because(format!("{} is not what this route takes: {error}", self.next_item()))
        })?;
        self.size.add(&row, text.len())?;
        self.rows.push(row);
        self.room.set(IMPORT_ROW_BYTES.count());
        Ok(())
    }

    fn next_item(&self) -> String {
        format!("item {} of `rows`", self.rows.len() + 1)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Rows<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Box<RawValue>>()? {
            if let Err(refusal) = self.push(item.get()) {
                return Err(Error::custom(self.refusal.insert(refusal)));
            }
        }
        Ok(())
    }
}
