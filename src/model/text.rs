//! Provides small text helpers that several modules share.

use std::borrow::Cow;
use std::path::Path;

use sha2::{Digest, Sha256};
use unicode_script::{Script, UnicodeScript};

use crate::error::{Error, Result};

/// The maximum length of a short word. A typo of a short word may have one edit, and a typo of a
/// longer word may have two.
const MAX_SHORT_WORD_BYTES: usize = 4;
/// The length of the longest word that is suggested. Edit distance takes quadratic time.
const MAX_SUGGESTION_BYTES: usize = 256;
const SHORT_DIGEST_CHARS: usize = 16;
/// The number of paths that [`format_paths`] lists by name.
const MAX_LISTED_PATHS: usize = 10;
const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;

/// Decodes a text file, and converts its line endings to `\n`. The file has to be UTF-8, unless a
/// byte-order mark names another encoding.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::invalid("not UTF-8 text").hint("save the file as UTF-8"));
    }
    Ok(unix_newlines(&text))
}

/// Converts each `\r\n` and each lone `\r` to `\n`.
pub fn unix_newlines(text: &str) -> String {
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.to_owned()
    }
}

/// Fails if `text` contains a NUL character. Stored text must not contain one, because neither
/// PostgreSQL nor a command-line argument can hold it.
pub fn reject_nul(text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Error::invalid("the text holds a NUL character").hint("remove it"));
    }
    Ok(())
}

/// Trims `text`, and replaces each run of whitespace, including line breaks, with one space.
pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Shortens `text` to at most `max_chars` characters. If anything is cut off, the last of these
/// characters is an ellipsis.
pub fn truncate(text: &str, max_chars: usize) -> Cow<'_, str> {
    let is_short_enough = text.chars().nth(max_chars).is_none();
    if is_short_enough {
        return text.into();
    }
    let kept: String = text.chars().take(max_chars.saturating_sub(1)).collect();
    format!("{}…", kept.trim_end()).into()
}

/// Cuts the middle out of `text`, so that about `max_bytes` are left. A note in its place says how
/// much is missing.
pub fn truncate_middle(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let cut_start = text.floor_char_boundary(max_bytes / 2);
    let cut_end = text.ceil_char_boundary(text.len() - max_bytes / 2);
    let cut_bytes = cut_end - cut_start;
    format!("{} […{cut_bytes} bytes left out…] {}", &text[..cut_start], &text[cut_end..])
}

/// Returns the candidate that `typed` is most likely a typo of, or `None` if none is close enough.
pub fn closest_match<'a>(
    typed: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let close_candidates = candidates.into_iter().filter_map(|candidate| {
        let distance = typo_distance(&typed, candidate)?;
        Some((distance, candidate))
    });
    let (_, closest) = close_candidates.min()?;
    Some(closest)
}

/// Returns the edit distance between the two words, if it is small enough for a typo.
fn typo_distance(lowercase_typed: &str, candidate: &str) -> Option<usize> {
    let max_distance = if candidate.len() <= MAX_SHORT_WORD_BYTES { 1 } else { 2 };
    let length_difference = lowercase_typed.len().abs_diff(candidate.len());
    if length_difference > max_distance || candidate.len() > MAX_SUGGESTION_BYTES {
        return None;
    }
    let distance = strsim::osa_distance(lowercase_typed, &candidate.to_lowercase());
    (distance <= max_distance).then_some(distance)
}

/// Replaces each character that would control a terminal or reorder its text with an escape such
/// as `\u{1b}`. Newlines and tabs are kept.
pub fn escape_control(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_escape(c) {
            escaped.extend(c.escape_unicode());
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

fn needs_escape(c: char) -> bool {
    let is_terminal_control = c.is_control() && c != '\n' && c != '\t';
    let is_bidi_control = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    is_terminal_control || is_bidi_control
}

/// Returns the end of `text`, with at most `max_bytes` and only whole characters.
pub fn last_bytes(text: &str, max_bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max_bytes))..]
}

/// Formats a size, as in `512 B`, `12 KiB` or `1.5 MiB`.
pub fn format_bytes(bytes: u64) -> String {
    match bytes {
        0..KIB => format!("{bytes} B"),
        KIB..MIB => format!("{:.0} KiB", bytes as f64 / KIB as f64),
        _ => format!("{:.1} MiB", bytes as f64 / MIB as f64),
    }
}

/// Formats a number of tokens, as in `950`, `12.3k` or `4.5M`.
pub fn format_count(count: u64) -> String {
    let units = [(1e9, "B"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, suffix)) => format!("{:.1}{suffix}", count as f64 / size),
        None => count.to_string(),
    }
}

/// Formats a time to the minute, as in `2026-01-02 15:04 UTC`.
pub fn format_time(time: jiff::Timestamp) -> String {
    time.strftime("%F %R UTC").to_string()
}

/// Formats `paths` for a message. It lists the first few, and gives the number of the rest.
pub fn format_paths(paths: &[impl AsRef<Path>]) -> String {
    let listed = paths.iter().take(MAX_LISTED_PATHS);
    let listed: Vec<_> = listed.map(|path| one_line(&path.as_ref().to_string_lossy())).collect();
    let mut formatted = listed.join(", ");
    let omitted_count = paths.len() - listed.len();
    if omitted_count > 0 {
        formatted += &format!(" and {omitted_count} more");
    }
    formatted
}

/// Quotes `word`, if necessary, so that it can be typed into a shell as a single argument.
pub fn shell_quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// Formats a count with its noun, as in `1 note` or `2 notes`.
pub fn plural(count: usize, noun: &str) -> String {
    let suffix = if count == 1 { "" } else { "s" };
    format!("{count} {noun}{suffix}")
}

/// Returns the SHA-256 of a sequence of parts, in hex. The length of each part is hashed too, so
/// moving the boundary between two parts changes the result.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    hex::encode(digest_bytes(parts))
}

fn digest_bytes(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> [u8; 32] {
    let mut hasher = Sha256::new();
    for part in parts {
        let length = part.as_ref().len() as u64;
        hasher.update(length.to_be_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

/// Returns the first 64 bits of [`digest`], for identifiers that people see.
pub fn short_digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    hex::encode(&digest_bytes(parts)[..SHORT_DIGEST_CHARS / 2])
}

/// Returns whether `c` belongs to a script whose words cannot be found by splitting at spaces.
pub fn is_unspaced_script(c: char) -> bool {
    use Script::{Han, Hangul, Hiragana, Katakana, Khmer, Lao, Myanmar, Thai, Tibetan};

    if c.is_ascii() {
        return false;
    }
    // Both Japanese kana scripts use this long-vowel mark, so Unicode assigns it to neither.
    if c == 'ー' {
        return true;
    }
    // Korean (Hangul) has spaces, but it attaches particles to its words.
    matches!(
        c.script(),
        Han | Hiragana | Katakana | Hangul | Thai | Lao | Khmer | Myanmar | Tibetan
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_handles_byte_order_marks_and_crlf_but_rejects_latin_1() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&utf16).unwrap(), "é\nb");
        assert_eq!(decode("\u{feff}é\r\nb".as_bytes()).unwrap(), "é\nb");
        assert_eq!(decode(b"caf\xe9").unwrap_err().message, "not UTF-8 text");
    }

    #[test]
    fn truncate_counts_characters_rather_than_bytes() {
        assert_eq!(truncate("用户身份", 4), "用户身份");
        assert_eq!(truncate("用户身份", 3), "用户…");
    }
}
