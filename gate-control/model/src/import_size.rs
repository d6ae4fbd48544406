//! What an import's rows count against its limits, in a file or in a request.

use crate::api::ImportRow;
use crate::limits::{IMPORT_BYTES, IMPORT_ITEMS, IMPORT_ROWS};
use crate::problem::Problem;
use crate::text;

#[derive(Debug, Default)]
pub struct ImportSize {
    rows: usize,
    items: usize,
    json_bytes: usize,
}

impl ImportSize {
    /// Counts one more row, which takes `json_bytes` in a request.
    pub fn add(
        &mut self,
        ImportRow { row, grant, .. }: &ImportRow,
        json_bytes: usize,
    ) -> Result<(), Problem> {
        self.rows += 1;
        self.items += grant.models.len() + grant.labels.len();
        self.json_bytes += json_bytes;
        IMPORT_ROWS.check("the number of rows", self.rows)?;
        (text::models(&grant.models).and(text::labels(&grant.labels)))
            .map_err(|problem| problem.in_row(*row))?;
        IMPORT_ITEMS.check("the number of models and labels in all rows", self.items)?;
        IMPORT_BYTES.check("the import, as a request,", self.json_bytes)
    }
}
