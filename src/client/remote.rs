//! Runs operations on a server, and caches some responses for use while it is unavailable.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;

use super::credential::Credential;
use super::op_stream::{OpStream, StreamError};
use super::stream_frame::{self, STREAM_PATH, Status};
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

/// The start of the URL path for an operation, which the operation's name completes.
pub const OPS_PATH: &str = "/api/ops/";

/// The hint for a server whose certificate is refused.
pub const CERTIFICATE_HINT: &str = "if a private authority has issued its certificate, name that \
                                    authority's certificate in SSL_CERT_FILE";

/// The time to wait for a response to begin, before extra time is added for a large request or for
/// an operation that waits on the server.
const BASE_RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
/// The upload speed that the timeout allows for. A request gets one extra second per this many
/// bytes.
const MIN_UPLOAD_BYTES_PER_SECOND: usize = 20_000;
/// The time that an agent's launch waits for the server before it falls back to the cache.
const LAUNCH_TIMEOUT: Duration = Duration::from_millis(700);
/// The time for which an outage is remembered. A launch makes several calls, and this way only the
/// first of them waits for a server that is unavailable.
const OUTAGE_TTL: Duration = Duration::from_secs(2);
/// The time that an op waits for a stream to open. It is short, as the op may be renewing a lease.
const STREAM_OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// The time for which ops go as requests after a stream has failed.
const STREAM_RETRY_DELAY: Duration = Duration::from_secs(60);
/// The age after which a cache entry may be deleted.
const CACHE_TTL: Duration = Duration::from_hours(30 * 24);

/// A client for one Cyborgy server.
#[derive(Debug)]
pub struct RemoteBackend {
    /// The address of the server.
    pub address: ServerAddress,
    /// The source of the token that authenticates each operation.
    pub credential: Credential,
    /// The folder of this server's cached responses. Each file is named by a hash of the request.
    cache_dir: PathBuf,
    /// The HTTP client, which is built on first use.
    client: OnceLock<Result<reqwest::Client>>,
    last_outage: Mutex<Option<Outage>>,
    stream: tokio::sync::Mutex<StreamState>,
}

/// What has come of the last attempt to open a stream.
#[derive(Default)]
enum StreamState {
    #[default]
    NotOpened,
    Opened {
        stream: OpStream,
        token: String,
    },
    Failed {
        at: Instant,
    },
}

// This is not derived, so that the token is redacted from debug output.
impl std::fmt::Debug for StreamState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a stream")
    }
}

/// An occasion on which a launch found the server unavailable.
#[derive(Debug)]
struct Outage {
    detected_at: Instant,
    error: Error,
}

impl RemoteBackend {
    /// Creates a client for the server at `address`, without connecting to it.
    pub fn new(address: ServerAddress, credential: Credential, dirs: &Dirs) -> Self {
        let cache_dir = dirs.cache.join("servers").join(text::short_digest([address.to_string()]));
        Self {
            address,
            credential,
            cache_dir,
            client: OnceLock::new(),
            last_outage: Mutex::default(),
            stream: tokio::sync::Mutex::default(),
        }
    }

    /// Runs one operation on the server.
    pub async fn call<O: Op>(&self, caller: &Caller, op: &O) -> Result<O::Output> {
        let body = self.send_op(caller, op).await?;
        self.parse_response(&body)
    }

    /// Runs an operation with a short timeout, and caches the response.
    ///
    /// If the server is unavailable or too slow, or had an outage within the last [`OUTAGE_TTL`],
    /// this returns the cached response instead, or `None` if there is none.
    pub async fn call_or_cached<O: Op>(
        &self,
        caller: &Caller,
        op: &O,
    ) -> Result<Option<O::Output>> {
        if self.recent_outage().is_none() {
            let error =
                match tokio::time::timeout(LAUNCH_TIMEOUT, self.call_and_cache(caller, op)).await {
                    Ok(Ok(output)) => return Ok(Some(output)),
                    Ok(Err(error)) if error.kind == ErrorKind::Unavailable => error,
                    Ok(Err(error)) => return Err(error),
                    Err(_elapsed) => self.unavailable_error("it did not answer at once"),
                };
            self.record_outage(error);
        }
        let cache_key = self.cache_key(caller, op)?;
        Ok(self.read_cache(&cache_key))
    }

