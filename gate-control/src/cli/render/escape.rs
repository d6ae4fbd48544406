//! Keeps users' text from steering a terminal, or from reordering what it shows.

use serde::Serialize;

/// `text` as one harmless line: control and bidirectional characters become escapes like `\u{1b}`.
pub fn text(text: &str) -> String {
    replace(text, |character| character.escape_default().to_string())
}

/// `value` as one line of JSON, with those same characters written as `\u` escapes.
pub(crate) fn json<T: Serialize>(value: &T) -> serde_json::Result<String> {
    // In compact JSON they occur only inside strings, and each fits in four digits.
    let json = serde_json::to_string(value)?;
    Ok(replace(&json, |character| format!("\\u{:04x}", u32::from(character))))
}

fn replace(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            safe.push_str(&escape(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// C0, DEL and C1; Unicode's `Bidi_Control`; and the line and paragraph separators.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\u{1b}[2J\r\n\u{7f}\u{9b}\u{202e}\u{2066}é名";

    #[test]
    fn text_shows_escapes_and_keeps_letters() {
        assert_eq!(text(HOSTILE), r"a\u{1b}[2J\r\n\u{7f}\u{9b}\u{202e}\u{2066}é名");
    }

    #[test]
    fn json_is_harmless_and_loses_nothing() {
        let line = json(&HOSTILE).unwrap();
        assert_eq!(line, r#""a\u001b[2J\r\n\u007f\u009b\u202e\u2066é名""#);
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }
}
