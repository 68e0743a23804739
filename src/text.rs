//! Keeps text from a peer or a config harmless on its way to a terminal or a log.

use std::error::Error;

/// Escapes whatever could move the cursor, start a line or reorder the text around it.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || breaks_or_reorders(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Unicode's line and paragraph separators, and its controls for the direction of text.
fn breaks_or_reorders(character: char) -> bool {
    matches!(
        character,
        '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    )
}

/// Cuts the text after this many characters, and marks the cut with dots.
pub fn shortened(text: &str, characters: usize) -> String {
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// An error and its causes on one line.
pub fn with_causes(error: &dyn Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// Whether the text is a DNS name that is safe in a certificate, a URL and a flag.
pub fn is_host_name(text: &str) -> bool {
    // A name that ends in a number is a mistyped address.
    let ends_in_number = text
        .rsplit('.')
        .next()
        .is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    text.len() <= 253 && !ends_in_number && text.split('.').all(is_dns_label)
}

fn is_dns_label(label: &str) -> bool {
    let is_plain = label
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_');
    is_plain && (1..=63).contains(&label.len()) && !label.starts_with('-') && !label.ends_with('-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_line_breaks_stay_text() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}ü"), r"a\u{1b}[2J\nb\u{202e}ü");
    }

    #[test]
    fn host_names_exclude_separators_and_mistyped_addresses() {
        assert!(is_host_name("cp1.example.org"));
        for bad in [
            "",
            "a,b",
            "a=b",
            "-a",
            "a..b",
            "10.0.1.300",
            "a b",
            "cp1:2379",
        ] {
            assert!(!is_host_name(bad), "{bad}");
        }
    }
}
