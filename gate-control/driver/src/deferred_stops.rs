//! Stops that a failing store could not take. They are stored before the first lease after it
//! recovers, so that gates go on denying and never miss one.

use std::collections::HashSet;

use ledger::{Digest, Ledger, Permission, Request};
use model::limits;

#[derive(Debug, Default)]
pub(super) struct DeferredStops {
    pub(super) requests: Vec<Request>,
    /// Who may add one while there is no ledger to ask. It authorizes each again when it is back.
    operators: HashSet<Digest>,
}

impl DeferredStops {
    /// `requests` were accepted in the step that failed.
    pub(super) fn new(requests: Vec<Request>, ledger: &Ledger) -> Self {
        let may_operate = |digest: &Digest| ledger.authorize(digest, Permission::Operate).is_ok();
        let operators = ledger.tokens().map(|token| token.digest).filter(may_operate).collect();
        Self { requests, operators }
    }

    /// Returns whether the write was kept.
    pub(super) fn offer(&mut self, request: Request) -> bool {
        let is_kept = request.command.is_stop()
            && self.operators.contains(&request.credential)
            && self.requests.len() < limits::WAITING_WRITES.count();
        if is_kept {
            self.requests.push(request);
        }
        is_kept
    }
}
