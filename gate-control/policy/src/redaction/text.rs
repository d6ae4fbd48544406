//! Hides secrets inside a string, which may be a command that its approver must be able to read.
//!
//! Only one plain token is hidden after a name: it has no space, quote or shell operator, and all
//! else stays as it was written. A token that a space sets apart from its name could be a word of
//! the command, as in `sudo -p password: reboot`, so it is hidden only if it is clearly a value.

use super::REDACTED;
use super::field::{Field, NAME_LABELS, VALUE_LABELS, ends_with_label, is_in_name};

const SCHEMES: &[&str] =
    &["apikey", "basic", "bearer", "bot", "jwt", "key", "negotiate", "ntlm", "oauth", "token"];
const QUOTES: [char; 2] = ['"', '\''];
const SPACES: [char; 2] = [' ', '\t'];
/// A word that goes this often between small letters, capitals and digits is no program's name.
const RANDOM_CHANGES: usize = 5;
/// The most that is looked at around a name, and in each gap after it.
const REACH: usize = 64;

pub(super) fn hide_tokens(text: &mut String, fields: &[Field], path: &str) {
    let mut is_inside = Vec::from_iter(fields.iter().map(|field| field.is_inside(path)));
    let (mut hidden, mut copied, mut end) = (String::new(), 0, 0);
    while let Some(start) = text[end..].find(is_in_name).map(|offset| end + offset) {
        let name = leading(&text[start..], usize::MAX, is_in_name);
        end = start + name.len();
        let is_secret = |up_to_name: &str| {
            fields.iter().zip(&is_inside).any(|(field, &inside)| field.ends(up_to_name, inside))
        };
        let place = Place { before: &text[..start], name, after: &text[end..] };
        let token = match is_secret(&text[..end]) {
            true => place.token(),
            false => place.token_before_its_name(is_secret),
        };
        fields.iter().zip(&mut is_inside).for_each(|(it, inside)| *inside |= it.parent_ends(name));
        if let Some(Token { text: token, after, .. }) = token {
            end = text.len() - after.len();
            hidden.extend([&text[copied..end - token.len()], REDACTED]);
            copied = end;
        }
    }
    text.replace_range(..copied, &hidden);
}

/// For an item of a list, after one that names a secret.
pub(super) fn hide_leading_token(item: &mut String, is_value: bool) {
    let token = Token::leading(item, true).filter(|token| {
        token.may_stand_apart()
            && (token.has_scheme || token.looks_random() || (is_value && !token.starts_a_phrase()))
    });
    if let Some(Token { text, after, .. }) = token {
        let end = item.len() - after.len();
        item.replace_range(end - text.len()..end, REDACTED);
    }
}

/// Whether `word` is an option, and not the value of the one before it.
pub(super) fn is_option(word: &str, previous: &str) -> bool {
    word.starts_with('-') && (!previous.starts_with('-') || previous.contains('='))
}

/// A name in a text.
struct Place<'a> {
    before: &'a str,
    name: &'a str,
    after: &'a str,
}

struct Token<'a> {
    text: &'a str,
    after: &'a str,
    is_quoted: bool,
    /// It follows a word such as `Bearer`.
    has_scheme: bool,
}

