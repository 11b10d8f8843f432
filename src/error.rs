//! Defines the crate's only error type, which says what failed and what to do next.

use std::fmt;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A result whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error to show to a user or an agent. A server also sends it to its clients in this form.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// A description of what failed.
    pub message: String,
    /// Advice on what to do next.
    pub hint: Option<String>,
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
    /// A server or a database does not respond. A later retry may succeed.
    Unavailable,
    /// A row in Cyborgy's own store is corrupt and cannot be read.
    Damaged,
    /// The operation failed for any other reason.
    Failed,
}

impl Error {
    /// Creates an error that has no hint.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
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

    /// Sets the advice on what to do next, replacing any earlier hint.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Prefixes the message with the file, line or other thing that the error is about.
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Returns the code with which the process exits after this error. As in a shell, 2 means wrong
    /// usage and 127 means that a program was not found.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Usage => 2,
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
        if let Some(hint) = &self.hint {
            write!(f, "\nhint: {hint}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::invalid(error.to_string())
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
            match error.kind() {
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
            }
        })
    }
}
