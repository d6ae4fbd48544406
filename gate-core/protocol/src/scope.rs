//! Lists of models. An empty one stands for all.

use crate::NO_MODEL;

/// Those that both allow, in the order of the first.
pub fn common_models(one: &[String], other: &[String]) -> Vec<String> {
    if one.is_empty() || other.is_empty() {
        return [one, other].concat();
    }
    let common = Vec::from_iter(one.iter().filter(|model| other.contains(model)).cloned());
    if common.is_empty() { vec![NO_MODEL.to_owned()] } else { common }
}
