//! Holds the lease on a turn, and uploads the turn's events in order and exactly once.
//!
//! A lease is the exclusive right to run a turn, and it expires unless it is renewed. Events are
//! uploaded in batches, each of which renews the lease. When there are no events, an empty batch is
//! sent as the lease's heartbeat.
//!
//! While the store is unavailable, uploads are retried and events wait in a bounded buffer. When
//! the buffer is full, the source of the events has to wait. Only the store ends a lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::client::{AppContext, Backoff, LeaseLock, SharedClient};
use crate::error::{Error, ErrorKind, Result};
use crate::model::event::{Event, TurnOutcome};
use crate::model::ids::SessionId;
use crate::model::session::{self, Lease, SessionKind};
use crate::ops::Op;
use crate::ops::sessions::{ClaimTurn, ClaimedTurn, OpenSession, RecordEvents};
use crate::ops::workers::WorkerEpoch;
use crate::sys::{self, env};

const BUFFER_BYTES: usize = 16 << 20;
const MAX_BATCH_BYTES: usize = 256 << 10;
/// The memory that an event is assumed to take in addition to its text.
const EVENT_OVERHEAD_BYTES: usize = 256;
/// The maximum size of one stored piece of text. A tool's input or output is truncated to it too.
const MAX_PIECE_BYTES: usize = 64 << 10;
/// The number of heartbeats that an idle turn sends within the time to live of its lease.
const HEARTBEATS_PER_LEASE: u32 = 4;
/// How long [`Recorder::wait_until_open`] waits.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

/// A handle for recording the events of one turn. When the last clone is dropped, the remaining
/// events are uploaded, and then the lease is left to expire.
#[derive(Clone)]
pub struct Recorder {
    lease: Lease,
    lease_ttl: Duration,
    is_pipeline: bool,
    queue: mpsc::UnboundedSender<QueueItem>,
    /// Has one permit for each free byte of the buffer.
    free_bytes: Arc<Semaphore>,
    status: watch::Receiver<UploadStatus>,
}

enum QueueItem {
    /// An event, with its share of the buffer.
    Event(Event, OwnedSemaphorePermit),
    /// A request to be told when all earlier events are stored.
    Flush(oneshot::Sender<()>),
}

/// What the uploader reports to the [`Recorder`].
#[derive(Clone, Default)]
struct UploadStatus {
    /// Whether the session exists in the store.
    is_open: bool,
    /// The reason why the last request failed, if it did.
    last_error: Option<Error>,
    /// Whether the uploader has stopped because of `last_error`.
    has_given_up: bool,
    /// Whether the user has stopped the turn.
    is_stopped: bool,
}

/// The task that sends a recorder's events to the store.
struct EventUploader {
    client: SharedClient,
    lease: Lease,
    lease_ttl: Duration,
    /// When the last request that renewed the lease was sent.
    renewed_at: Instant,
    /// Whether the store may give the session to another process once the lease has expired. The
    /// uploader then has to give up by that time, so that two agents never work in one session.
    can_be_replaced: bool,
    /// A file lock that tells an embedded store that this process is alive, even if suspended.
    _lock: Option<LeaseLock>,
    status: watch::Sender<UploadStatus>,
}

/// The events and flush requests of one upload.
#[derive(Default)]
struct Batch {
    events: Vec<Event>,
    permits: Vec<OwnedSemaphorePermit>,
    flushes: Vec<oneshot::Sender<()>>,
    bytes: usize,
}

