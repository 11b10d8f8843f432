//! Defines the crate's only error type, which says what failed and what to do next.

use std::error::Error as StdError;
use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error to show to a user or an agent. A server also sends it to its clients, as JSON.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "WireError", into = "WireError")]
pub struct Error {
    pub kind: ErrorKind,
    /// A description of what failed.
    pub message: String,
    /// Advice on what to do next, in the order in which it was added.
    pub hints: Vec<String>,
    /// The underlying error. Its text may quote a secret, so it is never serialized or printed.
    pub source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The JSON form of an [`Error`]. Older releases read it, so its fields must not change.
#[derive(Serialize, Deserialize)]
struct WireError {
    kind: ErrorKind,
    message: String,
    /// The hints, one on each line.
    hint: Option<String>,
}

/// The category of an error, which determines the exit code and the HTTP status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The command line is wrong.
    Usage,
    /// An input is malformed or not acceptable.
    Invalid,
    /// Something that the caller named does not exist.
    NotFound,
    /// The request conflicts with the current state.
    Conflict,
    /// An input exceeds a limit.
    TooLarge,
    /// The agent's executable cannot be found.
    AgentMissing,
    /// The caller's credentials are missing or not valid.
    Unauthenticated,
    /// The caller is not allowed to do this.
    Forbidden,
    /// The caller has made too many attempts and is rate limited.
    Throttled,
    /// An agent's account has reached a usage limit.
    UsageLimit,
    /// A server or a database does not respond. A later retry may succeed.
    Unavailable,
    /// A row in Cyborgy's own store is corrupt and cannot be read.
    Damaged,
    /// The operation failed for any other reason. A kind from a newer release decodes as this one.
    #[serde(other)]
    Failed,
}

impl Error {
    /// Creates an error that has no hint.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hints: Vec::new(), source: None }
    }

    /// Creates an [`ErrorKind::Usage`] error.
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// Creates an [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Creates an [`ErrorKind::NotFound`] error.
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    /// Creates an [`ErrorKind::Conflict`] error.
    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    /// Creates an [`ErrorKind::Failed`] error.
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// Adds advice on what to do next after any earlier hints, unless it is already among them.
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        let hint = hint.into();
        if !self.hints.contains(&hint) {
            self.hints.push(hint);
        }
        self
    }

    /// Makes `hint` the only hint. Use it where the earlier hints would be wrong or redundant.
    pub fn replace_hint(self, hint: impl Into<String>) -> Self {
        Self { hints: vec![hint.into()], ..self }
    }

    /// Returns the hints as one text with a line for each, or `None` if there are none.
    pub fn joined_hints(&self) -> Option<String> {
        if self.hints.is_empty() { None } else { Some(self.hints.join("\n")) }
    }

    /// Records the underlying error, which [`StdError::source`] then returns.
    pub fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// Prefixes the message with the file, line or other thing that the error is about.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Returns the code with which the process exits after this error. As in a shell, 2 means wrong
    /// usage and 127 means that a program was not found. 75 is `EX_TEMPFAIL`: try again later.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Usage => 2,
            ErrorKind::UsageLimit => 75,
            ErrorKind::AgentMissing => 127,
            ErrorKind::Invalid
            | ErrorKind::NotFound
            | ErrorKind::Conflict
            | ErrorKind::TooLarge
            | ErrorKind::Unauthenticated
            | ErrorKind::Forbidden
            | ErrorKind::Throttled
            | ErrorKind::Unavailable
            | ErrorKind::Damaged
            | ErrorKind::Failed => 1,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        for hint in &self.hints {
            write!(f, "\nhint: {hint}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    /// Leaves out the source, whose text may quote a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind)
            .field("message", &self.message)
            .field("hints", &self.hints)
            .finish_non_exhaustive()
    }
}

impl PartialEq for Error {
    /// Ignores the source, so that an error equals the copy that a client receives.
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message && self.hints == other.hints
    }
}

impl Eq for Error {}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        let source = self.source.as_deref()?;
        Some(source)
    }
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        let hint = error.joined_hints();
        Self { kind: error.kind, message: error.message, hint }
    }
}

