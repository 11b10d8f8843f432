//! Turns an API's HTTP response into the answer that a caller gets, with the credential redacted.

use std::collections::BTreeMap;

use reqwest::Response;
use reqwest::header::{CONTENT_TYPE, HeaderName, LOCATION};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::redact::Redactor;
use crate::error::{Error, Result};
use crate::model::{event, text};
use crate::openapi::{self, NextPage};
use crate::sys::http;

/// The size to which a body is cut.
const MAX_BODY_BYTES: usize = 64 << 10;
/// The size of the largest JSON body that is read, in order to cut it. Other text needs no more
/// than what is kept.
const MAX_READ_JSON_BYTES: usize = 16 << 20;
const MAX_HEADERS: usize = 24;
const MAX_HEADER_BYTES: usize = 4 << 10;
/// The number of decimal digits that always survive being parsed as an `f64`.
const MAX_EXACT_DIGITS: usize = 15;

/// The response of an extension API, with the credential redacted.
#[derive(Debug, Serialize, Deserialize)]
pub struct ApiResponse {
    pub status: u16,
    /// The headers about pages, versions and rate limits, by their names in lowercase.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// The inputs that get the next page, if a `Link` header names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_inputs: Option<Map<String, Value>>,
    /// What the caller should know if there is a next page, but no such inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The `Location` header, which names a newly created resource or the target of a redirect that
    /// was not followed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    /// Whether the body was cut because it is too long.
    pub is_cut: bool,
    /// A sentence for each place in the body where something was left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The body as parsed JSON. It is a string instead if the body is not JSON, or if parsing would
    /// change it.
    pub body: Value,
}

impl ApiResponse {
    pub(super) fn set_next_page(&mut self, next_page: NextPage) {
        match next_page {
            NextPage::None => {}
            NextPage::Inputs(inputs) => self.next_inputs = Some(inputs),
            NextPage::Unreachable => {
                let note =
                    "This is not the last page, but no input leads to the `link` of the next.";
                self.note = Some(note.to_owned());
            }
        }
    }

    /// Returns the body for a person to read. JSON is pretty-printed.
    pub fn text(&self) -> String {
        match self.body.as_str() {
            Some(text) => text.to_owned(),
            None => format!("{:#}", self.body),
        }
    }
}

/// Reads a response. The result has no `next_inputs`.
pub async fn read(mut response: Response, redactor: &Redactor) -> Result<ApiResponse> {
    let header_text = |name: &HeaderName| {
        let values = response.headers().get_all(name).iter();
        let values: Vec<_> =
            values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        (!values.is_empty()).then(|| redactor.redact_start(&values.join(", "), MAX_HEADER_BYTES))
    };
    let names = response.headers().keys();
    let names = names.filter(|name| openapi::is_paging_or_rate_limit_header(name.as_str()));
    let headers = names
        .take(MAX_HEADERS)
        .map(|name| (redactor.redact(name.as_str()), header_text(name).unwrap_or_default()));
    let headers = headers.collect();
    let location = header_text(&LOCATION);
    let content_type = header_text(&CONTENT_TYPE).unwrap_or("unknown".to_owned());
    let status = response.status().as_u16();

    let mut bytes = Vec::new();
    let mut is_complete = true;
    while let Some(chunk) = response.chunk().await.map_err(http::request_error)? {
        bytes.extend(chunk);
        let text_limit = 2 * MAX_BODY_BYTES + redactor.margin_bytes();
        if bytes.len() > if starts_like_json(&bytes) { MAX_READ_JSON_BYTES } else { text_limit } {
            is_complete = false;
            break;
        }
    }
    let (body, left_out) = if looks_binary(&bytes) {
        (format!("(binary data of type {content_type}, not shown)").into(), Vec::new())
    } else if !is_complete && starts_like_json(&bytes) && is_json_type(&content_type) {
        let max_size = text::format_bytes(MAX_READ_JSON_BYTES as u64);
        (
            Value::Null,
            vec![format!("All of `body`, which is larger than {max_size}. Ask for less.")],
        )
    } else {
        // A large body takes long enough to hold up the server's other requests.
        let redactor = redactor.clone();
        let shortened = tokio::task::spawn_blocking(move || shorten_body(&bytes, &redactor)).await;
        shortened.map_err(|error| Error::failed("reading it was cut off").with_source(error))?
    };
    let is_cut = !left_out.is_empty();
    Ok(ApiResponse {
        status,
        headers,
        next_inputs: None,
        note: None,
        location,
        is_cut,
        left_out,
        body,
    })
}

/// Returns as much of a body as a caller gets, and a sentence about each part that was left out.
fn shorten_body(bytes: &[u8], redactor: &Redactor) -> (Value, Vec<String>) {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}');
    let to_body = |text: &str| {
        let text = redactor.redact(text);
        parse_json_losslessly(&text).unwrap_or(text.into())
    };
    if text.len() <= MAX_BODY_BYTES {
        return (to_body(text), Vec::new());
    }
    let cut_text = |text: &str, max_bytes| redactor.redact_start(text, max_bytes);
    match openapi::cut_json(text, MAX_BODY_BYTES, &cut_text) {
        Some(cut) => (to_body(&cut.json), cut.left_out),
        None => {
            let note = "`body` has only the start of the text.".to_owned();
            (cut_text(text, MAX_BODY_BYTES).into(), vec![note])
        }
    }
}

fn is_json_type(content_type: &str) -> bool {
    content_type.contains("/json") || content_type.contains("+json")
}

fn starts_like_json(bytes: &[u8]) -> bool {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    matches!(bytes.trim_ascii_start().first(), Some(b'{' | b'['))
}

/// Returns whether `bytes` holds control characters that do not occur in text. Backspace, escape
/// and whitespace characters are accepted as text.
fn looks_binary(bytes: &[u8]) -> bool {
    // The gap from 0x08 to 0x0d is backspace and whitespace, and 0x1b is escape.
    bytes.iter().any(|byte| matches!(byte, 0x00..=0x07 | 0x0e..=0x1a))
}

/// Parses `text` as JSON. Returns `None` if it is not JSON, if it is nested too deeply to be passed
/// on, or if parsing has changed one of its numbers.
fn parse_json_losslessly(text: &str) -> Option<Value> {
    let json: Value = serde_json::from_str(text).ok()?;
    if !event::is_within_depth_limit(&json) {
        return None;
    }
    let reserialized = json.to_string();
    let has_same_numbers = long_numbers(text).eq(long_numbers(&reserialized));
    has_same_numbers.then_some(json)
}

/// Returns the runs of digits and decimal points in `text` that are long enough for parsing to have
/// rounded them.
fn long_numbers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.')
        .filter(|number| number.len() > MAX_EXACT_DIGITS)
}