impl Recorder {
    /// Claims a queued turn for a worker. Returns `None` if the turn is not that worker's to run.
    pub async fn claim(
        client: &SharedClient,
        worker: WorkerEpoch,
        session: SessionId,
        turn: u32,
        lease_ttl: Duration,
    ) -> Result<Option<(Self, ClaimedTurn)>> {
        let lease = Lease { session, key: sys::new_id()?.parse()? };
        let requested_at = Instant::now();
        let claim = ClaimTurn { worker, turn, lease: lease.clone() };
        // The lease is counted from `requested_at`, so retries may use up only half of it.
        let Some(claimed) = client.as_client().call_with_retry(claim, lease_ttl / 2).await? else {
            return Ok(None);
        };

        let lock = client.backend.lock_lease(&lease);
        let uploader = EventUploader {
            client: client.clone(),
            lease,
            lease_ttl,
            renewed_at: requested_at,
            can_be_replaced: lock.is_none(),
            _lock: lock,
            status: watch::Sender::new(UploadStatus { is_open: true, ..UploadStatus::default() }),
        };
        Ok(Some((Self::spawn(uploader, None), claimed)))
    }

    /// Begins a turn of a session that this process runs without a worker. The request is made in
    /// the background, and events can be recorded at once.
    ///
    /// `session_key` is a secret that identifies the session. Giving the same key again adds a turn
    /// to the same session.
    pub fn open(
        app: &AppContext,
        kind: SessionKind,
        title: &str,
        session_key: String,
    ) -> Result<Self> {
        let lease =
            Lease { session: SessionId::for_key(&session_key), key: sys::new_id()?.parse()? };
        let request = OpenSession {
            session_key,
            lease_key: lease.key.clone(),
            kind,
            title: session::title_from_prompt(title),
            folder: app.env.cwd()?.to_string_lossy().into_owned(),
            parent: app.env.var_string(env::SESSION).and_then(|id| id.parse().ok()),
        };
        let uploader = EventUploader {
            client: app.shared_client()?,
            _lock: app.backend.lock_lease(&lease),
            lease,
            lease_ttl: Lease::DEFAULT_TTL,
            renewed_at: Instant::now(),
            can_be_replaced: false,
            status: watch::Sender::new(UploadStatus::default()),
        };
        Ok(Self::spawn(uploader, Some(request)))
    }

    fn spawn(uploader: EventUploader, open_request: Option<OpenSession>) -> Self {
        let (queue, items) = mpsc::unbounded_channel();
        let recorder = Self {
            lease: uploader.lease.clone(),
            lease_ttl: uploader.lease_ttl,
            is_pipeline: open_request
                .as_ref()
                .is_some_and(|open| open.kind == SessionKind::Pipeline),
            queue,
            free_bytes: Arc::new(Semaphore::new(BUFFER_BYTES)),
            status: uploader.status.subscribe(),
        };
        tokio::spawn(uploader.run(open_request, items));
        recorder
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// Returns the time after which the lease expires unless it is renewed.
    pub fn lease_ttl(&self) -> Duration {
        self.lease_ttl
    }

    /// Queues an event for upload, and waits only while the buffer is full.
    pub async fn record(&self, event: Event) {
        for piece in split_for_storage(event) {
            let free_bytes = self.free_bytes.clone();
            if let Ok(permit) = free_bytes.acquire_many_owned(buffered_size(&piece)).await {
                let _ = self.queue.send(QueueItem::Event(piece, permit));
            }
        }
    }

    /// Queues an event for upload, or drops it if the buffer is full. This is for a caller that
    /// must never wait for a slow store.
    pub fn record_or_drop(&self, event: Event) {
        for piece in split_for_storage(event) {
            let free_bytes = self.free_bytes.clone();
            if let Ok(permit) = free_bytes.try_acquire_many_owned(buffered_size(&piece)) {
                let _ = self.queue.send(QueueItem::Event(piece, permit));
            }
        }
    }

    /// Waits until every event that was recorded so far is stored.
    pub async fn flush(&self) -> Result<()> {
        let (sender, flushed) = oneshot::channel();
        let _ = self.queue.send(QueueItem::Flush(sender));
        match flushed.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.wait_until_lease_lost().await),
        }
    }

    /// Ends the turn with `outcome`, and waits until all its events are stored.
    pub async fn finish(&self, outcome: TurnOutcome) -> Result<()> {
        self.record(Event::TurnEnded { outcome }).await;
        self.flush().await
    }

    /// Does what [`Self::finish`] does, but fails after `time_limit`.
    pub async fn finish_within(&self, outcome: TurnOutcome, time_limit: Duration) -> Result<()> {
        match timeout(time_limit, self.finish(outcome)).await {
            Ok(result) => result,
            Err(_) => Err(self.last_upload_error()),
        }
    }

    /// Waits a limited time until the session exists in the store.
    pub async fn wait_until_open(&self) -> Result<()> {
        let mut status = self.status.clone();
        let is_decided = |status: &UploadStatus| status.is_open || status.has_given_up;
        let _ = timeout(OPEN_TIMEOUT, status.wait_for(is_decided)).await;
        if self.status.borrow().is_open { Ok(()) } else { Err(self.last_upload_error()) }
    }

    /// Waits until the uploader gives up, and returns the reason.
    pub async fn wait_until_lease_lost(&self) -> Error {
        let _ = self.status.clone().wait_for(|status| status.has_given_up).await;
        self.last_upload_error()
    }

    /// Waits until the store says that the user has stopped the turn.
    pub async fn wait_until_stopped(&self) {
        if self.status.clone().wait_for(|status| status.is_stopped).await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns whether the user has stopped the turn.
    pub fn is_stopped(&self) -> bool {
        self.status.borrow().is_stopped
    }

    /// Returns whether the session is a pipeline run.
    pub fn is_pipeline(&self) -> bool {
        self.is_pipeline
    }

    pub fn is_lease_lost(&self) -> bool {
        self.status.borrow().has_given_up
    }

    fn last_upload_error(&self) -> Error {
        self.status.borrow().last_error.clone().unwrap_or_else(no_response_error)
    }
}