impl<'a> Place<'a> {
    fn token(&self) -> Option<Token<'a>> {
        // It is part of a path, and so is what follows it.
        if self.near().ends_with('/') && !self.near().ends_with("//") {
            return None;
        }
        let rest = past_quotes(self.after);
        let value = past_link(rest).or_else(|| past_label(rest, VALUE_LABELS));
        let Some(value) = value else { return self.token_without_link(rest) };
        let token = Token::opening(value)?;
        let gap = self.gap_to(&token);
        let is_hidden = match gap {
            // As in `git push origin password:main`.
            ":" => token.looks_random(),
            _ if !gap.contains(char::is_whitespace) => {
                !token.starts_a_phrase() || token.looks_random()
            }
            _ => {
                self.is_enclosed(&token, gap)
                    || (token.may_stand_apart() && self.clearly_has_value(&token, gap))
            }
        };
        is_hidden.then_some(token)
    }

    /// `--api-key VALUE`, `("api_key", "VALUE")` or `<api_key>VALUE</api_key>`.
    fn token_without_link(&self, rest: &'a str) -> Option<Token<'a>> {
        if let Some(content) = self.after.strip_prefix('>') {
            return Token::leading(content, true).filter(|token| token.after.starts_with("</"));
        }
        if let Some(item) = rest.strip_prefix(',') {
            let token = Token::opening(past_blanks(item))?;
            let is_value = self.name.starts_with('-') || token.has_scheme || token.looks_random();
            return (is_value && token.is_in_json()).then_some(token);
        }
        let argument = past(rest, |c| SPACES.contains(&c));
        let token = Token::opening(argument).filter(|_| argument.len() < rest.len())?;
        let is_own_word = self.near().is_empty() || self.near().ends_with(char::is_whitespace);
        let previous = self.near().split_whitespace().rfind(|word| *word != "\\");
        let is_value = is_own_word && is_option(self.name, previous.unwrap_or_default());
        let is_clear = token.looks_random() || (is_value && !token.starts_a_phrase());
        (self.name.starts_with('-') && token.may_stand_apart() && is_clear).then_some(token)
    }

    /// `"value": "VALUE", "name": "api_key"`.
    fn token_before_its_name(&self, is_secret: impl Fn(&str) -> bool) -> Option<Token<'a>> {
        let value = past_link(past_quotes(self.after))?;
        let is_pair =
            value.starts_with(['"', '\'', '\\']) && ends_with_label(self.name, VALUE_LABELS);
        let token = is_pair.then(|| Token::opening(value))?.filter(Token::is_in_json)?;
        let name = past_quotes(past_label(past_quotes(token.after), NAME_LABELS)?);
        is_secret(leading(name, REACH, is_in_name)).then_some(token)
    }

    /// In JSON or in a quoted header, where a token is no word of a command however it starts.
    fn is_enclosed(&self, token: &Token, gap: &str) -> bool {
        token.is_in_json()
            || (self.near().ends_with(QUOTES) && !gap.contains(QUOTES) && token.is_before_a_quote())
    }

    fn clearly_has_value(&self, token: &Token, gap: &str) -> bool {
        // In `KEY=Bearer reboot`, the scheme is the value.
        let scheme_is_own_word = || gap.trim_end().contains([' ', '\t', '"', '\'']);
        let is_own_line = || {
            let above = self.near().trim_end_matches([' ', '\t', '-', '"', '\'']);
            let starts_line =
                above.is_empty() || (above.ends_with('\n') && !above.ends_with("\\\n"));
            let rest = past_quotes(token.after);
            starts_line
                && !gap.starts_with('=')
                && (rest.is_empty() || rest.starts_with(['\r', '\n']))
        };
        let is_labelled =
            || past_label(past_quotes(self.after), VALUE_LABELS).is_some() && gap.contains('\n');
        token.looks_random()
            || (token.has_scheme && scheme_is_own_word())
            || is_own_line()
            || is_labelled()
    }

    fn gap_to(&self, token: &Token) -> &'a str {
        &self.after[..self.after.len() - token.after.len() - token.text.len()]
    }

    /// The end of what comes before the name.
    fn near(&self) -> &'a str {
        &self.before[self.before.floor_char_boundary(self.before.len().saturating_sub(REACH))..]
    }
}

impl<'a> Token<'a> {
    /// The token that a value starts with, inside any quotes.
    fn opening(value: &'a str) -> Option<Self> {
        let listed = value.strip_prefix('[').filter(|item| item.starts_with(['"', '\'', '\\']));
        let value = listed.unwrap_or(value);
        let unquoted = past(value, |c| c == '\\').strip_prefix(QUOTES);
        Self::leading(unquoted.unwrap_or(value), unquoted.is_some())
    }

