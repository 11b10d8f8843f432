//! Fetches the token for OAuth 2 client credentials (RFC 6749, section 4.4), and keeps it.
//!
//! A token is kept sealed in the store, so that commands and replicas share it until it expires.

use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION};
use reqwest::{Response, StatusCode};
use serde_json::Value;
use url::Url;

use super::table::ApiRow;
use crate::error::{Error, Result};
use crate::model::address::ServerAddress;
use crate::model::time::UnixMicros;
use crate::model::{limits, text};
use crate::openapi::{self, Login};
use crate::ops::{OpContext, now_micros};
use crate::sys::http;

/// The time for which a token is kept at most, and if the server does not say how long it lasts.
const MAX_LIFETIME: Duration = Duration::from_hours(24);
/// The share of its lifetime for which a token is used, so that it does not expire during a call.
const USED_SHARE_OF_LIFETIME: f64 = 0.9;

/// The place where one client gets its tokens for one set of scopes.
pub struct TokenSource<'a> {
    cx: &'a OpContext<'a>,
    api: &'a ApiRow,
    token_url: Url,
    client: Login,
    /// The scopes, separated by spaces.
    scope: String,
    /// Whether this has asked for a new token.
    pub has_fetched: bool,
}

/// The way in which a request for a token has the client's id and secret.
#[derive(Clone, Copy)]
enum ClientAuth {
    BasicHeader,
    FormFields,
}

impl<'a> TokenSource<'a> {
    pub fn new(
        cx: &'a OpContext<'a>,
        api: &'a ApiRow,
        token_url: Url,
        client: Login,
        scopes: &[String],
    ) -> Self {
        Self { cx, api, token_url, client, scope: scopes.join(" "), has_fetched: false }
    }

    /// Returns the API's stored tokens, each with whether it can be used for these scopes now.
    pub async fn stored_tokens(&self) -> Result<Vec<(String, bool)>> {
        let query =
            sqlx::query_as("SELECT sealed, scope, expires_at FROM api_tokens WHERE api = $1");
        let rows: Vec<(String, String, UnixMicros)> =
            query.bind(&self.api.name).fetch_all(self.cx.store.read_pool()).await?;
        let tokens = rows.into_iter().filter_map(|(sealed, scope, expires_at)| {
            // A token that does not open was fetched with another credential.
            let token = self.cx.store.unseal(&sealed, &self.purpose()).ok()?;
            Some((token, scope == self.scope_digest() && expires_at > now_micros()))
        });
        Ok(tokens.collect())
    }

    /// Asks for a new token, and stores it. An error may quote the client's secret.
    pub async fn fetch_token(&mut self) -> Result<String> {
        self.has_fetched = true;
        // The standard requires servers to take the header. Many take only the fields, and a
        // document does not say which.
        let mut response = self.request_token(ClientAuth::BasicHeader).await?;
        if matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED) {
            response = self.request_token(ClientAuth::FormFields).await?;
        }
        let status = response.status();
        let body = http::read_body(response, limits::API_INPUT_BYTES, |_| ()).await?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = answer["access_token"].as_str().filter(|token| !token.is_empty());
        let Some(token) = token.filter(|_| status.is_success()) else {
            return Err(self.refusal(status, &answer));
        };
        limits::CREDENTIAL_BYTES.check(token.len())?;

        // Some servers write the number as a string.
        let seconds = answer["expires_in"].to_string().trim_matches('"').parse().ok();
        let lifetime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let lifetime = lifetime.unwrap_or(MAX_LIFETIME).min(MAX_LIFETIME);
        self.store_token(token, lifetime.mul_f64(USED_SHARE_OF_LIFETIME)).await?;
        Ok(token.to_owned())
    }

    async fn request_token(&self, client_auth: ClientAuth) -> Result<Response> {
        let http_client = http::client_for(&ServerAddress::of_url(&self.token_url)?)?;
        let mut request =
            http_client.post(self.token_url.clone()).header(ACCEPT, "application/json");
        let mut fields = vec![("grant_type", "client_credentials")];
        if !self.scope.is_empty() {
            fields.push(("scope", &self.scope));
        }
        match client_auth {
            ClientAuth::BasicHeader => {
                let value =
                    http::sensitive_header_value(&openapi::basic_header_value(&self.client))?;
                request = request.header(AUTHORIZATION, value);
            }
            ClientAuth::FormFields => {
                fields.push(("client_id", &self.client.user));
                fields.push(("client_secret", &self.client.password));
            }
        }
        request.form(&fields).send().await.map_err(http::request_error)
    }

    fn refusal(&self, status: StatusCode, answer: &Value) -> Error {
        let causes = ["error", "error_description"].iter().filter_map(|key| answer[key].as_str());
        let causes: Vec<_> = [status.as_str()].into_iter().chain(causes).collect();
        let message = format!("{} gave no OAuth token ({})", self.token_url, causes.join(": "));
        let name = &self.api.name;
        let error = Error::failed(text::one_line(&message));
        if answer["error"] == "invalid_scope" {
            let auth = format!("--auth 'oauth:{} SCOPE…'", self.token_url);
            return error.hint(format!("an owner can add `{name}` again with `{auth}`"));
        }
        error
            .hint(format!("an owner can give another ID:SECRET with `cyborgy apis set-key {name}`"))
    }

    async fn store_token(&self, token: &str, lifetime: Duration) -> Result<()> {
        let sealed = self.cx.store.seal(token, &self.purpose())?;
        let mut db = self.cx.store.write().await?;
        sqlx::query(
            "INSERT INTO api_tokens (api, scope, sealed, expires_at)
             SELECT name, $2, $3, $4 FROM apis WHERE name = $1
             ON CONFLICT (api, scope) DO UPDATE SET sealed = $3, expires_at = $4",
        )
        .bind(&self.api.name)
        .bind(self.scope_digest())
        .bind(sealed)
        .bind(now_micros() + lifetime)
        .execute(&mut *db)
        .await?;
        Ok(db.commit().await?)
    }

    /// Returns the key of the token's row. PostgreSQL could not index a long list of scopes.
    fn scope_digest(&self) -> String {
        text::short_digest([&self.scope])
    }

    /// Returns the text with which a token is sealed. It ties the token to the present credential.
    fn purpose(&self) -> String {
        let credential = self.api.sealed.as_deref().unwrap_or_default();
        format!("token {} {credential}", self.api.credential_scope())
    }
}