    /// Runs an operation with the normal timeout, and caches the response. This refreshes the
    /// fallback of [`Self::call_or_cached`] even if the server is too slow for a launch.
    pub async fn call_and_cache<O: Op>(&self, caller: &Caller, op: &O) -> Result<O::Output> {
        let cache_key = self.cache_key(caller, op)?;
        let body = self.send_op(caller, op).await?;
        let output = self.parse_response(&body)?;
        self.write_cache(&cache_key, &body);
        Ok(output)
    }

    /// Returns the error that just made [`Self::call_or_cached`] fall back to the cache, if any.
    pub fn recent_outage(&self) -> Option<Error> {
        let last_outage = self.last_outage.lock().ok()?;
        let outage = last_outage.as_ref()?;
        if outage.detected_at.elapsed() >= OUTAGE_TTL {
            return None;
        }
        Some(outage.error.clone())
    }

    fn record_outage(&self, error: Error) {
        if let Ok(mut last_outage) = self.last_outage.lock() {
            *last_outage = Some(Outage { detected_at: Instant::now(), error });
        }
    }

    /// Returns a version of a skill from the cache, or else awaits `download` and caches it.
    pub async fn skill_files(
        &self,
        name: &Name,
        version: &str,
        download: impl Future<Output = Result<SkillFiles>>,
    ) -> Result<SkillFiles> {
        let cache_key = text::short_digest(["skill", version]);
        if let Some(files) = self.read_cached_skill(&cache_key, version) {
            return Ok(files);
        }
        if let Some(error) = self.recent_outage() {
            return Err(error);
        }

        // When several launches start together on this machine, one of them downloads the skill.
        // The others wait for the lock, and then find the skill in the cache.
        let lock_path = self.cache_dir.join(format!("{cache_key}.lock"));
        let _lock = tokio::task::spawn_blocking(move || fs::lock_dir(&lock_path)).await;
        if let Some(files) = self.read_cached_skill(&cache_key, version) {
            return Ok(files);
        }

        let files = download.await?;
        if !is_valid_skill_version(&files, version) {
            let message =
                format!("{} sent files that are not version {version} of `{name}`", self.address);
            return Err(Error::failed(message));
        }
        self.write_cache(&cache_key, &serde_json::to_vec(&FileChunks::from(&files))?);
        Ok(files)
    }

    /// Returns the environment variables that make another process use this server.
    pub fn env_vars(&self) -> impl Iterator<Item = (&'static str, String)> {
        let mut env_vars = vec![(env::API_URL, self.address.to_string())];
        if self.address.is_insecure() {
            env_vars.push((env::ALLOW_HTTP, "1".to_owned()));
        }
        env_vars.into_iter()
    }

    /// Deletes all of this server's cached responses.
    pub fn clear_cache(&self) -> Result<()> {
        if self.cache_dir.exists() {
            fs::remove(&self.cache_dir)?;
        }
        Ok(())
    }

    /// Starts building a POST request to `path` on the server. The request follows no redirects, so
    /// it cannot end up at another server.
    pub(super) fn post_request(&self, path: &str) -> Result<RequestBuilder> {
        self.request(Method::POST, path)
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let client = self.client.get_or_init(|| http::client_for(&self.address)).clone()?;
        Ok(client.request(method, format!("{}{path}", self.address)))
    }

