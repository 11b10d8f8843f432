//! Small operations on text that several modules share.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// Decodes a text file: UTF-8, or what its byte-order mark says, with any line ending.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        return Err(Error::invalid("not UTF-8 text").hint("save the file as UTF-8"));
    }
    Ok(unix_newlines(&text))
}

pub fn unix_newlines(text: &str) -> String {
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text.to_owned()
    }
}

/// PostgreSQL and argv cannot hold a NUL, so no stored text may.
pub fn reject_nul(text: &str) -> Result<()> {
    if text.contains('\0') {
        return Err(Error::invalid("the text holds a NUL character").hint("remove it"));
    }
    Ok(())
}

pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Cuts `text` to at most `max` characters, the last of which then is an ellipsis.
pub fn truncate(text: &str, max: usize) -> Cow<'_, str> {
    if text.chars().nth(max).is_none() {
        return text.into();
    }
    let kept: String = text.chars().take(max.saturating_sub(1)).collect();
    format!("{}…", kept.trim_end()).into()
}

/// Cuts the middle out of `text`, so that about `max` bytes are left.
pub fn truncate_middle(text: &str, max: usize) -> String {
    if text.len() <= max {
        return text.to_owned();
    }
    let (head, tail) =
        (text.floor_char_boundary(max / 2), text.ceil_char_boundary(text.len() - max / 2));
    format!("{} […{} bytes left out…] {}", &text[..head], tail - head, &text[tail..])
}

/// The one of `known` that `typed` is most likely a slip for.
pub fn closest_match<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let distance = |word: &'a str| {
        let allowed = if word.len() <= 4 { 1 } else { 2 };
        let is_in_reach = typed.len().abs_diff(word.len()) <= allowed && word.len() <= 256;
        let distance = is_in_reach.then(|| strsim::osa_distance(&typed, &word.to_lowercase()))?;
        (distance <= allowed).then_some((distance, word))
    };
    known.into_iter().filter_map(distance).min().map(|(_, word)| word)
}

/// Spells out the characters that would command a terminal or reorder its text.
pub fn escape_control(text: &str) -> Cow<'_, str> {
    let is_active = |c: char| {
        (c.is_control() && c != '\n' && c != '\t')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(is_active) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_active(c) { c.escape_unicode().to_string() } else { c.to_string() })
        .collect()
}

pub fn format_bytes(bytes: u64) -> String {
    match bytes {
        0..1024 => format!("{bytes} B"),
        1024..0x10_0000 => format!("{:.0} KiB", bytes as f64 / 1024.0),
        _ => format!("{:.1} MiB", bytes as f64 / 1024.0 / 1024.0),
    }
}

pub fn format_time(time: jiff::Timestamp) -> String {
    time.strftime("%F %R UTC").to_string()
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The SHA-256 of a sequence, in hex. Lengths are hashed too, so parts cannot run together.
pub fn digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hex::encode(hasher.finalize())
}

/// The first 64 bits of [`digest`], for names that people see.
pub fn short_digest(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    digest(parts).chars().take(16).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_from_windows_decode_like_clean_ones() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&utf16).unwrap(), "é\nb");
        assert_eq!(decode("\u{feff}é\r\nb".as_bytes()).unwrap(), "é\nb");
        assert_eq!(decode(b"caf\xe9").unwrap_err().message, "not UTF-8 text");
    }

    #[test]
    fn shortening_counts_characters() {
        assert_eq!(truncate("用户身份", 4), "用户身份");
        assert_eq!(truncate("用户身份", 3), "用户…");
    }
}
