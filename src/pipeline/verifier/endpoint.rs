//! Implements the verifier's client for an OpenAI-compatible chat completions endpoint.
//!
//! The verifier is the model that judges a stage's work. This file retries only the API calls for
//! which the endpoint asks for a short wait. The verifier retries other failures itself.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use url::Url;

use crate::error::{Error, Result};
use crate::model::event::{Event, TokenUsage, TurnOutcome};
use crate::model::mask::Secrets;
use crate::model::{limits, text};
use crate::pipeline::config::verifier_config::{self, VerifierConfig};
use crate::pipeline::graph::outcome::{AttemptError, UsageLimit};
use crate::pipeline::run_dir::journal::AttemptLog;
use crate::sys::{env, http};

const COMPLETIONS_PATH: &str = "/chat/completions";
const OPENAI_HOST: &str = "api.openai.com";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// The delay before each retry of a rate-limited request whose response has no `Retry-After`
/// header. The length of the list is the maximum number of retries.
const RETRY_BACKOFF_SECONDS: [u64; 3] = [1, 2, 4];
/// The longest delay before a retry. It is long enough to wait out a per-minute rate limit.
const MAX_RETRY_DELAY_SECONDS: u64 = 60;
/// The length to which the endpoint's error message is truncated.
const MAX_ERROR_MESSAGE_CHARS: usize = 300;
/// The HTTP status codes of client and server errors.
const HTTP_ERROR_CODES: Range<u16> = 400..600;

/// A client for one model at an OpenAI-compatible chat completions endpoint.
pub struct ChatEndpoint {
    client: Client,
    url: Url,
    api_key: String,
    model: String,
}

/// A response from the endpoint.
struct ChatResponse {
    /// The HTTP status, or the status of the error that a gateway sent in a successful response.
    status: StatusCode,
    /// The value of the `Retry-After` header, if it is a number.
    retry_after_seconds: Option<u64>,
    /// The body with the API key masked. It is null if the body is not JSON.
    body: Value,
}

impl ChatEndpoint {
    /// Creates a client from the verifier's settings, without sending a request. Fails if the
    /// settings lack an API key, a valid URL or a usable model.
    pub fn new(settings: &VerifierConfig) -> Result<Self> {
        let Some(api_key) = settings.api_key.clone() else {
            return Err(missing_api_key_error(settings));
        };

        let base_url = settings.base_url.as_deref().unwrap_or(verifier_config::DEFAULT_BASE_URL);
        let mut url = verifier_config::parse_base_url(base_url)?;
        // The user may have given the full URL of the endpoint as the base URL.
        let base_path = url.path().trim_end_matches('/').trim_end_matches(COMPLETIONS_PATH);
        let path = format!("{base_path}{COMPLETIONS_PATH}");
        url.set_path(&path);

        let model =
            settings.model.clone().unwrap_or_else(|| verifier_config::AUTO_MODEL.to_owned());
        if url.host_str() == Some(OPENAI_HOST) && model == verifier_config::AUTO_MODEL {
            let message =
                "it needs the verifier, and OpenAI has no model `auto`, which is the default";
            let hint = "in ~/.cybervisor/config.yaml give `llm:` one of its ids as `model`, or set \
                        CYBERVISOR_LLM_MODEL; for another service, set `base_url`";
            return Err(Error::invalid(message).hint(hint));
        }

        let origin = url.origin().ascii_serialization().parse()?;
        let client = http::client_for(&origin)?;
        Ok(Self { client, url, api_key, model })
    }

