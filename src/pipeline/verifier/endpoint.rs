//! An OpenAI-compatible chat endpoint.

use std::time::Duration;

use jiff::Timestamp;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use url::Url;

use super::llm::{self, Llm};
use crate::error::{Error, Result};
use crate::model::event::{Event, Outcome, Tokens};
use crate::model::mask::Secrets;
use crate::model::{limits, text};
use crate::pipeline::ending::Setback;
use crate::pipeline::journal::Transcript;
use crate::sys::{env, http};

const PATH: &str = "/chat/completions";
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Endpoint {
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

impl Endpoint {
    pub fn new(llm: &Llm) -> Result<Self> {
        let key = llm.api_key.clone().ok_or_else(|| match llm.is_projects_url {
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
        let mut url = llm::address(llm.base_url.as_deref().unwrap_or(llm::DEFAULT_URL))?;
        url.set_path(&format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH)));
        let model = llm.model.clone().unwrap_or_else(|| llm::ANY_MODEL.to_owned());
        let client = http::client_for(&url.origin().ascii_serialization().parse()?)?;
        Ok(Self { client, url, key, model })
    }

    /// `Setback::Failed` is worth another try.
    pub async fn ask(
        &self,
        system: &str,
        user: &str,
        transcript: &Transcript<'_>,
    ) -> Result<String, Setback> {
        let messages = [
            json!({"role": "system", "content": system}),
            json!({"role": "user", "content": user}),
        ];
        let body = json!({"model": self.model, "messages": messages});
        let mut reply = self.post(&body).await;
        // A limit for each minute is worth waiting out.
        if let Ok(Reply {
            status: StatusCode::TOO_MANY_REQUESTS,
            retry_after: Some(seconds @ ..=60),
            ..
        }) = reply
        {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            reply = self.post(&body).await;
        }
        let Reply { status, retry_after, answer } =
            reply.map_err(|error| Setback::Failed(error.message))?;

        let words = answer["error"]["message"]
            .as_str()
            .map(|words| format!(": {}", text::shorten(words, 300)));
        let trouble = format!(
            "{} answered {status}{}",
            self.url.origin().ascii_serialization(),
            words.unwrap_or_default()
        );
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(Error::failed(format!("the verifier rejects the key: {trouble}"))
                    .hint(llm::CHECK_AND_RESUME)
                    .into())
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYMENT_REQUIRED => {
                let resets_at = retry_after.and_then(|seconds| {
                    Timestamp::from_second(
                        Timestamp::now().as_second().checked_add_unsigned(seconds)?,
                    )
                    .ok()
                });
                Err(Setback::usage_limit(format!(
                    "the verifier {}",
                    Outcome::UsageLimited { reason: trouble, resets_at }
                )))
            }
            status if !status.is_success() => Err(Setback::Failed(trouble)),
            _ => {
                let (input, output) = (
                    answer["usage"]["prompt_tokens"].as_u64(),
                    answer["usage"]["completion_tokens"].as_u64(),
                );
                transcript.quiet_event(&Event::Tokens(Tokens {
                    input,
                    output,
                    ..Tokens::default()
                }))?;
                Ok(answer["choices"][0]["message"]["content"]
                    .as_str()
                    .unwrap_or_default()
                    .to_owned())
            }
        }
    }

    async fn post(&self, body: &Value) -> Result<Reply> {
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).bearer_auth(&self.key);
        let response = request.json(body).send().await.map_err(http::failure)?;
        let (status, retry_after) = (response.status(), response.headers().get(RETRY_AFTER));
        let retry_after = retry_after.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let mut answer =
            serde_json::from_slice(&http::body(response, limits::VERDICT, |_| ()).await?)
                .unwrap_or_default();
        // Before any of it is cut short, which could leave half a key.
        Secrets::among([(env::VERIFIER_KEY, &*self.key)]).hide_in(&mut answer);
        Ok(Reply { status, retry_after, answer })
    }
}
