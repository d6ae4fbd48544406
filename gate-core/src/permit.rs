//! One admitted request's handle.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Duration;

use event_listener::Listener;
use gate_protocol::{Instant, MAX_REQUEST_ID_BYTES};

use crate::permit_state::{Binding, PermitState};
use crate::shared::Shared;
use crate::ticket::Ticket;
use crate::token_path::{Cell, GateView, PermitAtomics};
use crate::verdict::{Denied, Reason, Verdict};

/// The right of one request to generate, for as long as its checks allow. Only a gate makes one.
///
/// Drop it when the request ends: receipts count it as open until then.
#[derive(Debug)]
pub struct Permit {
    /// The state's binding again, one load nearer. `None` sends every check down the slow path.
    cell: Option<Arc<Cell>>,
    atomics: PermitAtomics,
    shared: Arc<Shared>,
    state: Arc<PermitState>,
}

impl Permit {
    /// May a token be released now? Ignores budgets. Takes no lock, allocates nothing, does no I/O.
    #[inline]
    pub fn check(&self) -> Verdict {
        self.check_at(Instant::now())
    }

    /// Checks, and on `Allow` charges all of `tokens`; otherwise charges nothing.
    ///
    /// `Hold(Refilling)` means that the gate is fetching more tokens, and `Hold(Throttled)` that a
    /// rate is keeping them back: try again, after [`wait`](Self::wait) or at the next step. Like
    /// `check`, it never blocks.
    #[inline]
    pub fn spend(&self, tokens: u64) -> Verdict {
        self.spend_at(Instant::now(), tokens)
    }

    /// Says that the next `tokens` that this permit is charged are a prompt, and the rest output.
    /// Call it before charging each prompt. It only divides reported usage, and charges nothing.
    pub fn set_prompt(&self, tokens: u64) {
        self.state.set_prompt(tokens);
    }

    /// How many tokens of output have been charged to it.
    #[inline]
    pub fn output_tokens(&self) -> u64 {
        self.state.charged()[1]
    }

    /// Names the model of a permit that was admitted or attached without one, unless the grant does
    /// not cover it. Usage then counts under that name, and a pause of that model holds the permit.
    /// One that names several counts under the first, and any model's pause holds it.
    pub fn set_model(&self, model: &str) -> Result<(), Denied> {
        if !self.covers(model) {
            self.enforce(Reason::OutOfScope)?;
        }
        self.state.add_model(model);
        // SeqCst: see `PermitState::is_cut_by_narrowing`.
        fence(SeqCst);
        if self.covers(model) {
            return Ok(());
        }
        self.state.leave_scope();
        self.enforce(Reason::OutOfScope).inspect_err(|it| _ = self.atomics.end(it.reason()))
    }

    /// For a refusal that the server has found for itself, such as of a route that no grant opens.
    /// It is that refusal, unless the gate [observes](crate::Gate::is_observing): it then counts it.
    pub fn enforce(&self, reason: Reason) -> Result<(), Denied> {
        if !self.shared.atomics.observes() {
            return Err(reason.into());
        }
        // Without a grant there is no scope, and the request has been counted already.
        if self.bound_cell().is_some() {
            self.state.note_objection(reason);
        }
        Ok(())
    }

    /// Gives other names under which a pause holds the permit, such as an adapter's base model.
    /// Only the first call counts.
    pub fn set_aliases(&self, names: impl IntoIterator<Item = impl Into<String>>) {
        _ = self.state.aliases.set(names.into_iter().map(Into::into).collect());
    }

    /// Gives the engine's own id for the request, by which a receipt names it. Only the first call
    /// counts, and only the id's first 128 bytes.
    pub fn set_request_id(&self, id: &str) {
        let end = (0..=MAX_REQUEST_ID_BYTES.min(id.len())).rfind(|end| id.is_char_boundary(*end));
        _ = self.state.request_id.set(id[..end.unwrap_or(0)].to_owned());
    }

    /// The refusal for a reason that this permit was given. It also says when a budget resets.
    pub fn denied(&self, reason: Reason) -> Denied {
        let resets_at = self.state.resets_at().filter(|_| reason == Reason::Exhausted);
        resets_at.map_or(reason.into(), Denied::exhausted_until)
    }

    /// Blocks until `Allow` or a final `Deny`, or returns the current verdict after `timeout`.
    /// After a held `spend` it also waits for the refill; it charges nothing, so spend again.
    pub fn wait(&self, timeout: Duration) -> Verdict {
        let deadline = Instant::now() + timeout;
        let mut listener = None;
        loop {
            let verdict = self.next_spend_verdict();
            let left = deadline.since(Instant::now());
            if ends_wait(verdict) || left.is_zero() {
                return verdict;
            }
            // Listen, look again, and only then sleep, so that no change falls in between.
            match listener.take() {
                None => listener = Some(self.shared.changed.listen()),
                Some(listener) => _ = listener.wait_timeout(left),
            }
        }
    }

    /// [`wait`](Self::wait) without a time-out, for any async runtime.
    pub async fn ready(&self) -> Verdict {
        self.until(|| self.next_spend_verdict(), ends_wait).await
    }

