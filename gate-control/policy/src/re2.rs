//! Rewrites a pattern in RE2's syntax, which CEL prescribes, for the regex crate.
//!
//! The two read some of the same text differently: `\w`, `[a&&b]`, `[[a]]`, `\<`, `a{ 2}`. So no
//! text is passed through. Each piece is read as RE2 reads it, and written out unambiguously.

const MAX_REPEAT: u32 = 1000;
const POSIX_CLASSES: [&str; 14] = [
    "alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph", "lower", "print", "punct",
    "space", "upper", "word", "xdigit",
];
const CATEGORIES: [&str; 34] = [
    "Cc", "Cf", "Co", "L", "Ll", "Lm", "Lo", "Lt", "Lu", "M", "Mc", "Me", "Mn", "N", "Nd", "Nl",
    "No", "P", "Pc", "Pd", "Pe", "Pf", "Pi", "Po", "Ps", "S", "Sc", "Sk", "Sm", "So", "Z", "Zl",
    "Zp", "Zs",
];

type Result<T> = std::result::Result<T, &'static str>;

/// What both syntaxes refuse alike, such as an unclosed group, is left to the regex crate.
pub(super) fn translate(pattern: &str) -> Result<String> {
    let mut translator = Translator { rest: pattern, ..Translator::default() };
    while let Some(next) = translator.take() {
        translator.piece(next)?;
    }
    Ok(translator.out)
}

#[derive(Default)]
struct Translator<'a> {
    rest: &'a str,
    out: String,
    /// The product of the counts nested in the last piece, or `None` if it cannot be repeated.
    last: Option<u32>,
    /// The greatest such product in the innermost open group, and in those around it.
    greatest: u32,
    outer: Vec<u32>,
}

