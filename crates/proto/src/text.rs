//! Keeps text from users and peers from acting as anything but text.

use std::borrow::Cow;

/// Escapes whatever could move a terminal's cursor, start a log line or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if is_active(c) {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    Cow::Owned(escaped)
}

fn is_active(c: char) -> bool {
    // Unicode's line separators and direction overrides are not in the control class.
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn escapes_controls_and_keeps_the_rest() {
        assert_eq!(printable("gpü-1 “x”"), "gpü-1 “x”");
        assert_eq!(printable("a\n\x1b[2J\u{202e}"), r"a\n\u{1b}[2J\u{202e}");
    }
}