impl EventUploader {
    async fn run(
        mut self,
        open_request: Option<OpenSession>,
        items: mpsc::UnboundedReceiver<QueueItem>,
    ) {
        if let Err(error) = self.open_and_upload(open_request, items).await {
            self.status.send_modify(|status| {
                status.last_error = Some(error);
                status.has_given_up = true;
            });
        }
    }

    async fn open_and_upload(
        &mut self,
        open_request: Option<OpenSession>,
        mut items: mpsc::UnboundedReceiver<QueueItem>,
    ) -> Result<()> {
        if let Some(request) = open_request {
            self.send_with_retry(request).await?;
        }
        let heartbeat_interval = self.lease_ttl / HEARTBEATS_PER_LEASE;
        let mut offset = 0;
        while let Some(batch) = Batch::collect(&mut items, heartbeat_interval).await {
            let is_only_flush = batch.events.is_empty() && !batch.flushes.is_empty();
            if !is_only_flush {
                let event_count = batch.events.len() as u64;
                let lease = self.lease.clone();
                let request = RecordEvents { lease, offset, events: batch.events };
                if self.send_with_retry(request).await? {
                    self.status.send_modify(|status| status.is_stopped = true);
                }
                offset += event_count;
            }
            for flush in batch.flushes {
                let _ = flush.send(());
            }
        }
        Ok(())
    }

    /// Sends a request that renews the lease, and retries it after an error that may be temporary.
    ///
    /// An uploader that can be replaced gives up when its lease expires. Any other uploader waits
    /// indefinitely for an unavailable store.
    async fn send_with_retry<O>(&mut self, request: O) -> Result<O::Output>
    where
        O: Op + Clone + Sync,
    {
        let mut backoff = Backoff::default();
        let mut first_failure_at = None;
        loop {
            let requested_at = Instant::now();
            let error = match self.send_once(request.clone()).await {
                Ok(output) => {
                    self.renewed_at = requested_at;
                    self.status.send_modify(|status| {
                        status.is_open = true;
                        status.last_error = None;
                    });
                    return Ok(output);
                }
                Err(error) => error,
            };

            let first_failure_at = *first_failure_at.get_or_insert_with(Instant::now);
            let is_open = self.status.borrow().is_open;
            let give_up_at = match error.kind {
                ErrorKind::Unavailable | ErrorKind::Failed if self.can_be_replaced => {
                    Some(self.renewed_at + self.lease_ttl)
                }
                ErrorKind::Unavailable => None,
                // A fault such as a full disk may pass, but the turn does not wait for ever.
                ErrorKind::Failed if is_open => Some(first_failure_at + self.lease_ttl),
                _ => return Err(error),
            };
            self.status.send_modify(|status| status.last_error = Some(error.clone()));
            match give_up_at {
                None => backoff.sleep().await,
                Some(deadline) => {
                    if timeout_at(deadline, backoff.sleep()).await.is_err() {
                        return Err(error.with_context("the lease could not be renewed"));
                    }
                }
            }
        }
    }