impl From<WireError> for Error {
    fn from(wire: WireError) -> Self {
        let hints = wire.hint.unwrap_or_default().lines().map(str::to_owned).collect();
        Self { kind: wire.kind, message: wire.message, hints, source: None }
    }
}

impl From<serde_json::Error> for Error {
    /// Reports the JSON as invalid input. JSON from the store goes through `store::decode_json`
    /// instead, which reports it as damaged.
    fn from(error: serde_json::Error) -> Self {
        Self::invalid(error.to_string()).with_source(error)
    }
}

/// An extension trait that adds the failed action and its path to an I/O error.
pub trait IoContext<T> {
    /// Converts an I/O error to an [`Error`] that reads "cannot ACTION PATH: CAUSE", and adds a
    /// hint for the common causes.
    fn io_context(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let message = format!("cannot {action} {}: {error}", path.display());
            let converted = match error.kind() {
                io::ErrorKind::NotFound => Error::not_found(message).hint("check the path"),
                io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
                    Error::failed(message).hint("check its owner and permissions")
                }
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Error::failed(message).hint("free some disk space and try again")
                }
                io::ErrorKind::NotADirectory => Error::failed(message)
                    .hint("a file stands where a folder belongs: move it aside"),
                io::ErrorKind::IsADirectory => Error::invalid(message).hint("name a file"),
                _ => Error::failed(message),
            };
            converted.with_source(error)
        })
    }
}

/// Returns the error for a stored value that cannot be decoded. The message leaves out `source`,
/// which may quote the value.
pub fn damaged_value_error(
    subject: impl fmt::Display,
    source: impl StdError + Send + Sync + 'static,
) -> Error {
    Error::new(ErrorKind::Damaged, format!("the store's copy of {subject} is damaged"))
        .hint("run `cyborgy doctor` to check the store")
        .with_source(source)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn hints_accumulate_without_repeats_and_each_has_its_own_line() {
        let error = Error::failed("no").hint("first").hint("second").hint("first");
        assert_eq!(error.to_string(), "no\nhint: first\nhint: second");
    }

    #[test]
    fn replace_hint_drops_all_earlier_hints() {
        let error = Error::failed("no").hint("first").hint("second").replace_hint("third");
        assert_eq!(error.hints, ["third"]);
    }

    #[test]
    fn the_source_outlives_context_and_cloning() {
        let result: io::Result<()> = Err(io::ErrorKind::NotFound.into());
        let error = result.io_context("read", Path::new("a")).unwrap_err().with_context("b");
        let copy = error.clone();
        assert!(error.source().unwrap().is::<io::Error>());
        assert!(copy.source().unwrap().is::<io::Error>());

        let error = Error::from(serde_json::from_str::<u8>("{").unwrap_err());
        assert!(error.source().unwrap().is::<serde_json::Error>());
    }

    #[test]
    fn the_json_has_one_hint_string_or_null_and_no_source() {
        let error = Error::conflict("no").with_source(io::Error::other("secret"));
        let expected = json!({"kind": "conflict", "message": "no", "hint": null});
        assert_eq!(json!(error), expected);
        assert_eq!(serde_json::from_value::<Error>(expected).unwrap(), error);

        let error = error.hint("first").hint("second");
        let expected = json!({"kind": "conflict", "message": "no", "hint": "first\nsecond"});
        assert_eq!(json!(error), expected);
        assert_eq!(serde_json::from_value::<Error>(expected).unwrap(), error);
    }

    #[test]
    fn formatting_leaves_out_the_source() {
        let error = Error::failed("no").with_source(io::Error::other("secret"));
        assert!(!format!("{error} {error:?}").contains("secret"));
    }

    #[test]
    fn an_unknown_kind_decodes_as_a_plain_failure() {
        let json = json!({"kind": "newer", "message": "no", "hint": "wait", "extra": 1});
        let error: Error = serde_json::from_value(json).unwrap();
        assert_eq!(error, Error::failed("no").hint("wait"));
    }

    #[test]
    fn the_error_is_smaller_than_the_limit_of_result_large_err() {
        assert!(size_of::<Error>() < 128);
    }
}