    /// Resolves at the first `Deny`, `stale` included, so that a request idle in a queue ends too.
    pub async fn stopped(&self) -> Verdict {
        self.until(|| self.check_with_exhaustion(), |verdict| matches!(verdict, Verdict::Deny(_)))
            .await
    }

    /// Resolves at the first `Hold` or `Deny`.
    pub async fn interrupted(&self) -> Verdict {
        self.until(|| self.check_with_exhaustion(), |verdict| !verdict.is_allowed()).await
    }

    /// Whether the request must end after `verdict`, which a check, a spend, a wait or a batch gave
    /// for this permit: it is final, or it is `stale` and the outage grace has run out. After any
    /// other refusal, keep the request and ask again. Takes no lock, and allocates nothing.
    #[must_use]
    pub fn must_end(&self, verdict: Verdict) -> bool {
        match verdict {
            Verdict::Deny(Reason::Stale) => self.grace_remaining() == Some(Duration::ZERO),
            _ => verdict.is_final(),
        }
    }

    /// While the gate is stale, what is left of its outage grace. No wake-up marks its end, so wait
    /// no longer than this before asking [`must_end`](Self::must_end) again.
    pub fn grace_remaining(&self) -> Option<Duration> {
        self.shared.grace_remaining(Instant::now())
    }

    /// Whether the grant's scope includes `model`. False while the gate is behind the ticket.
    pub fn covers(&self, model: &str) -> bool {
        self.bound_cell().is_some_and(|cell| cell.covers(model))
    }

    /// The id of the grant's root, which is the same on every gate. Salt caches with it, so that
    /// one tree cannot tell by timing what another has sent.
    ///
    /// An attached permit gives its grant's own id while it holds as `syncing`, or if its ticket
    /// was refused. No other tree has that id, so it can cost a cache hit but shares nothing.
    pub fn tree(&self) -> u64 {
        let root = self.bound_cell().and_then(|cell| cell.ancestors().last());
        root.map_or(self.grant_id(), |root| root.id)
    }

    /// The grant's id, which the API shows in hexadecimal.
    pub fn grant_id(&self) -> u64 {
        self.state.ticket.grant
    }

    /// Names this grant for another process of the same engine, which is then trusted to charge it.
    pub fn ticket(&self) -> Ticket {
        self.state.mark_counted();
        self.state.ticket
    }

    /// Whether a budget binds the grant now, though no token has been charged to this permit and
    /// its [`ticket`](Self::ticket) has not been taken. Output released meanwhile is uncounted.
    pub fn needs_charge(&self) -> bool {
        !self.state.is_counted()
            && self.bound_cell().is_none_or(|cell| cell.balance.is_metered())
            && !self.shared.atomics.observes()
    }

    /// Ends the permit, as dropping it does. Later checks deny, as `closed`.
    pub fn close(&self) {
        self.end_as_closed();
        self.shared.wake_waiters();
    }

    pub(crate) fn new(
        shared: &Arc<Shared>,
        ticket: Ticket,
        binding: Option<Binding>,
        model: Option<&str>,
    ) -> Self {
        let state = PermitState::new(ticket, model);
        let cell = binding.clone().and_then(Result::ok);
        // An observer's permit may leave its scope unrefused, so it never takes the fast path.
        let covered_at =
            binding.and_then(|it| state.bind(it)).filter(|_| !shared.atomics.observes());
        Self {
            cell: covered_at.and(cell),
            atomics: PermitAtomics::new(ticket.generation, covered_at.unwrap_or(0)),
            shared: Arc::clone(shared),
            state: Arc::new(state),
        }
    }

    pub(crate) fn note_objection(&self, reason: Reason) {
        self.state.note_objection(reason);
    }

    pub(crate) fn run_any_model(&self) {
        self.state.run_any_model();
    }

    /// Makes the permit known to the link, which counts it and keeps its slice filled.
    pub(crate) fn register(&self) {
        self.shared.new_permits.push(Arc::clone(&self.state));
        if self.state.binding.get().is_none() || self.metered_cell().is_some() {
            self.shared.link_waker.wake();
        }
    }

    #[inline]
    pub(crate) fn belongs_to(&self, shared: &Arc<Shared>) -> bool {
        Arc::ptr_eq(&self.shared, shared)
    }

    #[inline]
    pub(crate) fn atomics(&self) -> &PermitAtomics {
        &self.atomics
    }

    #[inline]
    pub(crate) fn check_at(&self, now: Instant) -> Verdict {
        self.shared.atomics.view(now, |view| self.check_with_view(view))
    }

    #[inline]
    pub(crate) fn spend_at(&self, now: Instant, tokens: u64) -> Verdict {
        match self.check_at(now) {
            Verdict::Allow => self.charge(tokens, now),
            refusal => refusal,
        }
    }

    /// `view` must be of this permit's own gate.
    #[inline]
    pub(crate) fn check_with_view(&self, view: GateView) -> Verdict {
        let cell = self.cell.as_deref().filter(|_| !self.shared.is_forked());
        self.atomics.check(view, cell, |view| self.check_slow(view))
    }

