//! An OpenAI-compatible chat endpoint.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use url::Url;

use super::config::{self, VerifierConfig};
use crate::error::{Error, Result};
use crate::model::event::{Event, TokenUsage, TurnOutcome};
use crate::model::mask::Secrets;
use crate::model::{limits, text};
use crate::pipeline::journal::AttemptLog;
use crate::pipeline::outcome::AttemptError;
use crate::sys::{env, http};

const PATH: &str = "/chat/completions";
const TIMEOUT: Duration = Duration::from_secs(120);

/// The pauses before a request is repeated, where a rate limit does not say how long to wait.
const RATE_LIMIT_PAUSES: [u64; 3] = [1, 2, 4];
/// A limit for each minute is worth waiting out.
const LONGEST_PAUSE_SECONDS: u64 = 60;
const OPENAI_HOST: &str = "api.openai.com";

pub struct ChatEndpoint {
    client: Client,
    url: Url,
    key: String,
    model: String,
}

struct Reply {
    status: StatusCode,
    retry_after: Option<u64>,
    answer: Value,
}

impl ChatEndpoint {
    pub fn new(llm: &VerifierConfig) -> Result<Self> {
        let key = llm.api_key.clone().ok_or_else(|| match llm.is_url_from_project {
            true => Error::invalid(
                "it needs the verifier, whose address this project's .cybervisor/config.yaml \
                 chose; your key is not sent there",
            )
            .hint("if you trust that address, set CYBERVISOR_LLM_BASE_URL to it"),
            false => Error::invalid(
                "it has no contract, so it needs the verifier, and that has no API key",
            )
            .hint(format!(
                "in ~/.cybervisor/config.yaml write `llm: {{api_key: KEY, model: MODEL}}`, or \
                 `llm: {{agent: claude}}` to use an agent's login; in CI set {}",
                env::VERIFIER_KEY
            )),
        })?;
        let mut url =
            config::parse_base_url(llm.base_url.as_deref().unwrap_or(config::DEFAULT_BASE_URL))?;
        url.set_path(&format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH)));
        let model = llm.model.clone().unwrap_or_else(|| config::AUTO_MODEL.to_owned());
        if url.host_str() == Some(OPENAI_HOST) && model == config::AUTO_MODEL {
            let hint = "in ~/.cybervisor/config.yaml give `llm:` one of its ids as `model`, or set \
                        CYBERVISOR_LLM_MODEL; for another service, set `base_url`";
            let message =
                "it needs the verifier, and OpenAI has no model `auto`, which is the default";
            return Err(Error::invalid(message).hint(hint));
        }
        let client = http::client_for(&url.origin().ascii_serialization().parse()?)?;
        Ok(Self { client, url, key, model })
    }

    /// `Setback::Failed` is worth another try.
    pub async fn complete(
        &self,
        system: &str,
        user: &str,
        transcript: &AttemptLog<'_>,
    ) -> Result<String, AttemptError> {
        let messages = [
            json!({"role": "system", "content": system}),
            json!({"role": "user", "content": user}),
        ];
        let body = json!({"model": self.model, "messages": messages});
        let mut reply = self.post(&body).await;
        for usual_pause in RATE_LIMIT_PAUSES {
            let Some(seconds) = reply.as_ref().ok().and_then(|reply| reply.pause(usual_pause))
            else {
                break;
            };
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            reply = self.post(&body).await;
        }
        let Reply { status, retry_after, answer } =
            reply.map_err(|error| AttemptError::Retryable(error.message))?;

        let words = error_text(&answer).map(|words| format!(": {}", text::truncate(&words, 300)));
        let trouble = format!(
            "{} answered {status}{}",
            self.url.origin().ascii_serialization(),
            words.unwrap_or_default()
        );
        match status {
            // This may be about the key, the model, the region or the text that was sent.
            StatusCode::FORBIDDEN => Err(Error::failed(format!(
                "the verifier refuses the request: {trouble}"
            ))
            .hint("clear that cause, or choose another verifier; then run `cybervisor resume`")
            .into()),
            StatusCode::UNAUTHORIZED => {
                Err(Error::failed(format!("the verifier rejects the key: {trouble}"))
                    .hint(config::CHECK_CONFIG_HINT)
                    .into())
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYMENT_REQUIRED => {
                let resets_at = retry_after.and_then(|seconds| {
                    Timestamp::from_second(
                        Timestamp::now().as_second().checked_add_unsigned(seconds)?,
                    )
                    .ok()
                });
                Err(AttemptError::usage_limit(format!(
                    "the verifier {}",
                    TurnOutcome::UsageLimited { reason: trouble, resets_at }
                )))
            }
            status if !status.is_success() => Err(AttemptError::Retryable(trouble)),
            _ => {
                let (input, output) = (
                    answer["usage"]["prompt_tokens"].as_u64(),
                    answer["usage"]["completion_tokens"].as_u64(),
                );
                transcript.log_event(&Event::Tokens(TokenUsage {
                    input,
                    output,
                    ..TokenUsage::default()
                }))?;
                Ok(message_text(&answer))
            }
        }
    }

    async fn post(&self, body: &Value) -> Result<Reply> {
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).bearer_auth(&self.key);
        let response = request.json(body).send().await.map_err(http::request_error)?;
        let (status, retry_after) = (response.status(), response.headers().get(RETRY_AFTER));
        let retry_after = retry_after.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let mut answer = serde_json::from_slice(
            &http::read_body(response, limits::VERIFIER_RESPONSE_BYTES, |_| ()).await?,
        )
        .unwrap_or_default();
        // Before any of it is cut short, which could leave half a key.
        Secrets::from_env_vars([(env::VERIFIER_KEY, &*self.key)]).mask_json(&mut answer);
        let is_empty_success = status.is_success() && message_text(&answer).is_empty();
        let status = reported_status(&answer).filter(|_| is_empty_success).unwrap_or(status);
        Ok(Reply { status, retry_after, answer })
    }
}