    /// Sends a request, and returns the status and the body of the response. `timeout` limits only
    /// the wait for the response to begin.
    pub(super) async fn send(
        &self,
        request: RequestBuilder,
        timeout: Duration,
    ) -> Result<(StatusCode, Vec<u8>)> {
        let response = match tokio::time::timeout(timeout, request.send()).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                let error = error.without_url();
                return Err(self.unavailable_error(&http::root_cause(&error)).with_source(error));
            }
            Err(_elapsed) => return Err(self.timeout_error(timeout)),
        };
        let status = response.status();
        match http::read_body(response, limits::REQUEST_BYTES, |_| ()).await {
            Ok(body) => Ok((status, body)),
            Err(error) if error.kind == ErrorKind::TooLarge => Err(error),
            Err(_) => Err(self.unavailable_error("the response was cut short")),
        }
    }

    /// Returns the error that an unsuccessful response stands for. If the body is not one of the
    /// server's own errors, the response is taken to come from a proxy.
    pub(super) fn error_from_response(&self, status: StatusCode, body: &[u8]) -> Error {
        if let Ok(server_error) = serde_json::from_slice(body) {
            return server_error;
        }
        if status == StatusCode::PAYLOAD_TOO_LARGE {
            let message = format!("{} does not accept a request of this size", self.address);
            return Error::new(ErrorKind::TooLarge, message)
                .hint("raise the size limit of the proxy in front of the server");
        }
        self.unavailable_error(&format!("something else answered there, with {status}"))
    }

    /// Sends an operation to the server, and returns the body of its successful response.
    async fn send_op<O: Op>(&self, caller: &Caller, op: &O) -> Result<Vec<u8>> {
        let request_body = serde_json::to_vec(&OpRequest { caller, op })?;
        let fits_stream = request_body.len() <= stream_frame::MAX_JSON_BYTES;
        if op.prefers_stream()
            && fits_stream
            && let Some(stream) = self.stream().await?
        {
            let timeout = op.max_wait() + BASE_RESPONSE_TIMEOUT;
            let response = stream.call(O::NAME, request_body.clone(), timeout).await;
            match response {
                Ok((Status::Output, json)) => return Ok(json),
                Ok((Status::Error, json)) => return Err(self.parse_response(&json)?),
                // The op is safe to repeat, and another replica may take it.
                Ok((Status::UseRequest, _)) | Err(StreamError::Closed) => {}
                Err(StreamError::TimedOut) => {
                    *self.stream.lock().await = StreamState::Failed { at: Instant::now() };
                    return Err(self.timeout_error(timeout));
                }
            }
        }
        let result = self.post_json(O::NAME, request_body, op.max_wait()).await;
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable) {
            self.forget_stream_failure();
        }
        result
    }

    /// Returns the stream for the current token, and opens it if need be. Returns `None` if that
    /// fails, as it does behind a proxy that passes on no WebSockets.
    async fn stream(&self) -> Result<Option<OpStream>> {
        let current_token = self.credential.token(&self.address)?;
        // While another op is opening the stream, this one does not wait for it.
        let Ok(mut state) = self.stream.try_lock() else { return Ok(None) };
        match &*state {
            StreamState::Opened { stream, token }
                if *token == current_token && !stream.is_closed() =>
            {
                return Ok(Some(stream.clone()));
            }
            StreamState::Failed { at } if at.elapsed() < STREAM_RETRY_DELAY => return Ok(None),
            StreamState::NotOpened | StreamState::Opened { .. } | StreamState::Failed { .. } => {}
        }

        let request = self.request(Method::GET, STREAM_PATH)?.bearer_auth(&current_token);
        // This is set first, because the caller may give up while the stream is being opened.
        *state = StreamState::Failed { at: Instant::now() };
        let Some(stream) = OpStream::open(request, STREAM_OPEN_TIMEOUT).await else {
            return Ok(None);
        };
        *state = StreamState::Opened { stream: stream.clone(), token: current_token };
        Ok(Some(stream))
    }

    /// Has the next op try a stream again. If requests fail too, the last one was not to blame.
    fn forget_stream_failure(&self) {
        if let Ok(mut state) = self.stream.try_lock()
            && matches!(*state, StreamState::Failed { .. })
        {
            *state = StreamState::NotOpened;
        }
    }

    /// Posts the JSON of an [`OpRequest`] for the named operation, which may wait for up to
    /// `max_wait` before it responds. Returns the JSON of its output.
    pub(super) async fn post_json(
        &self,
        op_name: &str,
        request_body: Vec<u8>,
        max_wait: Duration,
    ) -> Result<Vec<u8>> {
        limits::REQUEST_BYTES.check(request_body.len())?;
        let upload_seconds = (request_body.len() / MIN_UPLOAD_BYTES_PER_SECOND) as u64;
        let timeout =
            max_wait.saturating_add(BASE_RESPONSE_TIMEOUT + Duration::from_secs(upload_seconds));

        let request = self
            .post_request(&format!("{OPS_PATH}{op_name}"))?
            .bearer_auth(self.credential.token(&self.address)?)
            .header(CONTENT_TYPE, "application/json")
            .body(request_body);
        let (status, body) = self.send(request, timeout).await?;
        if status != StatusCode::OK {
            return Err(self.error_from_response(status, &body));
        }
        Ok(body)
    }

    /// Parses the JSON body of a successful response. If that fails, the server counts as
    /// unavailable.
    pub(super) fn parse_response<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T> {
        serde_json::from_slice(body)
            .map_err(|_| self.unavailable_error("this release does not understand the response"))
    }

    fn timeout_error(&self, timeout: Duration) -> Error {
        self.unavailable_error(&format!("it did not answer in {} seconds", timeout.as_secs()))
    }

    fn unavailable_error(&self, cause: &str) -> Error {
        let message = format!("cannot use the server {}: {cause}", self.address);
        let hint = if cause.contains("certificate") {
            CERTIFICATE_HINT
        } else {
            "try again when it is back, and check whether a write got through; \
             `cyborgy config show` says why this server is used"
        };
        Error::new(ErrorKind::Unavailable, message).hint(hint)
    }

    /// Returns the name of the cache entry for an operation. The token is part of the hash, so one
    /// user is never given a response that was cached for another.
    fn cache_key<O: Op>(&self, caller: &Caller, op: &O) -> Result<String> {
        let token = self.credential.token(&self.address)?;
        let role = caller.role.as_ref().map_or("", Name::as_str);
        let parameters = op.cache_key()?;
        Ok(text::short_digest([token.as_str(), &caller.workspace.id, role, O::NAME, &parameters]))
    }

    /// Returns a cached response, or `None` if it is missing or cannot be read or parsed.
    fn read_cache<T: DeserializeOwned>(&self, cache_key: &str) -> Option<T> {
        let path = self.cache_dir.join(cache_key);
        let Ok(Some(body)) = fs::read_if_exists(&path, limits::REQUEST_BYTES) else {
            return None;
        };
        serde_json::from_slice(&body).ok()
    }

    fn read_cached_skill(&self, cache_key: &str, version: &str) -> Option<SkillFiles> {
        self.read_cache::<FileChunks>(cache_key)
            .map(SkillFiles::from)
            .filter(|files| is_valid_skill_version(files, version))
    }

    /// Caches a response, and deletes expired entries. A failure is only logged, because all that
    /// is lost is the fallback.
    fn write_cache(&self, cache_key: &str, body: &[u8]) {
        let path = self.cache_dir.join(cache_key);
        // An unchanged entry is rewritten only when it is halfway to expiry, to reset its age.
        if fs::age(&path) < CACHE_TTL / 2
            && let Ok(Some(cached_body)) = fs::read_if_exists(&path, limits::REQUEST_BYTES)
            && cached_body == body
        {
            return;
        }
        self.remove_expired_cache_entries();
        if let Err(error) = self.write_cache_file(&path, body) {
            tracing::warn!(%error, "cannot keep the server's answer");
        }
    }

    fn write_cache_file(&self, path: &Path, body: &[u8]) -> Result<()> {
        fs::create_private_dir(&self.cache_dir)?;
        fs::write_atomic(path, body)
    }

    fn remove_expired_cache_entries(&self) {
        for entry in fs::list_dir(&self.cache_dir) {
            if fs::age(&entry) > CACHE_TTL {
                let _ = fs::remove(&entry);
            }
        }
    }
}

/// Returns whether `files` hash to `version` and form a valid skill.
fn is_valid_skill_version(files: &SkillFiles, version: &str) -> bool {
    files.version() == version && files.validate().is_ok()
}