    #[cold]
    fn check_slow(&self, view: GateView) -> Verdict {
        if view.observes() {
            self.observe(view)
        } else if self.shared.is_forked() {
            self.atomics.end(Reason::Forked)
        } else {
            self.atomics.verdict(self.refusal(view))
        }
    }

    fn refusal(&self, view: GateView) -> Option<Reason> {
        let cell = match self.state.binding.get() {
            Some(Err(reason)) => return Some(*reason),
            _ => self.bound_cell(),
        };
        let of_grant = self.atomics.refusal(view, cell);
        let of_scope = cell.and_then(|cell| self.state.scope_refusal(cell));
        let is_paused = || self.shared.paused_models.holds(view, self.state.model_names());
        // The first that is final, or else the first.
        let most_severe =
            [of_grant, of_scope].into_iter().flatten().min_by_key(|it| !it.is_final());
        most_severe.or_else(|| is_paused().then_some(Reason::Paused))
    }

    /// Only the host's own closing of the permit or the gate is refused.
    fn observe(&self, view: GateView) -> Verdict {
        if self.state.is_closed() || view.gate_refusal() == Some(Reason::Closed) {
            return self.atomics.end(Reason::Closed);
        }
        // One with no grant was counted as it began. These two holds only precede an answer.
        let is_counted = |it: &Reason| !matches!(it, Reason::Stopping | Reason::Syncing);
        if !matches!(self.state.binding.get(), Some(Err(_)))
            && let Some(reason) = self.refusal(view).filter(is_counted)
        {
            self.state.note_objection(reason);
        }
        Verdict::Allow
    }

    /// Call only on `Allow`.
    #[inline]
    pub(crate) fn charge(&self, tokens: u64, now: Instant) -> Verdict {
        let Some(cell) = self.bound_cell() else { return self.charge_unbound(tokens) };
        if self.state.is_exhausted() {
            self.atomics.end(Reason::Exhausted)
        } else if self.state.refill.spend(&cell.balance, tokens, now.as_nanos()) {
            if tokens > 0 {
                self.state.count_charge(tokens);
            }
            if cell.low_level.is_crossed_by(&cell.balance) {
                self.shared.attention.raise(cell.id);
            }
            Verdict::Allow
        } else {
            self.shared.attention.raise(cell.id);
            self.cannot_charge(self.state.refill.reason())
        }
    }

    /// An observer does not wait for its ticket's revision, so the link adds these to the account later.
    #[cold]
    fn charge_unbound(&self, tokens: u64) -> Verdict {
        let verdict = self.cannot_charge(Reason::Internal);
        if verdict.is_allowed() {
            self.state.count_unbound_charge(tokens);
        }
        verdict
    }

    /// An observer gets here with an unknown key, or in the instant before it begins to enforce.
    #[cold]
    fn cannot_charge(&self, reason: Reason) -> Verdict {
        if self.shared.atomics.observes() {
            self.state.refill.withdraw();
            return Verdict::Allow;
        }
        // The check that allowed may have been its last as an observer.
        let of_ticket = self.state.binding.get().and_then(|it| it.as_ref().err().copied());
        self.atomics.verdict(of_ticket.or(Some(reason)))
    }

    /// The grant's cell, once the gate has reached the ticket and accepted it.
    #[inline]
    fn bound_cell(&self) -> Option<&Cell> {
        self.state.binding.get()?.as_deref().ok()
    }

    fn metered_cell(&self) -> Option<&Cell> {
        self.bound_cell().filter(|cell| cell.balance.is_metered())
    }

    /// The verdict that repeating the last spend would get, without charging it.
    pub(crate) fn next_spend_verdict(&self) -> Verdict {
        match self.check_with_exhaustion() {
            Verdict::Allow if self.state.refill.is_unmet() && self.metered_cell().is_some() => {
                self.shared.link_waker.wake();
                Verdict::Hold(self.state.refill.reason())
            }
            verdict => verdict,
        }
    }

    /// A check that also takes in a refused refill, for which no later wake-up would come.
    fn check_with_exhaustion(&self) -> Verdict {
        match self.check() {
            Verdict::Allow if self.state.is_exhausted() => self.atomics.end(Reason::Exhausted),
            verdict => verdict,
        }
    }

    async fn until(
        &self,
        verdict_now: impl Fn() -> Verdict,
        done: impl Fn(Verdict) -> bool,
    ) -> Verdict {
        let mut listener = None;
        loop {
            let verdict = verdict_now();
            if done(verdict) {
                return verdict;
            }
            match listener.take() {
                None => listener = Some(self.shared.changed.listen()),
                Some(listener) => listener.await,
            }
        }
    }

    fn end_as_closed(&self) {
        self.state.mark_closed(self.atomics.end(Reason::Closed));
        if let Some(cell) = self.metered_cell() {
            self.shared.attention.raise(cell.id);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.end_as_closed();
        self.state.mark_dropped();
    }
}

fn ends_wait(verdict: Verdict) -> bool {
    verdict.is_allowed() || verdict.is_final()
}
