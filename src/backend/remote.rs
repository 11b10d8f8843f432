//! A server as a backend, and what is kept of its answers for when it is away.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::{RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;

use super::login::Credential;
use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::model::chunks::FileChunks;
use crate::model::name::Name;
use crate::model::skill::SkillFiles;
use crate::model::workspace::Caller;
use crate::model::{limits, text};
use crate::ops::Op;
use crate::ops::registry::OpRequest;
use crate::sys::dirs::Dirs;
use crate::sys::{env, fs, http};

/// An op's name follows it.
pub const OPS_PATH: &str = "/api/ops/";

/// How long we wait for an answer to begin, and for how many bytes of request we wait a second more.
const PATIENCE: Duration = Duration::from_secs(10);
const BYTES_A_SECOND: usize = 20_000;
const LAUNCH_PATIENCE: Duration = Duration::from_millis(700);
/// A launch makes several calls, and waits only for the first.
const OUTAGE_HOLDS: Duration = Duration::from_secs(2);
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 60 * 60);

#[derive(Debug)]
pub struct RemoteBackend {
    pub address: ServerAddress,
    pub credential: Credential,
    /// Answers, in files that are named after the question.
    kept: PathBuf,
    client: OnceLock<Result<reqwest::Client>>,
    outage: Mutex<Option<(Instant, Error)>>,
}

impl RemoteBackend {
    pub fn new(address: ServerAddress, credential: Credential, dirs: &Dirs) -> Self {
        let kept = dirs.cache.join("servers").join(text::short_digest([address.to_string()]));
        Self { address, credential, kept, client: OnceLock::new(), outage: Mutex::default() }
    }

    pub async fn call<O: Op>(&self, caller: &Caller, op: &O) -> Result<O::Output> {
        self.parse_response(&self.post(caller, op).await?)
    }