    /// Sends a system and a user message, logs the token usage, and returns the model's reply.
    ///
    /// The error is [`AttemptError::Retryable`] if sending the request again may help.
    pub async fn complete(
        &self,
        system_message: &str,
        user_message: &str,
        attempt_log: &AttemptLog<'_>,
    ) -> Result<String, AttemptError> {
        let request_body = json!({
            "model": self.model,
            "messages": [
                {"role": "system", "content": system_message},
                {"role": "user", "content": user_message},
            ],
        });
        let response = self
            .post_with_retries(&request_body)
            .await
            .map_err(|error| AttemptError::Retryable(error.message))?;
        if !response.status.is_success() {
            return Err(self.error_for_response(&response));
        }

        let usage = &response.body["usage"];
        let tokens = TokenUsage {
            input: usage["prompt_tokens"].as_u64(),
            output: usage["completion_tokens"].as_u64(),
            ..TokenUsage::default()
        };
        attempt_log.log_event(&Event::Tokens(tokens))?;
        Ok(message_text(&response.body))
    }

    /// Sends a request, and retries it a few times while the endpoint asks for a short wait.
    /// Returns the last response.
    async fn post_with_retries(&self, request_body: &Value) -> Result<ChatResponse> {
        let mut response = self.post(request_body).await?;
        for backoff_seconds in RETRY_BACKOFF_SECONDS {
            let Some(delay) = response.retry_delay(backoff_seconds) else { break };
            tokio::time::sleep(delay).await;
            response = self.post(request_body).await?;
        }
        Ok(response)
    }

    async fn post(&self, request_body: &Value) -> Result<ChatResponse> {
        let request = self
            .client
            .post(self.url.clone())
            .timeout(REQUEST_TIMEOUT)
            .bearer_auth(&self.api_key)
            .json(request_body);
        let response = request.send().await.map_err(http::request_error)?;
        let mut status = response.status();
        let retry_after = response.headers().get(RETRY_AFTER);
        let retry_after_seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());

        let bytes = http::read_body(response, limits::VERIFIER_RESPONSE_BYTES, |_| ()).await?;
        let mut body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        // The API key is masked first, because truncation could cut it and leave half unmasked.
        Secrets::from_env_vars([(env::VERIFIER_KEY, self.api_key.as_str())]).mask_json(&mut body);

        let is_empty_success = status.is_success() && message_text(&body).is_empty();
        if is_empty_success && let Some(error_status) = embedded_error_status(&body) {
            status = error_status;
        }
        Ok(ChatResponse { status, retry_after_seconds, body })
    }

    /// Returns the error for an unsuccessful response. A refusal, a rejected key and a usage limit
    /// end the run. Any other error can be retried.
    fn error_for_response(&self, response: &ChatResponse) -> AttemptError {
        let origin = self.url.origin().ascii_serialization();
        let mut reason = format!("{origin} answered {}", response.status);
        if let Some(message) = error_message(&response.body) {
            reason += &format!(": {}", text::truncate(&message, MAX_ERROR_MESSAGE_CHARS));
        }
        match response.status {
            // The cause may be the key, the model, the region or the text that was sent, so the
            // hint cannot be specific.
            StatusCode::FORBIDDEN => {
                let message = format!("the verifier refuses the request: {reason}");
                let hint =
                    "clear that cause, or choose another verifier; then run `cybervisor resume`";
                Error::failed(message).hint(hint).into()
            }
            StatusCode::UNAUTHORIZED => {
                let message = format!("the verifier rejects the key: {reason}");
                Error::failed(message).hint(verifier_config::CHECK_CONFIG_HINT).into()
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYMENT_REQUIRED => {
                let resets_at = response.retry_after_seconds.and_then(timestamp_after_seconds);
                let outcome = TurnOutcome::UsageLimited { reason, resets_at };
                let message = format!("the verifier {outcome}");
                AttemptError::UsageLimit(UsageLimit { agent: None, message, resets_at })
            }
            _ => AttemptError::Retryable(reason),
        }
    }
}