impl Reply {
    /// Returns the seconds to wait before asking again, if that may help.
    fn pause(&self, usual: u64) -> Option<u64> {
        let is_out_of_credit = self.answer["error"]["code"] == "insufficient_quota";
        let seconds = match self.status {
            StatusCode::TOO_MANY_REQUESTS if !is_out_of_credit => self.retry_after.unwrap_or(usual),
            // Without that header it is tried again like any other failure.
            StatusCode::SERVICE_UNAVAILABLE => self.retry_after?,
            _ => return None,
        };
        (seconds <= LONGEST_PAUSE_SECONDS).then_some(seconds)
    }
}

/// Returns the error in an answer. A gateway may put it in a choice, and Google wraps it in a list.
fn error_in(answer: &Value) -> Option<&Value> {
    [&answer["error"], &answer["choices"][0]["error"], &answer[0]["error"]]
        .into_iter()
        .find(|error| !error.is_null())
}

/// Returns the status of an error that a gateway sent after it had already answered 200.
fn reported_status(answer: &Value) -> Option<StatusCode> {
    let code = error_in(answer)?["code"].as_u64().and_then(|code| u16::try_from(code).ok());
    let status = code
        .filter(|code| (400..600).contains(code))
        .and_then(|code| StatusCode::from_u16(code).ok());
    Some(status.unwrap_or(StatusCode::BAD_GATEWAY))
}

fn error_text(answer: &Value) -> Option<String> {
    let error = error_in(answer).unwrap_or(answer);
    let message =
        [error, &error["message"], &error["detail"]].into_iter().find_map(Value::as_str)?;
    // OpenRouter gives the provider's own error, or the reasons of its moderation, beside its message.
    let cause = ["raw", "reasons"]
        .map(|key| &error["metadata"][key])
        .into_iter()
        .find(|cause| !cause.is_null());
    Some(match cause {
        Some(Value::String(cause)) => format!("{message}: {cause}"),
        Some(cause) => format!("{message} {cause}"),
        None => message.to_owned(),
    })
}

/// Reads a message's content: a string, or a list of parts in which reasoning has another type.
fn message_text(answer: &Value) -> String {
    match &answer["choices"][0]["message"]["content"] {
        Value::Array(parts) => {
            let texts = parts.iter().filter(|part| part["type"] == "text");
            texts.filter_map(|part| part["text"].as_str()).collect()
        }
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}
