//! What all values that people type have in common.

/// Why a value cannot be understood. The text leaves it to the caller to quote the whole value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub(crate) String);

/// Strips the spaces and quotes, straight or curly, that scripts and copied text leave around a value,
/// and the invisible characters that come along from web pages and editors.
pub fn unquote(text: &str) -> &str {
    text.trim_matches(is_padding)
}

/// Whether `c` can stand around a value, and never in one.
fn is_padding(c: char) -> bool {
    let is_invisible =
        matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}');
    c.is_whitespace() || is_quote(c) || is_invisible
}

pub(crate) fn is_quote(c: char) -> bool {
    matches!(c, '"' | '\'' | '“' | '”' | '„' | '‘' | '’')
}

/// Whether `text` can only have been meant as an IPv4 address. The C library would read `10.1` as
/// 10.0.0.1, and send `192.0.2.300` to DNS.
pub(crate) fn looks_numeric(text: &str) -> bool {
    let last = text.trim_end_matches('.').rsplit('.').next().unwrap_or_default();
    match last.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|b| b.is_ascii_hexdigit()),
        None => is_decimal(last),
    }
}

pub(crate) fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit())
}
