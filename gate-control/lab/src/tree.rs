//! Large trees of grants, made in one import.

use std::io;

use client::Client;
use model::api::{Import, ImportRow, Labels, NewGrant, Selection};

/// Leaves under each child of the root.
const BRANCH: usize = 1000;
const LABEL: &str = "tree";

/// How many leaves a tree of that many grants has, beside its root and its branches.
pub fn leaves_in(grants: usize) -> usize {
    let below_root = grants.saturating_sub(1);
    below_root - below_root.div_ceil(BRANCH + 1)
}

/// Creates `root` with that many leaves, each like `leaf`, and returns the leaves' keys.
pub fn import(
    client: &Client,
    root: &str,
    leaves: usize,
    leaf: &NewGrant,
) -> io::Result<Vec<String>> {
    let named = |name| NewGrant { name, ..NewGrant::default() };
    let mut grants = vec![NewGrant { owner: Some("lab".to_owned()), ..named(root.to_owned()) }];
    grants.extend((0..leaves.div_ceil(BRANCH)).map(|branch| named(format!("{root}/{branch}"))));
    let first_leaf = grants.len();
    grants.extend((0..leaves).map(|number| NewGrant {
        name: format!("{root}/{}/{number}", number / BRANCH),
        labels: labels(root),
        ..leaf.clone()
    }));
    let rows = (1..)
        .zip(grants)
        .map(|(row, grant)| ImportRow { row, grant, remove: Vec::new() })
        .collect();
    let imported = client.import(&Import { rows }).map_err(io::Error::other)?.grants;
    Ok(imported.into_iter().skip(first_leaf).filter_map(|grant| grant.key).collect())
}

/// Matches each leaf and nothing above one, so that a write by it has to edit them all.
pub fn all_leaves(root: &str) -> Selection {
    Selection { labels: labels(root), ..Selection::default() }
}

fn labels(root: &str) -> Labels {
    Labels::from([(LABEL.to_owned(), root.to_owned())])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaves_branches_and_root_add_up_to_the_size() {
        for grants in [3, 1002, 25_000, 250_000] {
            let leaves = leaves_in(grants);
            assert_eq!(1 + leaves.div_ceil(BRANCH) + leaves, grants);
        }
    }
}
