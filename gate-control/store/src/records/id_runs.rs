//! A list of grants as `[first, count]` for each run of consecutive ids, since ids are issued in runs.

use model::ids::GrantId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The count is small, so that a damaged record cannot ask for all of memory.
type Run = (GrantId, u16);

pub(super) fn serialize<S: Serializer>(ids: &[GrantId], to: S) -> Result<S::Ok, S::Error> {
    let mut runs = Vec::<Run>::new();
    for &id in ids {
        match runs.last_mut() {
            Some((first, count)) if *count < u16::MAX && nth(*first, *count) == id => *count += 1,
            _ => runs.push((id, 1)),
        }
    }
    runs.serialize(to)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<GrantId>, D::Error> {
    let runs = Vec::<Run>::deserialize(from)?.into_iter();
    Ok(runs.flat_map(|(first, count)| (0..count).map(move |index| nth(first, index))).collect())
}

fn nth(first: GrantId, index: u16) -> GrantId {
    GrantId(first.0.wrapping_add(index.into()))
}
