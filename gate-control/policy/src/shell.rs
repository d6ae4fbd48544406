//! Reads a shell script as the commands that it would run, if its text alone settles that.
//!
//! It knows a small part of the grammar, in which bash, zsh and sh agree, and declines the rest.
//! Each byte must belong to something that it knows, so a quirk of the parser can hide nothing.

use std::ops::ControlFlow;

use model::limits::COMMAND_BYTES;
use tree_sitter::{Node, ParseOptions, ParseState, Parser};

const SEPARATORS: &[&str] = &[";", "&&", "||", "|"];
/// These read nothing and write nothing.
const IDLE_REDIRECTS: &[&str] =
    &["2>&1", ">/dev/null", "> /dev/null", "2>/dev/null", "2> /dev/null", "</dev/null"];
/// To some shell, these are grammar where a command's name should be.
const RESERVED: &[&str] = &[
    "case", "coproc", "do", "done", "elif", "else", "end", "esac", "fi", "for", "foreach",
    "function", "if", "in", "repeat", "select", "then", "time", "until", "while",
];

/// The words of each command, without their quotes. `None` if there is no command, or if the script
/// has an expansion, a substitution, an assignment, a redirection, a comment or any construct.
pub(super) fn commands(script: &str) -> Option<Vec<Vec<String>>> {
    let has_controls = script.contains(|c: char| c.is_control() && !matches!(c, '\n' | '\t'));
    if script.len() > COMMAND_BYTES.count() || has_controls {
        return None;
    }
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    // Recovery from an error is the one step whose time is not in proportion to the text.
    let mut stop_at_an_error = |state: &ParseState| match state.has_error() {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    };
    let options = ParseOptions::new().progress_callback(&mut stop_at_an_error);
    let mut text_from = |offset, _| script.as_bytes().get(offset..).unwrap_or_default();
    let tree = parser.parse_with_options(&mut text_from, None, Some(options))?;
    let root = Some(tree.root_node()).filter(|root| !root.has_error())?;

    let mut reader = Reader { script, read_to: 0, commands: Vec::new(), is_in_command: false };
    let mut unread = vec![root];
    while let Some(node) = unread.pop() {
        match node.kind() {
            "program" | "list" | "pipeline" | "redirected_statement" | "command" => {
                unread.extend(Vec::from_iter(node.children(&mut node.walk())).into_iter().rev());
            }
            _ => reader.take(node)?,
        }
    }
    reader.skip_to(script.len())?;
    Some(reader.commands).filter(|commands| !commands.is_empty())
}

struct Reader<'a> {
    script: &'a str,
    read_to: usize,
    commands: Vec<Vec<String>>,
    is_in_command: bool,
}

impl Reader<'_> {
    fn take(&mut self, node: Node<'_>) -> Option<()> {
        let is_apart = self.skip_to(node.start_byte())?;
        let text = self.script.get(node.byte_range())?;
        self.read_to = node.end_byte();
        let is_argument = self.is_in_command && is_apart;
        match node.kind() {
            kind if SEPARATORS.contains(&kind) && self.is_in_command => self.is_in_command = false,
            "file_redirect" if is_argument && IDLE_REDIRECTS.contains(&text) => {}
            "command_name" if !self.is_in_command && !RESERVED.contains(&text) => {
                let name = Some(text).filter(|name| is_bare(name) && !name.contains(['=', '%']))?;
                self.commands.push(vec![name.to_owned()]);
                self.is_in_command = true;
            }
            _ if is_argument => self.commands.last_mut()?.push(word(node, self.script)?),
            _ => return None,
        }
        Some(())
    }

    /// Passes blanks, and says whether there were any. A line's end ends a command.
    fn skip_to(&mut self, offset: usize) -> Option<bool> {
        let gap = self.script.get(self.read_to..offset)?;
        self.is_in_command &= !gap.contains('\n');
        gap.bytes().all(|byte| matches!(byte, b' ' | b'\t' | b'\n')).then_some(!gap.is_empty())
    }
}

fn word(node: Node<'_>, script: &str) -> Option<String> {
    let text = script.get(node.byte_range())?;
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let literal = match node.kind() {
        "word" | "number" => Some(text).filter(|text| is_bare(text)),
        "raw_string" => within('\'').filter(|text| !text.contains('\'')),
        "string" => within('"').filter(|text| !text.contains(['"', '$', '`', '\\', '!'])),
        "concatenation" => {
            let parts = Vec::from_iter(node.children(&mut node.walk()));
            let length: usize = parts.iter().map(|part| part.byte_range().len()).sum();
            // zsh can be set to read `''` within quotes as a quote.
            let is_whole = length == text.len() && !text.contains("''");
            return parts.into_iter().map(|part| word(part, script).filter(|_| is_whole)).collect();
        }
        _ => None,
    };
    literal.map(str::to_owned)
}

/// Whether it means itself without quotes. A `~` is a home folder at the start, or after `=` or `:`.
fn is_bare(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+./,:@%=~".contains(c);
    let names_a_home = text.contains('~') && (text.starts_with('~') || text.contains(['=', ':']));
    // zsh reads `=ls` as the path of that program.
    !text.is_empty() && text.chars().all(is_plain) && !names_a_home && !text.starts_with('=')
}

#[cfg(test)]
mod tests;