    pub async fn call_or_cached<O: Op>(
        &self,
        caller: &Caller,
        op: &O,
    ) -> Result<Option<O::Output>> {
        if self.recent_outage().is_none() {
            let late = |_| Err(self.away("it did not answer at once"));
            match tokio::time::timeout(LAUNCH_PATIENCE, self.call_and_cache(caller, op))
                .await
                .unwrap_or_else(late)
            {
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    _ = self.outage.lock().map(|mut outage| *outage = Some((Instant::now(), error)))
                }
                answer => return answer.map(Some),
            }
        }
        Ok(self.recall(&self.question(caller, op)?))
    }

    /// Brings what [`Self::call_or_recall`] falls back on up to date, however slow the server is.
    pub async fn call_and_cache<O: Op>(&self, caller: &Caller, op: &O) -> Result<O::Output> {
        let (question, answer) = (self.question(caller, op)?, self.post(caller, op).await?);
        self.parse_response(&answer).inspect(|_| self.keep(&question, &answer))
    }

    /// Why a launch has just had to do without the server.
    pub fn recent_outage(&self) -> Option<Error> {
        self.outage
            .lock()
            .ok()?
            .clone()
            .filter(|(since, _)| since.elapsed() < OUTAGE_HOLDS)
            .map(|(_, error)| error)
    }

    /// Returns a version of a skill from the cache, or else from `download`.
    pub async fn skill_files(
        &self,
        name: &Name,
        version: &str,
        download: impl Future<Output = Result<SkillFiles>>,
    ) -> Result<SkillFiles> {
        let entry = text::short_digest(["skill", version]);
        let is_whole = |files: &SkillFiles| files.version() == version && files.validate().is_ok();
        let cached = || self.recall::<FileChunks>(&entry).map(SkillFiles::from).filter(is_whole);
        if let Some(files) = cached() {
            return Ok(files);
        }
        self.recent_outage().map_or(Ok(()), Err)?;
        // Of the launches that start together on this machine, one downloads and the others wait.
        let lock = self.kept.join(format!("{entry}.lock"));
        let _lock = tokio::task::spawn_blocking(move || fs::lock_dir(&lock)).await;
        if let Some(files) = cached() {
            return Ok(files);
        }
        let files = download.await?;
        if !is_whole(&files) {
            let message =
                format!("{} sent files that are not version {version} of `{name}`", self.address);
            return Err(Error::failed(message));
        }
        self.keep(&entry, &serde_json::to_vec(&FileChunks::from(&files))?);
        Ok(files)
    }

    /// Those that make another process use this server.
    pub fn env_vars(&self) -> impl Iterator<Item = (&'static str, String)> {
        let allows_http = self.address.is_insecure().then(|| (env::ALLOW_HTTP, "1".to_owned()));
        [(env::API_URL, self.address.to_string())].into_iter().chain(allows_http)
    }

    pub fn clear_cache(&self) -> Result<()> {
        if self.kept.exists() { fs::remove(&self.kept) } else { Ok(()) }
    }

    /// Starts a request, which no redirect takes to another server.
    pub(super) fn post_request(&self, path: &str) -> Result<RequestBuilder> {
        let client = self.client.get_or_init(|| http::client_for(&self.address)).clone()?;
        Ok(client.post(format!("{}{path}", self.address)))
    }

    pub(super) async fn send(
        &self,
        request: RequestBuilder,
        patience: Duration,
    ) -> Result<(StatusCode, Vec<u8>)> {
        let late = |_| self.away(&format!("it did not answer in {} seconds", patience.as_secs()));
        let response = tokio::time::timeout(patience, request.send())
            .await
            .map_err(late)?
            .map_err(|error| self.away(&http::root_cause(error)))?;
        let status = response.status();
        let body = http::read_body(response, limits::REQUEST_BYTES, |_| ()).await;
        Ok((
            status,
            body.map_err(|error| {
                if error.kind == ErrorKind::TooLarge {
                    error
                } else {
                    self.away("its answer broke off")
                }
            })?,
        ))
    }

    /// The error in an answer that is no success: the server's own, or else a proxy's.
    pub(super) fn error_from_response(&self, status: StatusCode, body: &[u8]) -> Error {
        serde_json::from_slice(body).unwrap_or_else(|_| match status {
            StatusCode::PAYLOAD_TOO_LARGE => Error::new(
                ErrorKind::TooLarge,
                format!("{} takes no request of this size", self.address),
            )
            .hint("raise the limit of the proxy before it"),
            status => self.away(&format!("something else answered there, with {status}")),
        })
    }

    async fn post<O: Op>(&self, caller: &Caller, op: &O) -> Result<Vec<u8>> {
        let body = serde_json::to_vec(&OpRequest { caller, op })?;
        limits::REQUEST_BYTES.check(body.len())?;
        let patience =
            PATIENCE + op.max_wait() + Duration::from_secs((body.len() / BYTES_A_SECOND) as u64);
        let request = self
            .post_request(&format!("{OPS_PATH}{}", O::NAME))?
            .bearer_auth(self.credential.token(&self.address)?);
        match self
            .send(request.header(CONTENT_TYPE, "application/json").body(body), patience)
            .await?
        {
            (StatusCode::OK, answer) => Ok(answer),
            (status, body) => Err(self.error_from_response(status, &body)),
        }
    }

    pub(super) fn parse_response<T: DeserializeOwned>(&self, answer: &[u8]) -> Result<T> {
        serde_json::from_slice(answer)
            .map_err(|_| self.away("its answer is not one that this release understands"))
    }

    fn away(&self, cause: &str) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!("cannot use the server {}: {cause}", self.address),
        )
        .hint(
            "try again when it is back, and check whether a write got through; `cyborgy \
                 config show` says why it is used",
        )
    }

    /// With the token in it, one user is never given what another was told.
    fn question<O: Op>(&self, caller: &Caller, op: &O) -> Result<String> {
        let role = caller.role.as_ref().map_or("", Name::as_str);
        Ok(text::short_digest([
            &*self.credential.token(&self.address)?,
            &caller.workspace.id,
            role,
            O::NAME,
            &serde_json::to_string(op)?,
        ]))
    }

    fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(
            &fs::read_if_exists(&self.kept.join(name), limits::REQUEST_BYTES).ok()??,
        )
        .ok()
    }

    /// A failure costs only the fallback, so it stops nothing.
    fn keep(&self, name: &str, answer: &[u8]) {
        let path = self.kept.join(name);
        if fs::age(&path) < KEPT_FOR / 2
            && fs::read_if_exists(&path, limits::REQUEST_BYTES)
                .is_ok_and(|kept| kept.as_deref() == Some(answer))
        {
            return;
        }
        let stale = fs::list_dir(&self.kept).into_iter().filter(|entry| fs::age(entry) > KEPT_FOR);
        stale.for_each(|entry| _ = fs::remove(&entry));
        if let Err(error) =
            fs::create_private_dir(&self.kept).and_then(|()| fs::write_atomic(&path, answer))
        {
            tracing::warn!(%error, "cannot keep the server's answer");
        }
    }
}
