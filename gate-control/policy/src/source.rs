//! A TOML file that a user wrote, for refusals that name the line.

use std::ops::Range;

use model::api::{Code, Problem};
use model::problem::Result;
use model::secret;
use serde::de::DeserializeOwned;

pub struct Source<'a> {
    text: &'a str,
    /// Where each line ends.
    breaks: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, breaks: text.match_indices('\n').map(|(at, _)| at).collect() }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml_edit::de::from_str(self.text).map_err(|error| {
            self.invalid(error.span().unwrap_or_default(), error.message().trim_end())
        })
    }

    /// For a file that will be stored.
    pub fn check_for_keys(&self) -> Result<()> {
        match self.text.lines().position(secret::appears_in) {
            Some(index) => Err(Code::Invalid.because(format!(
                "line {}: this holds a Haltgate key or token, which must not be stored",
                index + 1
            ))),
            None => Ok(()),
        }
    }

    pub fn line(&self, span: Range<usize>) -> usize {
        1 + self.breaks.partition_point(|end| *end < span.start)
    }

    pub(crate) fn invalid(&self, span: Range<usize>, message: impl Into<String>) -> Problem {
        self.locate(span, Code::Invalid.because(message))
    }

    pub(crate) fn locate(&self, span: Range<usize>, problem: Problem) -> Problem {
        let message = format!("line {}: {problem}", self.line(span));
        problem.code.because(secret::redact(message))
    }
}
