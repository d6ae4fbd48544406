//! Prints several streams side by side, as labelled lines. A terminal also shows each unfinished
//! line as it grows; a pipe gets plain text. No control character of the model's gets through.

use std::io::{self, Write};

const TEXT_COLUMNS: usize = 66;

pub struct Screen<W> {
    out: W,
    terminal: bool,
    streams: Vec<StreamLine>,
    /// Rows of unfinished text now on the terminal, to be erased before the next write.
    live_rows: usize,
}

struct StreamLine {
    label: &'static str,
    line: String,
}

impl<W: Write> Screen<W> {
    pub fn new(out: W, terminal: bool) -> Self {
        Self { out, terminal, streams: Vec::new(), live_rows: 0 }
    }

    /// Adds model output to the stream called `label`.
    pub fn text(&mut self, label: &'static str, text: &str) -> io::Result<()> {
        let index =
            self.streams.iter().position(|stream| stream.label == label).unwrap_or_else(|| {
                self.streams.push(StreamLine { label, line: String::new() });
                self.streams.len() - 1
            });
        let rows: String = text.chars().filter_map(|c| self.streams[index].push(c)).collect();
        self.draw(&rows)
    }

    /// Prints a line that is not the model's, below all the output that came before it.
    pub fn print_line(&mut self, message: &str) -> io::Result<()> {
        let rows: String = self.streams.iter_mut().filter_map(StreamLine::finish_row).collect();
        self.draw(&format!("{rows}{message}\n"))
    }

    fn draw(&mut self, finished: &str) -> io::Result<()> {
        let mut frame = "\x1b[A\x1b[2K".repeat(self.live_rows) + finished;
        self.live_rows = 0;
        for stream in self.streams.iter().filter(|stream| self.terminal && !stream.line.is_empty())
        {
            // With wrapping off, a row is one row even on a narrow terminal.
            frame += &format!("\x1b[?7l{}\x1b[?7h", stream.row(&stream.line));
            self.live_rows += 1;
        }
        self.out.write_all(frame.as_bytes())?;
        self.out.flush()
    }
}

impl StreamLine {
    /// Adds a character, and returns the row that it completes, if any.
    fn push(&mut self, c: char) -> Option<String> {
        if c.is_whitespace() {
            if !self.line.is_empty() && !self.line.ends_with(' ') {
                self.line.push(' ');
            }
            return None;
        }
        self.line.push(if is_terminal_control(c) { char::REPLACEMENT_CHARACTER } else { c });
        let (overflow, _) = self.line.char_indices().nth(TEXT_COLUMNS)?;
        let rest = self.line.split_off(self.line.rfind(' ').map_or(overflow, |space| space + 1));
        let row = self.finish_row();
        self.line = rest;
        row
    }

    fn finish_row(&mut self) -> Option<String> {
        let line = std::mem::take(&mut self.line);
        (!line.is_empty()).then(|| self.row(&line))
    }

    fn row(&self, line: &str) -> String {
        format!("{:>9} | {}\n", self.label, line.trim_end())
    }
}

/// Control characters, and the marks that reorder bidirectional text.
fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piped(tokens: &[(&'static str, &str)]) -> String {
        let mut screen = Screen::new(Vec::new(), false);
        for (label, text) in tokens {
            screen.text(label, text).unwrap();
        }
        screen.print_line("done").unwrap();
        String::from_utf8(screen.out).unwrap()
    }

    #[test]
    fn interleaved_streams_keep_their_own_lines() {
        let shown = piped(&[("a", "One"), ("b", "Uno"), ("a", " two"), ("b", "\n\ndos")]);
        assert_eq!(shown, "        a | One two\n        b | Uno dos\ndone\n");
    }

    #[test]
    fn model_text_cannot_steer_the_terminal() {
        let shown = piped(&[("a", "\x1b[2J\u{9b}1m\x07\x08\u{202e}\r\nforged")]);
        assert_eq!(shown.replace('\u{fffd}', "?"), "        a | ?[2J?1m??? forged\ndone\n");
    }

    #[test]
    fn long_text_wraps_and_loses_nothing() {
        let shown = piped(&[("a", &"éé ".repeat(50)), ("a", &"é".repeat(200))]);
        assert_eq!(shown.matches('é').count(), 300);
        assert!(shown.lines().all(|row| row.chars().count() <= 80), "{shown}");
    }
}