    fn leading(value: &'a str, is_quoted: bool) -> Option<Self> {
        let word = leading(value, REACH, |c| c.is_ascii_alphabetic());
        let is_scheme = SCHEMES.iter().any(|scheme| word.eq_ignore_ascii_case(scheme));
        let credentials = value[word.len()..].strip_prefix(' ').filter(|_| is_scheme);
        let value = credentials.map_or(value, |it| past(it, |c| c == ' '));
        // Unquoted, these would end a value in a URL or a list of settings.
        let fits = |c: char| {
            c.is_alphanumeric() || "-._~+/=%:!*^#".contains(c) || (is_quoted && "@,?".contains(c))
        };
        if value.starts_with(['=', ':']) {
            return None;
        }
        let (text, after) = value.split_at(leading(value, usize::MAX, fits).len());
        // After `..`, a path can lead anywhere.
        let is_token = text.contains(char::is_alphanumeric) && !text.contains("..");
        is_token.then_some(Self { text, after, is_quoted, has_scheme: credentials.is_some() })
    }

    /// It is not an option, or a path from the root, the home or the working folder.
    fn may_stand_apart(&self) -> bool {
        self.text.starts_with(|c: char| c.is_alphanumeric() || c == '_' || c == '+')
    }

    /// With a dot or a slash it could be a file's name, which would tell its approver something.
    fn looks_random(&self) -> bool {
        let letters = self.text.chars().filter(|c| c.is_alphanumeric());
        let kinds = Vec::from_iter(letters.map(|c| (c.is_ascii_digit(), c.is_uppercase())));
        let changes = kinds.windows(2).filter(|pair| pair[0] != pair[1]).count();
        changes >= RANDOM_CHANGES
            && self.text.contains(|c: char| c.is_ascii_digit())
            && !self.text.contains(['.', '/'])
    }

    /// As `rm` does in `api_key="rm -rf /"`.
    fn starts_a_phrase(&self) -> bool {
        self.is_quoted && self.after.starts_with(SPACES)
    }

    fn is_before_a_quote(&self) -> bool {
        past(self.after, |c| c == '\\').starts_with(QUOTES)
    }

    /// To a shell, the mark after its closing quote would be part of the word.
    fn is_in_json(&self) -> bool {
        let rest = past(self.after, |c| c == '\\').strip_prefix(QUOTES);
        self.is_quoted && rest.is_some_and(|rest| rest.starts_with([',', '}', ']']))
    }
}

/// Past `=`, `:` or the like, and the spaces around it.
fn past_link(text: &str) -> Option<&str> {
    // A shell runs the word after `KEY= `.
    if text.strip_prefix('=').is_some_and(|rest| rest.starts_with(SPACES)) {
        return None;
    }
    let text = past(text, |c| SPACES.contains(&c));
    let rest = [":=", "=", ":"].iter().find_map(|link| text.strip_prefix(link))?;
    Some(past(rest, |c| SPACES.contains(&c)))
}

/// Past the label of a pair's other half, as in `, "value": `.
fn past_label<'a>(text: &'a str, labels: &[&str]) -> Option<&'a str> {
    let text = past_quotes(past_blanks(text.strip_prefix(',').unwrap_or(text)));
    let label = leading(text, REACH, char::is_alphanumeric);
    past_link(past_quotes(&text[label.len()..])).filter(|_| ends_with_label(label, labels))
}

/// JSON inside JSON has backslashes before its quotes.
fn past_quotes(text: &str) -> &str {
    let rest = past(text, |c| c == '\\').strip_prefix(QUOTES).unwrap_or(text);
    rest.strip_prefix(']').unwrap_or(rest)
}

fn past_blanks(text: &str) -> &str {
    past(text, char::is_whitespace)
}

fn past(text: &str, fits: impl Fn(char) -> bool) -> &str {
    &text[leading(text, REACH, fits).len()..]
}

fn leading(text: &str, most: usize, fits: impl Fn(char) -> bool) -> &str {
    &text[..text.chars().take(most).take_while(|&c| fits(c)).map(char::len_utf8).sum()]
}