    async fn send_once<O: Op + Sync>(&self, request: O) -> Result<O::Output> {
        let response = self.client.backend.call(&self.client.caller, request);
        if !self.can_be_replaced {
            return response.await;
        }
        // After this process was suspended, the lease has probably expired. The request still gets
        // a sixtieth of the time to live, so that the store decides this and not the local clock.
        let shortest_wait = self.lease_ttl / 60;
        let deadline = (self.renewed_at + self.lease_ttl).max(Instant::now() + shortest_wait);
        timeout_at(deadline, response).await.unwrap_or_else(|_| Err(no_response_error()))
    }
}

impl Batch {
    /// Waits for an item, and returns it together with those that are queued behind it, so that a
    /// busy turn takes fewer writes. Returns an empty batch if nothing comes within
    /// `heartbeat_interval`, and `None` once every recorder is dropped.
    async fn collect(
        items: &mut mpsc::UnboundedReceiver<QueueItem>,
        heartbeat_interval: Duration,
    ) -> Option<Self> {
        let mut batch = Self::default();
        let Ok(first) = timeout(heartbeat_interval, items.recv()).await else { return Some(batch) };
        batch.add(first?);
        while batch.bytes < MAX_BATCH_BYTES
            && let Ok(item) = items.try_recv()
        {
            batch.add(item);
        }
        Some(batch)
    }

    fn add(&mut self, item: QueueItem) {
        match item {
            QueueItem::Flush(flush) => self.flushes.push(flush),
            QueueItem::Event(event, permit) => {
                self.bytes += permit.num_permits();
                self.permits.push(permit);
                self.push_or_join(event);
            }
        }
    }

    /// Appends `event`. Consecutive pieces of text are joined into one event.
    fn push_or_join(&mut self, event: Event) {
        match (self.events.last_mut(), &event) {
            (Some(Event::Text { text }), Event::Text { text: more })
            | (Some(Event::Thinking { text }), Event::Thinking { text: more })
                if text.len() + more.len() <= MAX_PIECE_BYTES =>
            {
                text.push_str(more);
            }
            _ => self.events.push(event),
        }
    }
}

/// Returns `event` in the form in which it is stored. Long text is split into pieces, and other
/// long events are truncated.
fn split_for_storage(mut event: Event) -> Vec<Event> {
    if let Event::Text { text } = &event
        && text.len() > MAX_PIECE_BYTES
    {
        let mut pieces = Vec::new();
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(MAX_PIECE_BYTES));
            pieces.push(Event::Text { text: piece.to_owned() });
            rest = after;
        }
        return pieces;
    }
    event.truncate_labels();
    // The user has to see all of what they are asked to allow.
    let is_approval_request = matches!(event, Event::ApprovalRequest { .. });
    event.truncate_middle(if is_approval_request { usize::MAX } else { MAX_PIECE_BYTES });
    vec![event]
}

/// Returns how many bytes of the buffer `event` takes.
fn buffered_size(event: &Event) -> u32 {
    (event.approx_bytes() + EVENT_OVERHEAD_BYTES).min(BUFFER_BYTES) as u32
}

fn no_response_error() -> Error {
    Error::new(ErrorKind::Unavailable, "the store did not answer in time")
}
