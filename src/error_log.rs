//! Logs the chain of errors that underlies a failure.
//!
//! The text of an underlying error may quote a URL with a key, a token, or a value from JSON or
//! SQL. The log therefore gets only facts that cannot hold input, such as codes and positions.

use std::error::Error as StdError;
use std::{io, iter};

use crate::error::Error;
use crate::store;

/// Logs the kind of `error` and its chain of sources at debug level, if it has a source.
pub fn log_sources(error: &Error) {
    if error.source.is_some() {
        tracing::debug!(
            kind = ?error.kind,
            sources = describe_sources(error),
            "the failure's causes"
        );
    }
}

/// Describes each source of `error`, from the outermost to the innermost.
fn describe_sources(error: &Error) -> String {
    let sources = iter::successors(error.source(), |&source| source.source());
    let descriptions: Vec<_> = sources.map(describe).collect();
    descriptions.join("; ")
}

/// Describes one error without quoting its text.
fn describe(source: &(dyn StdError + 'static)) -> String {
    if let Some(error) = source.downcast_ref::<io::Error>() {
        return match error.raw_os_error() {
            Some(code) => format!("I/O: {}", io::Error::from_raw_os_error(code)),
            None => format!("I/O: {}", error.kind()),
        };
    }
    if let Some(error) = source.downcast_ref::<serde_json::Error>() {
        let category = error.classify();
        return format!("JSON: {category:?} at line {} column {}", error.line(), error.column());
    }
    if let Some(description) = store::describe_sql_error(source) {
        return format!("SQL: {description}");
    }
    if let Some(error) = source.downcast_ref::<reqwest::Error>() {
        return format!("HTTP: {}", describe_http(error));
    }
    if let Some(error) = source.downcast_ref::<Error>() {
        return format!("{:?}", error.kind);
    }
    "another error".to_owned()
}

fn describe_http(error: &reqwest::Error) -> &'static str {
    if error.is_timeout() {
        "timed out"
    } else if error.is_connect() {
        "cannot connect"
    } else if error.is_redirect() {
        "cannot follow a redirect"
    } else if error.is_body() || error.is_decode() {
        "cannot transfer the body"
    } else {
        "the request failed"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::http;

    #[test]
    fn the_whole_chain_is_described_in_order() {
        let inner = Error::conflict("no").with_source(io::Error::from(io::ErrorKind::TimedOut));
        let error = Error::failed("no").with_source(inner);
        assert_eq!(describe_sources(&error), "Conflict; I/O: timed out");
    }

    #[test]
    fn no_description_quotes_the_text_of_a_source() {
        let json_error = serde_json::from_str::<u8>(r#""secret""#).unwrap_err();
        let url = "http://localhost/?key=secret".parse().unwrap();
        let client = reqwest::Client::builder().user_agent("\n").build();
        let http_error = client.unwrap_err().with_url(url);
        let cases = [
            (Error::from(json_error), "JSON: Data at line 1 column 8"),
            (http::request_error(http_error), "HTTP: the request failed; another error"),
            (Error::failed("no").with_source(io::Error::other("secret")), "I/O: other error"),
        ];
        for (error, expected) in cases {
            assert_eq!(describe_sources(&error), expected);
        }
    }
}
