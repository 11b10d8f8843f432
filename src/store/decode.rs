//! Decodes the values that columns hold as text. A failure is the store's fault, not the caller's.

use std::error::Error as StdError;
use std::fmt::Display;
use std::str::FromStr;

use serde::de::DeserializeOwned;

use crate::error::{Result, damaged_value_error};

/// Decodes JSON from a column. `subject` names the value in the error, as in "a worker's settings".
pub fn decode_json<T: DeserializeOwned>(json: &str, subject: impl Display) -> Result<T> {
    serde_json::from_str(json).map_err(|error| damaged_value_error(subject, error))
}

/// Parses a name, a URL or another value from a column. `subject` names the value in the error.
pub fn decode_text<T>(text: &str, subject: impl Display) -> Result<T>
where
    T: FromStr<Err: StdError + Send + Sync + 'static>,
{
    text.parse().map_err(|error| damaged_value_error(subject, error))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::model::name::Name;

    #[test]
    fn damaged_json_is_named_but_not_quoted() {
        let error = decode_json::<u8>(r#""secret""#, "a count").unwrap_err();
        assert_eq!(error.kind, ErrorKind::Damaged);
        assert_eq!(error.message, "the store's copy of a count is damaged");
        assert!(error.source().unwrap().is::<serde_json::Error>());
    }

    #[test]
    fn a_damaged_name_gets_no_advice_on_choosing_names() {
        let error = decode_text::<Name>("Not a name!", "a role's name").unwrap_err();
        assert_eq!(error.kind, ErrorKind::Damaged);
        assert_eq!(error.hints, ["run `cyborgy doctor` to check the store"]);
    }
}
