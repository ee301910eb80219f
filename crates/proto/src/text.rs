//! Keeps text from users and peers from acting as anything but text.

use std::borrow::Cow;

/// Escapes whatever could move a terminal's cursor, start a log line or reorder a line, and whatever
/// cannot be seen, so that two values that differ also look different.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if needs_escape(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

fn needs_escape(c: char) -> bool {
    // These letters and marks have no shape. Rust's own escaping lets them pass.
    let is_blank =
        matches!(c, '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{2800}' | '\u{3164}' | '\u{ffa0}')
            || matches!(c, '\u{fe00}'..='\u{fe0f}' | '\u{e0100}'..='\u{e01ef}');
    if c.is_ascii() {
        return c.is_ascii_control();
    }
    // After a letter, Rust escapes controls, format characters and odd spaces, and keeps accents.
    is_blank || format!("a{c}").escape_debug().nth(1) == Some('\\')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn escapes_controls_and_keeps_the_rest() {
        assert_eq!(printable("gpü-1 “x”"), "gpü-1 “x”");
        assert_eq!(printable("a\n\x1b[2J\u{202e}"), r"a\n\u{1b}[2J\u{202e}");
    }

    #[test]
    fn escapes_what_cannot_be_seen() {
        for c in ['\u{a0}', '\u{ad}', '\u{200b}', '\u{2028}', '\u{2066}', '\u{3164}', '\u{feff}'] {
            assert_eq!(printable(&format!("eth{c}0")), format!("eth{}0", c.escape_unicode()));
        }
        assert_eq!(printable("cafe\u{301} 節点 \\ \"'"), "cafe\u{301} 節点 \\ \"'");
    }
}
