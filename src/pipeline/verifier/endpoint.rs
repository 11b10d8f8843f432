//! An OpenAI-compatible chat endpoint.

use std::time::Duration;

use reqwest::{Client, StatusCode};
use serde_json::{Value, json};
use url::Url;

use super::llm::{self, Llm};
use crate::error::{Error, Result};
use crate::model::event::{Event, Tokens};
use crate::model::{limits, text};
use crate::pipeline::ending::{Ending, Setback};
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

impl Endpoint {
    pub fn new(llm: &Llm) -> Result<Self> {
        let key = llm.api_key.clone().ok_or_else(|| match llm.is_projects_url {
            true => Error::invalid("it needs the verifier, whose address this project's .cybervisor/config.yaml chose; your key is not sent there")
                .hint("if you trust that address, set CYBERVISOR_LLM_BASE_URL to it"),
            false => Error::invalid("it has no contract, so it needs the verifier, and that has no API key").hint(format!(
                "in ~/.cybervisor/config.yaml write `llm: {{api_key: KEY}}`, or `llm: {{agent: claude}}` to use an agent's login; in CI set {}",
                env::VERIFIER_KEY
            )),
        })?;
        let url = Url::parse(llm.base_url.as_deref().unwrap_or(llm::DEFAULT_URL)).ok();
        let mut url =
            url.filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
                Error::invalid("the verifier's `base_url` is not a web address")
                    .hint(format!("write it like {}", llm::DEFAULT_URL))
            })?;
        url.set_path(&format!("{}{PATH}", url.path().trim_end_matches('/').trim_end_matches(PATH)));
        let model = llm.model.clone().unwrap_or_else(|| llm::ANY_MODEL.to_owned());
        Ok(Self { client: http::client(reqwest::redirect::Policy::none())?, url, key, model })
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
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).bearer_auth(&self.key);
        let exchange = async {
            let response = request
                .json(&json!({"model": self.model, "messages": messages}))
                .send()
                .await
                .map_err(http::failure)?;
            Ok((response.status(), http::body(response, limits::VERDICT).await?))
        };
        let (status, body) =
            exchange.await.map_err(|error: Error| Setback::Failed(error.message))?;
        let answer: Value =
            serde_json::from_str(&String::from_utf8_lossy(&body).replace(&self.key, "[hidden]"))
                .unwrap_or_default();

        let words = answer["error"]["message"]
            .as_str()
            .map(|words| format!(": {}", text::shorten(words, 300)));
        let trouble = format!(
            "{} answered {status}{}",
            self.url.origin().ascii_serialization(),
            words.unwrap_or_default()
        );
        let halt = |ending: fn(Error) -> Ending, summary: &str| {
            Err(Setback::Halt(ending(
                Error::failed(format!("the verifier {summary}: {trouble}"))
                    .hint(llm::CHECK_AND_RESUME),
            )))
        };
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                halt(Ending::Failed, "rejects the key")
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::PAYMENT_REQUIRED => {
                halt(Ending::UsageLimited, "has reached a usage limit")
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
}