impl<'a> Translator<'a> {
    fn piece(&mut self, first: char) -> Result<()> {
        let atom = match first {
            '*' | '+' | '?' => return self.repeat(&first.to_string(), 1),
            '{' if let Some((operator, count)) = self.counts() => {
                return self.repeat(&operator, count);
            }
            '(' => return self.open_group(),
            ')' => {
                let inner = self.greatest;
                self.greatest = inner.max(self.outer.pop().ok_or("unopened group")?);
                self.write(")", Some(inner.max(1)));
                return Ok(());
            }
            '|' => {
                self.write("|", None);
                return Ok(());
            }
            '\\' if self.skip("Q") => {
                let quoted;
                (quoted, self.rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
                quoted.chars().for_each(|c| self.write(&literal(c), Some(1)));
                return Ok(());
            }
            '^' | '$' | '.' => first.to_string(),
            '[' => self.class()?,
            '\\' if self.skip("A") => r"\A".into(),
            '\\' if self.skip("z") => r"\z".into(),
            '\\' if self.skip("b") => r"(?-u:\b)".into(),
            '\\' if self.skip("B") => r"(?-u:\B)".into(),
            '\\' if let Some(class) = self.escaped_class()? => class,
            '\\' => literal(self.escaped_char()?),
            _ => literal(first),
        };
        self.write(&atom, Some(1));
        Ok(())
    }

    fn repeat(&mut self, operator: &str, count: u32) -> Result<()> {
        let nested = self.last.ok_or("a repetition has nothing to repeat, or follows another")?;
        let product = nested.saturating_mul(count.max(1));
        if product > MAX_REPEAT {
            return Err("a repetition counts to 1000 at most, with those inside it");
        }
        self.greatest = self.greatest.max(product);
        let lazy = if self.skip("?") { "?" } else { "" };
        self.write(&format!("{operator}{lazy}"), None);
        Ok(())
    }

    /// After a brace: `n}`, `n,}` or `n,m}`, and its last number. Any other brace is a literal.
    fn counts(&mut self) -> Option<(String, u32)> {
        let number = |text: &str| {
            let is_plain = text == "0" || text.starts_with(|c| matches!(c, '1'..='9'));
            (is_plain && text.bytes().all(|byte| byte.is_ascii_digit()))
                .then(|| text.parse().unwrap_or(u32::MAX))
        };
        let (inside, rest) = self.rest.split_once('}')?;
        let count = match inside.split_once(',') {
            None => number(inside),
            Some((least, "")) => number(least),
            Some((least, most)) => number(least).and(number(most)),
        }?;
        self.rest = rest;
        Some((format!("{{{inside}}}"), count))
    }

    fn open_group(&mut self) -> Result<()> {
        let opening = if self.skip("?P<") || self.skip("?<") {
            let name = self.take_while(usize::MAX, |c| c.is_ascii_alphanumeric() || c == '_');
            if !self.skip(">") {
                return Err("a group's name is letters, digits and _; RE2 has no look-behind");
            }
            format!("(?P<{name}>")
        } else if self.skip("?") {
            let flags = self.take_while(usize::MAX, |c| "imsU-".contains(c));
            match self.take() {
                Some(':') => format!("(?{flags}:"),
                Some(')') => {
                    self.write(&format!("(?{flags})"), None);
                    return Ok(());
                }
                _ => return Err("the flags are i, m, s and U; RE2 has no look-ahead"),
            }
        } else {
            "(".into()
        };
        self.outer.push(std::mem::take(&mut self.greatest));
        self.write(&opening, None);
        Ok(())
    }

    /// Classes neither nest nor have operators, so `[`, `&&`, `--` and `~~` are plain characters.
    fn class(&mut self) -> Result<String> {
        let negation = if self.skip("^") { "^" } else { "" };
        let mut items = String::new();
        while items.is_empty() || !self.skip("]") {
            items += &self.class_item()?;
        }
        Ok(format!("[{negation}{items}]"))
    }

    fn class_item(&mut self) -> Result<String> {
        if let Some((name, rest)) = self.rest.strip_prefix("[:").and_then(|it| it.split_once(":]"))
        {
            if !POSIX_CLASSES.contains(&name.strip_prefix('^').unwrap_or(name)) {
                return Err("unknown [:class:]");
            }
            self.rest = rest;
            return Ok(format!("[:{name}:]"));
        }
        let low = match self.skip("\\") {
            true if let Some(class) = self.escaped_class()? => return Ok(class),
            true => self.escaped_char()?,
            false => self.take().ok_or("unclosed character class")?,
        };
        if self.rest.starts_with("-]") || !self.skip("-") {
            return Ok(literal(low));
        }
        let high = match self.take().ok_or("unclosed character class")? {
            '\\' => self.escaped_char()?,
            high => high,
        };
        Ok(format!("{}-{}", literal(low), literal(high)))
    }

    /// After a backslash, if a class follows. Its capital letter negates it.
    fn escaped_class(&mut self) -> Result<Option<String>> {
        let Some(letter) = self.take_while(1, |c| "dDsSwWpP".contains(c)).chars().next() else {
            return Ok(None);
        };
        let mut is_negated = letter.is_ascii_uppercase();
        let items = match letter.to_ascii_lowercase() {
            'd' => "0-9".into(),
            's' => r"\t\n\f\r ".into(),
            'w' => "0-9A-Za-z_".into(),
            _ if self.skip("{") => {
                is_negated ^= self.skip("^");
                let name = self.take_while(usize::MAX, |c| c.is_ascii_alphabetic() || c == '_');
                unicode_class(name).filter(|_| self.skip("}")).ok_or("unknown Unicode class")?
            }
            _ => unicode_class(self.take_while(1, |_| true)).ok_or("unknown Unicode class")?,
        };
        Ok(Some(format!("[{}{items}]", if is_negated { "^" } else { "" })))
    }

    /// After a backslash.
    fn escaped_char(&mut self) -> Result<char> {
        let code = |digits, radix| u32::from_str_radix(digits, radix).ok().and_then(char::from_u32);
        let octal = self.take_while(3, |c| c.is_digit(8));
        let escaped = match octal.len() {
            1 if octal != "0" => return Err("RE2 has no backreferences"),
            1.. => code(octal, 8),
            0 if self.skip("x{") => {
                let digits = self.take_while(usize::MAX, |c| c.is_ascii_hexdigit());
                code(digits, 16).filter(|_| self.skip("}"))
            }
            0 if self.skip("x") => {
                let digits = self.take_while(2, |c| c.is_ascii_hexdigit());
                code(digits, 16).filter(|_| digits.len() == 2)
            }
            0 => self.take().and_then(|letter| match letter {
                'a' => Some('\x07'),
                'f' => Some('\x0c'),
                'n' => Some('\n'),
                'r' => Some('\r'),
                't' => Some('\t'),
                'v' => Some('\x0b'),
                mark => (mark.is_ascii() && !mark.is_ascii_alphanumeric()).then_some(mark),
            }),
        };
        escaped.ok_or("unknown escape")
    }

    fn write(&mut self, text: &str, last: Option<u32>) {
        self.out.push_str(text);
        self.last = last;
    }

    fn skip(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take(&mut self) -> Option<char> {
        self.take_while(1, |_| true).chars().next()
    }

    fn take_while(&mut self, most: usize, fits: impl Fn(char) -> bool) -> &'a str {
        let chars = self.rest.chars().take(most).take_while(|&c| fits(c));
        let taken;
        (taken, self.rest) = self.rest.split_at(chars.map(char::len_utf8).sum());
        taken
    }
}

fn literal(c: char) -> String {
    format!(r"\x{{{:x}}}", u32::from(c))
}

/// RE2 has the general categories and the scripts, and none of the other properties.
fn unicode_class(name: &str) -> Option<String> {
    match name {
        "Any" => Some(r"\p{Any}".into()),
        // The regex crate's has the unassigned code points too.
        "C" => Some(r"\p{Cc}\p{Cf}\p{Co}".into()),
        _ if CATEGORIES.contains(&name) => Some(format!(r"\p{{gc={name}}}")),
        _ => {
            name.starts_with(|c: char| c.is_ascii_uppercase()).then(|| format!(r"\p{{sc={name}}}"))
        }
    }
}
