//! Runs streams on threads of their own, and shows and records what they release.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Stdout};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Scope;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use gate_core::Permit;

use crate::engine::{self, End, Request, Token};
use crate::evidence::Trace;
use crate::model::Model;
use crate::screen::Screen;

/// Far more than the demonstration needs; it bounds a stream that nothing stops.
const MAX_TOKENS: usize = 2000;

/// The running streams. Dropping this closes their permits, which ends their threads.
pub struct Streams<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    permits: Vec<&'env Permit>,
    sender: Sender<(&'static str, Event)>,
    events: Receiver<(&'static str, Event)>,
    records: HashMap<&'static str, Record>,
    screen: Screen<Stdout>,
}

/// What has been heard from one stream so far.
#[derive(Debug, Default)]
pub struct Record {
    pub trace: Trace,
    pub text: String,
    /// When a check of its permit first denied.
    pub first_denial: Option<Instant>,
}

enum Event {
    Token(Token),
    Denial(Instant),
    End(Result<End>),
}

impl<'scope, 'env> Streams<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>) -> Self {
        let (sender, events) = mpsc::channel();
        let screen = Screen::new(io::stdout(), io::stdout().is_terminal());
        Self { scope, permits: Vec::new(), sender, events, records: HashMap::new(), screen }
    }

    pub fn start(
        &mut self,
        name: &'static str,
        model: &'env Model,
        permit: &'env Permit,
        prompt: &'static str,
    ) -> Result<()> {
        self.permits.push(permit);

        let sender = self.sender.clone();
        self.scope.spawn(move || {
            let request = Request { prompt, max_tokens: MAX_TOKENS, ignore_end: true };
            let release = |token| Ok(sender.send((name, Event::Token(token)))?);
            let generate = AssertUnwindSafe(|| engine::generate(model, permit, &request, release));
            // The reader waits for every stream's end, so a panic must be reported as one.
            let end = catch_unwind(generate).unwrap_or_else(|_| bail!("the engine panicked"));
            // The watcher below may wake late, or sleep through a brief `stale`.
            if matches!(end, Ok(End::Denied(_))) {
                _ = sender.send((name, Event::Denial(Instant::now())));
            }
            _ = sender.send((name, Event::End(end)));
        });

        // The engine checks only once a token, which would time the model and not the stop.
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let sender = self.sender.clone();
        self.scope.spawn(move || {
            _ = runtime.block_on(permit.stopped());
            _ = sender.send((name, Event::Denial(Instant::now())));
        });
        Ok(())
    }

    /// Shows every stream until the one called `name` satisfies `done`, or ends.
    pub fn show_until(&mut self, name: &'static str, done: impl Fn(&Record) -> bool) -> Result<()> {
        let is_enough = |record: &Record| done(record) || record.trace.end.is_some();
        while !self.records.get(name).is_some_and(is_enough) {
            let (from, event) = self.events.recv()?;
            let record = self.records.entry(from).or_default();
            match event {
                Event::Token(token) => {
                    record.trace.checks.push(token.check_began);
                    record.text += &token.text;
                    self.screen.text(from, &token.text).context("cannot write the output")?;
                }
                Event::Denial(at) => _ = record.first_denial.get_or_insert(at),
                Event::End(end) => record.trace.end = Some(end.context("the model failed")?),
            }
        }
        Ok(())
    }

    /// Shows every stream until the one called `name` ends, and hands over its record.
    pub fn finish(&mut self, name: &'static str) -> Result<Record> {
        self.show_until(name, |_| false)?;
        Ok(self.records.remove(name).unwrap_or_default())
    }

    pub fn print_line(&mut self, message: impl AsRef<str>) -> Result<()> {
        self.screen.print_line(message.as_ref()).context("cannot write the output")
    }
}

impl Drop for Streams<'_, '_> {
    fn drop(&mut self) {
        self.permits.iter().for_each(|permit| permit.close());
    }
}