impl ChatResponse {
    /// Returns how long to wait before a retry, or `None` if a short wait would not help.
    ///
    /// `backoff_seconds` is the delay for a rate limit that has no `Retry-After` header.
    fn retry_delay(&self, backoff_seconds: u64) -> Option<Duration> {
        let is_out_of_credit = self.body["error"]["code"] == "insufficient_quota";
        let seconds = match self.status {
            StatusCode::TOO_MANY_REQUESTS if !is_out_of_credit => {
                self.retry_after_seconds.unwrap_or(backoff_seconds)
            }
            // Without a `Retry-After` header, the verifier retries this like any other failure.
            StatusCode::SERVICE_UNAVAILABLE => self.retry_after_seconds?,
            _ => return None,
        };
        if seconds > MAX_RETRY_DELAY_SECONDS {
            return None;
        }
        Some(Duration::from_secs(seconds))
    }
}

fn missing_api_key_error(settings: &VerifierConfig) -> Error {
    if settings.is_url_from_project {
        let message = "it needs the verifier, whose address this project's .cybervisor/config.yaml \
                       chose; your key is not sent there";
        let hint = "if you trust that address, set CYBERVISOR_LLM_BASE_URL to it";
        return Error::invalid(message).hint(hint);
    }
    let message = "it has no contract, so it needs the verifier, which has no API key";
    let hint = format!(
        "in ~/.cybervisor/config.yaml write `llm: {{api_key: KEY, model: MODEL}}`, or \
         `llm: {{agent: claude}}` to use an agent's login; in CI set {}",
        env::VERIFIER_KEY
    );
    Error::invalid(message).hint(hint)
}

/// Returns the time that is `seconds` from now, or `None` if that time is out of range.
fn timestamp_after_seconds(seconds: u64) -> Option<Timestamp> {
    let unix_seconds = Timestamp::now().as_second().checked_add_unsigned(seconds)?;
    Timestamp::from_second(unix_seconds).ok()
}

/// Returns the error in a response body. It is usually at the top level, but a gateway may put it
/// in the first choice, and Google wraps the whole body in a list.
fn find_error(body: &Value) -> Option<&Value> {
    let candidates = [&body["error"], &body["choices"][0]["error"], &body[0]["error"]];
    candidates.into_iter().find(|error| !error.is_null())
}

/// Returns the status of an error that a gateway put in the body after it had already sent 200 OK.
/// An error whose code is not an HTTP error status counts as 502 Bad Gateway.
fn embedded_error_status(body: &Value) -> Option<StatusCode> {
    let error = find_error(body)?;
    if let Some(code) = error["code"].as_u64()
        && let Ok(code) = u16::try_from(code)
        && HTTP_ERROR_CODES.contains(&code)
        && let Ok(status) = StatusCode::from_u16(code)
    {
        return Some(status);
    }
    Some(StatusCode::BAD_GATEWAY)
}

/// Returns the error message in a response body, followed by its cause if the body gives one.
fn error_message(body: &Value) -> Option<String> {
    let error = find_error(body).unwrap_or(body);
    let message =
        [error, &error["message"], &error["detail"]].into_iter().find_map(Value::as_str)?;
    // Next to its own message, OpenRouter gives the provider's error in `raw`, or the reasons why
    // its moderation refused the request in `reasons`.
    let metadata = &error["metadata"];
    let cause = [&metadata["raw"], &metadata["reasons"]].into_iter().find(|cause| !cause.is_null());
    match cause {
        Some(Value::String(cause)) => Some(format!("{message}: {cause}")),
        Some(cause) => Some(format!("{message} {cause}")),
        None => Some(message.to_owned()),
    }
}

/// Returns the text of the model's reply. The content is either a string or a list of parts. Only
/// parts of the type `text` are used, which leaves out the model's reasoning.
fn message_text(body: &Value) -> String {
    match &body["choices"][0]["message"]["content"] {
        Value::Array(parts) => parts
            .iter()
            .filter(|part| part["type"] == "text")
            .filter_map(|part| part["text"].as_str())
            .collect(),
        content => content.as_str().unwrap_or_default().to_owned(),
    }
}
