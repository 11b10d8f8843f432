//! Turns an API's stored credential into the values that a request carries.

use super::oauth::TokenSource;
use super::redact::Redactor;
use super::table::ApiRow;
use crate::error::Result;
use crate::openapi::{self, ApiOperation, AuthScheme, KeyPlace, Login};
use crate::ops::OpContext;

/// The credential for the requests of one call. It is empty if the API has none.
#[derive(Default)]
pub struct Credential<'a> {
    /// The keys, each with its place in a request.
    keys: Vec<(KeyPlace, String)>,
    /// The places in which the operation asks for the bearer token once more.
    token_places: Vec<KeyPlace>,
    token_source: Option<TokenSource<'a>>,
    token: Option<String>,
    /// Hides all of the above, and every earlier token of this call.
    pub redactor: Redactor,
}

impl<'a> Credential<'a> {
    /// Decrypts the credential of `api` for a call of `operation`. This sends no request.
    pub fn open(cx: &'a OpContext<'a>, api: &'a ApiRow, operation: &ApiOperation) -> Result<Self> {
        let mut credential = Self::default();
        let Some(sealed) = &api.sealed else { return Ok(credential) };
        let secret = cx.store.unseal(sealed, &api.credential_scope())?;
        for (scheme, line) in api.auth()?.split_credential(&secret)? {
            let key = scheme.bare_key(line);
            let value = match scheme {
                AuthScheme::Bearer => format!("Bearer {key}"),
                AuthScheme::Header(_) | AuthScheme::Query(_) | AuthScheme::Cookie(_) => {
                    key.to_owned()
                }
                AuthScheme::Basic => openapi::basic_header_value(&Login::parse(key)),
                AuthScheme::ClientCredentials { token_url, scopes } => {
                    let login = Login::parse(key);
                    credential.redactor.add_login(&login);
                    let scopes = if scopes.is_empty() { &operation.scopes } else { scopes };
                    let source = TokenSource::new(cx, api, token_url.clone(), login, scopes);
                    credential.token_source = Some(source);
                    credential.token_places.clone_from(&operation.key_parameters);
                    continue;
                }
            };
            if *scheme == AuthScheme::Basic {
                credential.redactor.add_login(&Login::parse(key));
            } else {
                credential.redactor.add_key(key);
                let copies = operation.key_parameters.iter();
                credential.keys.extend(copies.map(|place| (place.clone(), key.to_owned())));
            }
            credential.keys.push((scheme.place(), value));
        }
        Ok(credential)
    }

    /// Gets an OAuth token, if the API needs one: the stored one, or else a new one.
    pub async fn prepare(&mut self) -> Result<()> {
        let Some(source) = &mut self.token_source else { return Ok(()) };
        let stored_tokens = source.stored_tokens().await?;
        // An answer, such as an audit log, can also show the tokens of other calls.
        for (token, _) in &stored_tokens {
            self.redactor.add_key(token);
        }
        let token = match stored_tokens.into_iter().find(|(_, is_usable)| *is_usable) {
            Some((token, _)) => token,
            None => source.fetch_token().await?,
        };
        self.use_token(token);
        Ok(())
    }

    /// Replaces an OAuth token that the API has refused. Returns `false` if there is none, or if it
    /// was fetched for this very call.
    pub async fn renew(&mut self) -> Result<bool> {
        let Some(source) = self.token_source.as_mut().filter(|source| !source.has_fetched) else {
            return Ok(false);
        };
        let token = source.fetch_token().await?;
        self.use_token(token);
        Ok(true)
    }

    /// Returns each value that a request has to carry, with its place.
    pub fn values(&self) -> Vec<(KeyPlace, String)> {
        let mut values = self.keys.clone();
        if let Some(token) = &self.token {
            values.push((AuthScheme::Bearer.place(), format!("Bearer {token}")));
            values.extend(self.token_places.iter().map(|place| (place.clone(), token.clone())));
        }
        values
    }

    fn use_token(&mut self, token: String) {
        self.redactor.add_key(&token);
        self.token = Some(token);
    }
}
