//! Encodes a block's events for the index, and decodes them.
//!
//! A search decodes a few blocks for each hit, so they are in a binary format and not in JSON. Any
//! change to [`Record`] needs a new format of the index.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::block::{self, BLOCK_TEXT_BYTES};
use super::damaged_error;
use crate::agent::transcript::TimedEvent;
use crate::error::{Error, Result};
use crate::model::event::{Event, TurnOutcome};

/// The fastest level that does not use a fixed code, which compresses prose poorly.
const COMPRESSION_LEVEL: u32 = 2;

/// An event as it is stored, with its time in microseconds.
#[derive(Serialize, Deserialize)]
struct Record<'a> {
    at_micros: i64,
    #[serde(borrow)]
    content: Content<'a>,
}

/// The kinds of event that [`block::keep`] keeps.
#[derive(Serialize, Deserialize)]
enum Content<'a> {
    Prompt(&'a str),
    Text(&'a str),
    Notice(&'a str),
    ToolCall { name: &'a str, summary: &'a str },
    Failure(&'a str),
}

impl<'a> Record<'a> {
    /// Returns the record of an event. Fails if it is of a kind that is not kept.
    fn new(TimedEvent { at, event }: &'a TimedEvent) -> Result<Self> {
        let content = match event {
            Event::Prompt { text } => Content::Prompt(text),
            Event::Text { text } => Content::Text(text),
            Event::Notice { text } => Content::Notice(text),
            Event::ToolCall { name, .. } => {
                Content::ToolCall { name, summary: block::searchable_text(event) }
            }
            Event::TurnEnded { outcome: TurnOutcome::Failed { reason, .. } } => {
                Content::Failure(reason)
            }
            _ => return Err(Error::failed("the history cannot store this kind of event")),
        };
        Ok(Self { at_micros: at.as_microsecond(), content })
    }

    fn to_event(&self) -> TimedEvent {
        let event = match self.content {
            Content::Prompt(text) => Event::Prompt { text: text.to_owned() },
            Content::Text(text) => Event::Text { text: text.to_owned() },
            Content::Notice(text) => Event::Notice { text: text.to_owned() },
            Content::ToolCall { name, summary } => {
                Event::ToolCall { id: String::new(), name: name.to_owned(), input: summary.into() }
            }
            Content::Failure(reason) => Event::TurnEnded { outcome: TurnOutcome::failed(reason) },
        };
        TimedEvent { at: Timestamp::from_microsecond(self.at_micros).unwrap_or_default(), event }
    }
}

/// Encodes events that [`block::keep`] has returned.
pub fn encode(events: &[TimedEvent]) -> Result<Vec<u8>> {
    let failed = |error: &dyn std::error::Error| {
        Error::failed(format!("cannot compress a conversation: {error}"))
    };
    let records: Vec<_> = events.iter().map(Record::new).collect::<Result<_>>()?;
    let buffer = Vec::with_capacity(2 * BLOCK_TEXT_BYTES);
    let bytes = postcard::to_extend(&records, buffer).map_err(|error| failed(&error))?;
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(COMPRESSION_LEVEL));
    encoder.write_all(&bytes).and_then(|()| encoder.finish()).map_err(|error| failed(&error))
}

pub fn decode(block: &[u8]) -> Result<Vec<TimedEvent>> {
    let mut bytes = Vec::with_capacity(2 * BLOCK_TEXT_BYTES);
    DeflateDecoder::new(block).read_to_end(&mut bytes).map_err(|_| damaged_error())?;
    match postcard::take_from_bytes::<Vec<Record<'_>>>(&bytes) {
        Ok((records, [])) => Ok(records.iter().map(Record::to_event).collect()),
        _ => Err(damaged_error()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::error::ErrorKind;
    use crate::model::mask::Secrets;

    /// Returns one kept event of each kind, all of which have `text`.
    fn kept_events(text: &str) -> Vec<TimedEvent> {
        let text = text.to_owned();
        let input = json!({"command": text});
        let events = [
            Event::Prompt { text: text.clone() },
            Event::Text { text: text.clone() },
            Event::Notice { text: text.clone() },
            Event::ToolCall { id: String::new(), name: "Bash".to_owned(), input },
            Event::TurnEnded { outcome: TurnOutcome::failed(text) },
        ];
        let at = "2026-12-01T10:00:00.123456Z".parse().unwrap();
        let keep = |event| block::keep(event, &Secrets::default()).unwrap();
        events.map(|event| TimedEvent { at, event: keep(event) }).into()
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn every_kind_of_kept_event_is_decoded_as_it_was(text in ".{0,200}") {
            let events = kept_events(&text);
            prop_assert_eq!(decode(&encode(&events).unwrap()).unwrap(), events);
        }

        #[test]
        fn a_block_that_is_cut_short_is_reported(text in ".{0,200}", cut: prop::sample::Index) {
            let block = encode(&kept_events(&text)).unwrap();
            // The last bytes may hold only the mark that ends the stream.
            let error = decode(&block[..cut.index(block.len() - 2)]).unwrap_err();
            prop_assert_eq!(error.kind, ErrorKind::Damaged);
        }
    }
}
