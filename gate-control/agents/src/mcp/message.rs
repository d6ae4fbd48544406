//! A JSON-RPC message as it was written. Only the parts that are asked for are parsed, so that the
//! rest passes through to the last digit and escape.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Debug)]
pub(super) struct Message(pub(super) Box<RawValue>);

impl Message {
    /// Null if there is no such part, or it cannot be read.
    pub(super) fn at(&self, path: &[&str]) -> Value {
        let part = self.part(path).and_then(|it| serde_json::from_str(it.get()).ok());
        part.unwrap_or_default()
    }

    pub(super) fn has(&self, path: &[&str]) -> bool {
        self.part(path).is_some()
    }

    pub(super) fn with_id(self, id: &Value) -> Self {
        let renamed = || {
            let (id, mut fields) = (to_raw_value(id).ok()?, fields_of(&self.0)?);
            fields.insert("id".to_owned(), &id);
            to_raw_value(&fields).ok()
        };
        renamed().map_or(self, Self)
    }

    fn part(&self, path: &[&str]) -> Option<&RawValue> {
        path.iter().try_fold(&*self.0, |part, name| fields_of(part)?.remove(*name))
    }
}

impl From<Value> for Message {
    fn from(value: Value) -> Self {
        Self(to_raw_value(&value).unwrap_or_default())
    }
}

fn fields_of(object: &RawValue) -> Option<Fields<'_>> {
    serde_json::from_str(object.get()).ok()
}
