//! Defines the form in which a file's bytes travel inside an operation or a dump.

use serde::{Deserialize, Serialize};

/// The bytes of a file, which are serialized as a hex string.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileContent(#[serde(with = "hex")] pub Vec<u8>);
