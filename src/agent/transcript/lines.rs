//! Reads on in a JSON Lines file to which an agent appends.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use memchr::memmem;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::checksum::PrefixChecksum;
use super::{Cursor, Excerpt, Transcript};
use crate::error::{IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

/// The number of bytes after which an excerpt ends, so that memory does not grow with the file.
const EXCERPT_BYTES: u64 = 2 << 20;
const BUFFER_BYTES: usize = 128 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The reader of one agent's lines. It is saved in the cursor between two excerpts.
pub trait LineReader: Default + Serialize + DeserializeOwned {
    fn read_line(&mut self, line: &Value, excerpt: &mut Excerpt);

    /// Returns whether a line can be seen to hold nothing of use. That saves parsing it.
    fn can_skip(_line: &[u8]) -> bool {
        false
    }

    /// Returns whether the last lines are pieces of a text that later lines may continue. Those are
    /// read again next time, so that no word or secret is cut in two.
    fn is_inside_text(&self) -> bool {
        false
    }
}

/// Reads the next excerpt of a file with the reader `R`. If the file no longer has what was read
/// before `cursor`, it is read from its start.
pub fn read_lines<R: LineReader>(transcript: &Transcript, cursor: &Cursor) -> Result<Excerpt> {
    let read = || {
        let file = fs::open_no_follow(&transcript.path, OpenOptions::new().read(true))?;
        let mut cursor = cursor.clone();
        if !cursor.checksum.verify_or_reset(&file, cursor.offset)? {
            cursor = Cursor { checksum: cursor.checksum, ..Cursor::default() };
        }
        let mut excerpt = Excerpt::new(transcript, cursor);
        fill_excerpt::<R>(&file, &mut excerpt)?;
        io::Result::Ok(excerpt)
    };
    read().io_context("read", &transcript.path)
}

fn fill_excerpt<R: LineReader>(mut file: &File, excerpt: &mut Excerpt) -> io::Result<()> {
    let mut reader: R = serde_json::from_value(excerpt.cursor.state.take()).unwrap_or_default();
    let start = file.seek(SeekFrom::Start(excerpt.cursor.offset))?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, file);
    let mut offset = start;
    let mut checksum = excerpt.cursor.checksum;
    let mut complete_event_count = 0;
    let mut line = Vec::new();
    while !excerpt.has_more {
        let mut length = read_line(&mut input, &mut line, &mut checksum)?;
        let is_complete = line.ends_with(b"\n");
        let content = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii();

        if !is_complete && length == limits::TRANSCRIPT_RECORD_BYTES.max {
            while !line.is_empty() && !line.ends_with(b"\n") {
                length += read_line(&mut input, &mut line, &mut checksum)?;
            }
            excerpt.skipped_count += 1;
        } else if !(is_complete && (content.is_empty() || R::can_skip(content))) {
            match parse_line(content) {
                Ok(record @ Value::Object(_)) => reader.read_line(&record, excerpt),
                _ if is_complete => excerpt.skipped_count += 1,
                // This is the end of the file, where the agent may be in the middle of a line.
                _ => break,
            }
        }

        offset += length as u64;
        if !reader.is_inside_text() {
            excerpt.cursor.offset = offset;
            excerpt.cursor.checksum = checksum;
            complete_event_count = excerpt.events.len();
            excerpt.has_more = offset - start >= EXCERPT_BYTES;
        }
    }
    excerpt.events.truncate(complete_event_count);
    excerpt.cursor.state = serde_json::to_value(reader)?;
    Ok(())
}

/// Replaces `line` with the next line, or with as much of it as the limit allows, and adds that to
/// `checksum`. Returns its length.
fn read_line(
    input: &mut impl BufRead,
    line: &mut Vec<u8>,
    checksum: &mut PrefixChecksum,
) -> io::Result<usize> {
    line.clear();
    input.take(limits::TRANSCRIPT_RECORD_BYTES.max as u64).read_until(b'\n', line)?;
    checksum.extend(line);
    Ok(line.len())
}

/// Parses a line. JavaScript writes half of a surrogate pair as an escape, as when it has cut a text
/// inside an emoji. That is no valid text, so such an escape becomes the replacement character.
fn parse_line(line: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(line).or_else(|_| {
        let mut repaired = line.to_vec();
        let mut pair_end = 0;
        for start in memmem::find_iter(line, br"\ud") {
            match &line[start + 3..] {
                _ if start < pair_end => {}
                [b'8' | b'9' | b'a' | b'b', _, _, b'\\', b'u', b'd', b'c'..=b'f', ..] => {
                    pair_end = start + 12;
                }
                [b'8' | b'9' | b'a'..=b'f', _, _, ..] => {
                    repaired[start..start + 6].copy_from_slice(br"\ufffd");
                }
                _ => {}
            }
        }
        serde_json::from_slice(&repaired)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_surrogate_pair_is_replaced_and_a_whole_one_is_kept() {
        assert_eq!(parse_line(br#""\ud83d\ude00 \ud83d""#).unwrap(), "😀 \u{fffd}");
    }
}
