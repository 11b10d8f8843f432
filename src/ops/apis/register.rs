//! Defines the operations that add and remove an API, and that change its credential.

use serde::{Deserialize, Serialize};
use url::Url;

use super::table::{self, ApiRow};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::address::ServerAddress;
use crate::model::name::Name;
use crate::openapi::{self, ApiOperation, Auth, KeyPlace, StoredDefinitions};
use crate::ops::{Op, OpContext, now_micros};

/// An operation that registers an API, or replaces a registered one.
///
/// This type does not implement `Debug`, because that would reveal the credential.
#[derive(Serialize, Deserialize)]
pub struct AddApi {
    pub name: Name,
    pub title: String,
    pub base_url: Url,
    pub auth: Auth,
    /// The credential. If it is `None`, an API that is replaced keeps its stored credential.
    pub secret: Option<String>,
    pub operations: Vec<ApiOperation>,
    pub definitions: StoredDefinitions,
    /// Whether to replace an API that has the same name. It stays granted to the same roles.
    pub force: bool,
    /// Whether the credential may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

impl AddApi {
    /// Returns the name of the parameter in which some operations get the credential once more.
    pub fn key_parameter(&self) -> Option<&str> {
        self.operations
            .iter()
            .find_map(|operation| operation.key_parameters.first())
            .map(KeyPlace::name)
    }
}

impl Op for AddApi {
    const NAME: &'static str = "apis/add";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let Self { name, title, base_url, auth, secret, force, allows_http, .. } = self;
        openapi::validate_base_url(&base_url)?;
        let mut api = ApiRow {
            name: name.to_string(),
            title,
            base_url: base_url.to_string(),
            stored_auth: auth.to_stored()?,
            sealed: None,
            // `save` stores the real count.
            operations: 0,
            updated_at: now_micros(),
        };

        let mut db = cx.store.write().await?;
        let existing = table::find(&mut db, &name).await?;
        if let Some(secret) = secret {
            // If this address already has a credential, plain HTTP need not be allowed again.
            let address_has_credential = existing.as_ref().is_some_and(|existing| {
                let has_same_token_urls =
                    existing.auth().is_ok_and(|old| old.token_urls().eq(auth.token_urls()));
                existing.sealed.is_some()
                    && existing.base_url == api.base_url
                    && has_same_token_urls
            });
            api.set_credential(cx, &secret, allows_http || address_has_credential)?;
        }
        if let Some(existing) = existing {
            if !force {
                return Err(Error::conflict(format!("an API named `{name}` exists"))
                    .hint("choose another name, or say that it is to be replaced")
                    .hint("`--force` replaces it"));
            }
            if api.sealed.is_none() {
                api.inherit_credential(existing)?;
            }
        }
        table::save(&mut db, api, &self.operations, &self.definitions).await?;
        db.commit().await?;
        Ok(())
    }
}

/// An operation that replaces an API's credential and leaves the rest of the API as it is.
///
/// This type does not implement `Debug`, because that would reveal the credential.
#[derive(Serialize, Deserialize)]
pub struct SetApiKey {
    pub name: Name,
    pub secret: String,
    /// Whether the credential may be sent to another machine over plain HTTP.
    pub allows_http: bool,
}

impl Op for SetApiKey {
    const NAME: &'static str = "apis/set-key";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    /// The base URL to which the credential will be sent, and how.
    type Output = (String, Auth);

    async fn run(self, cx: &OpContext<'_>) -> Result<(String, Auth)> {
        let mut db = cx.store.write().await?;
        let mut api = table::get(&mut db, &self.name).await?;
        // If this address already has a credential, plain HTTP need not be allowed again.
        let allows_http = self.allows_http || api.sealed.is_some();
        api.set_credential(cx, &self.secret, allows_http)?;
        sqlx::query("UPDATE apis SET sealed = $2, updated_at = $3 WHERE name = $1")
            .bind(&api.name)
            .bind(&api.sealed)
            .bind(now_micros())
            .execute(&mut *db)
            .await?;
        let delete_tokens = sqlx::query("DELETE FROM api_tokens WHERE api = $1");
        delete_tokens.bind(&api.name).execute(&mut *db).await?;
        db.commit().await?;
        let auth = api.auth()?;
        Ok((api.base_url, auth))
    }
}

/// An operation that deletes an API, together with its operations, its credential and its grants.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveApi {
    pub name: Name,
}

impl Op for RemoveApi {
    const NAME: &'static str = "apis/remove";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        // This fails if the API does not exist.
        table::get(&mut db, &self.name).await?;
        table::delete(&mut db, self.name.as_str()).await?;
        db.commit().await?;
        Ok(())
    }
}

impl ApiRow {
    /// Validates a credential, encrypts it and puts it in this row.
    fn set_credential(
        &mut self,
        cx: &OpContext<'_>,
        secret: &str,
        allows_http: bool,
    ) -> Result<()> {
        let auth = self.auth()?;
        auth.split_credential(secret)?;
        for url in [&self.parse_base_url()?].into_iter().chain(auth.token_urls()) {
            if ServerAddress::of_url(url)?.is_insecure() && !allows_http {
                let message = format!(
                    "the credential would go to {url} in plain HTTP, where others could read it"
                );
                return Err(Error::invalid(message)
                    .hint("give an https address")
                    .hint("on a network that you trust, add `--allow-http`"));
            }
        }
        self.sealed = Some(cx.store.seal(secret, &self.credential_scope())?);
        Ok(())
    }

    /// Takes over the credential, if there is one, of the API that this one replaces.
    ///
    /// This fails if the address or a scheme has changed. Otherwise a new OpenAPI document could
    /// have the credential sent anywhere.
    fn inherit_credential(&mut self, replaced: Self) -> Result<()> {
        if replaced.sealed.is_some() && replaced.credential_scope() != self.credential_scope() {
            let message = format!("`{}` has a credential for another address or scheme", self.name);
            return Err(Error::conflict(message)
                .hint("give the credential again, or remove the API first")
                .hint("`--secret-stdin` reads a credential"));
        }
        self.sealed = replaced.sealed;
        Ok(())
    }
}
