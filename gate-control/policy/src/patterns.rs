//! A policy's regular expressions. This engine's time is at most its states times the text's length.

use std::collections::BTreeMap;

use model::api::Code;
use model::limits::PATTERN_BYTES;
use model::problem::Result;
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::nfa::thompson::{self, WhichCaptures};
use regex_automata::util::syntax;

use super::re2;

#[derive(Debug, Default)]
pub(super) struct Patterns {
    by_source: BTreeMap<String, PikeVM>,
    bytes: usize,
}

impl Patterns {
    pub(super) fn get(&self, source: &str) -> Option<&PikeVM> {
        self.by_source.get(source)
    }

    pub(super) fn add(&mut self, source: &str) -> Result<()> {
        if self.by_source.contains_key(source) {
            return Ok(());
        }
        let invalid = |cause: &str| {
            Code::Invalid.because(format!("{source:?} is not an RE2 regular expression: {cause}"))
        };
        let translated = re2::translate(source).map_err(invalid)?;
        let room = PATTERN_BYTES.count().saturating_sub(self.bytes);
        let config = thompson::Config::new()
            .nfa_size_limit(Some(room))
            .which_captures(WhichCaptures::Implicit);
        match PikeVM::builder().thompson(config).build(&translated) {
            Ok(pattern) => {
                self.bytes += pattern.get_nfa().memory_usage();
                self.by_source.insert(source.to_owned(), pattern);
                Ok(())
            }
            Err(error) if error.size_limit().is_some() => {
                Err(PATTERN_BYTES.exceeded("the compiled size of the policy's patterns"))
            }
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
                Err(invalid(cause.rsplit("error: ").next().unwrap_or_default()))
            }
        }
    }
}

/// Whether RE2's syntax and the regex crate's give this text the same structure.
pub(super) fn reads_alike_in_both_syntaxes(source: &str) -> bool {
    let as_re2 = re2::translate(source).ok().and_then(|it| syntax::parse(&it).ok());
    as_re2.is_some() && as_re2 == syntax::parse(source).ok()
}
