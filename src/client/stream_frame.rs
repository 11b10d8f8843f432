//! Encodes the WebSocket messages of an op stream, on which a client sends its frequent ops.
//!
//! A message is `ID LABEL JSON`. A request's label is the op's name, and a response's is a
//! [`Status`]. Responses come in any order, each with the id of its request.

use strum::{EnumString, IntoStaticStr};

/// The URL path at which a stream is opened.
pub const STREAM_PATH: &str = "/api/stream";
/// The size of the largest JSON that goes on a stream. A larger one gets a request of its own, so
/// that it never holds up a lease's renewal.
pub const MAX_JSON_BYTES: usize = 32 << 10;
/// The size of the largest message, which leaves room for its id and its label.
pub const MAX_MESSAGE_BYTES: usize = MAX_JSON_BYTES + 256;
/// The size of each end's read buffer. A server has one for each of thousands of streams.
pub const READ_BUFFER_BYTES: usize = 1024;

/// What the JSON of a response is.
#[derive(Debug, Clone, Copy, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Status {
    Output,
    Error,
    /// There is no JSON. The client has to send the op again, as a request of its own.
    UseRequest,
}

#[derive(Debug, PartialEq)]
pub struct Frame<'a> {
    pub id: u64,
    pub label: &'a str,
    pub json: &'a [u8],
}

impl<'a> Frame<'a> {
    pub fn encode(&self) -> Vec<u8> {
        [format!("{} {} ", self.id, self.label).as_bytes(), self.json].concat()
    }

    pub fn decode(message: &'a [u8]) -> Option<Self> {
        let mut parts = message.splitn(3, |byte| *byte == b' ');
        let id = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
        let label = str::from_utf8(parts.next()?).ok()?;
        Some(Self { id, label, json: parts.next()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_frame_reads_back(id: u64, label in "[a-z/-]{0,20}", json: Vec<u8>) {
            let frame = Frame { id, label: &label, json: &json };
            let message = frame.encode();
            prop_assert_eq!(Frame::decode(&message), Some(frame));
        }

        #[test]
        fn a_message_with_no_number_is_refused(message in "[a-z][ -~]{0,20}|[0-9]{0,5}( [a-z]*)?") {
            prop_assert_eq!(Frame::decode(message.as_bytes()), None);
        }
    }
}
