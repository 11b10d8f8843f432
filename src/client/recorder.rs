//! Uploads a turn's events to the store, in order and exactly once, and keeps its lease renewed.
//!
//! While the store is unavailable, events wait in a bounded buffer. Once that is full, the code
//! that records them has to wait too. Only the store decides that a lease has expired. The local
//! clock is used just to stop retrying no later than the store will expire the lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::{AppContext, Backend, Backoff};
use crate::error::{Error, ErrorKind, Result};
use crate::model::event::Event;
use crate::model::session::{self, Lease};
use crate::model::workspace::Caller;
use crate::ops::sessions::{OpenSession, RecordEvents};
use crate::sys;

/// The total size of the events that may be waiting for upload.
const MAX_BUFFER_BYTES: usize = 16 << 20;
/// The size at which no more events are added to a batch.
const MAX_BATCH_BYTES: usize = 256 << 10;
/// The size that is counted for each event in addition to its text.
const EVENT_OVERHEAD_BYTES: usize = 256;
/// The size limit for the content of one event. Longer text is split into several events, and a
/// tool's longer input or output is truncated.
const MAX_CONTENT_BYTES: usize = 64 << 10;
/// The number of heartbeats that an idle uploader sends within one time to live of its lease.
const HEARTBEATS_PER_TTL: u32 = 4;
/// The number by which a lease's time to live is divided to get the shortest request timeout.
const MIN_REQUEST_TIMEOUT_DIVISOR: u32 = 60;

/// The holder of a session's lease, which queues events for a background task to upload.
///
/// After the recorder is dropped, the task uploads the remaining events and lets the lease expire.
pub struct EventRecorder {
    /// The lease under which the events are recorded.
    pub lease: Lease,
    queue: mpsc::UnboundedSender<QueueItem>,
    /// The free space in the buffer, with one permit for each byte.
    buffer_space: Arc<Semaphore>,
    /// The error that stopped the uploader, once the lease has been lost.
    upload_error: watch::Receiver<Option<Error>>,
}

/// A message from the [`EventRecorder`] to its [`EventUploader`].
enum QueueItem {
    /// An event to upload, with the buffer space that it occupies until it is stored.
    Event(Event, OwnedSemaphorePermit),
    /// A request to be notified once all earlier events are stored.
    Flush(oneshot::Sender<()>),
}

/// The background task that uploads events in batches. Each upload also renews the lease.
struct EventUploader {
    backend: Arc<Backend>,
    caller: Caller,
    lease: Lease,
    /// The time for which the lease lasts after each renewal.
    lease_ttl: Duration,
    /// The time at which the last request that renewed the lease was sent.
    renewed_at: Instant,
}

/// The queue items that one upload takes care of.
#[derive(Default)]
struct Batch {
    events: Vec<Event>,
    /// The buffer space of the events, which is released when the batch is dropped.
    permits: Vec<OwnedSemaphorePermit>,
    /// The callers of [`EventRecorder::flush`] that are waiting for this batch.
    flush_waiters: Vec<oneshot::Sender<()>>,
    size_bytes: usize,
}

impl EventRecorder {
    /// Creates a session that this process runs by itself, and starts recording under its lease.
    pub async fn open_session(
        app: &AppContext,
        kind: session::SessionKind,
        title: &str,
    ) -> Result<Self> {
        let client = app.client()?;
        let requested_at = Instant::now();
        let lease = Lease { session: sys::new_id()?, epoch: 1, key: sys::new_id()? };
        let open_session = OpenSession {
            lease: lease.clone(),
            kind,
            title: session::title_from_prompt(title),
            folder: app.env.cwd()?.to_string_lossy().into_owned(),
        };
        client.call(open_session).await?;
        Ok(Self::start(app.backend.clone(), client.caller, lease, Lease::DEFAULT_TTL, requested_at))
    }

    /// Spawns the uploader for a lease that has already been granted. `requested_at` is the time at
    /// which the request that obtained the lease was sent.
    pub fn start(
        backend: Arc<Backend>,
        caller: Caller,
        lease: Lease,
        lease_ttl: Duration,
        requested_at: Instant,
    ) -> Self {
        let (queue, queue_receiver) = mpsc::unbounded_channel();
        let (error_sender, upload_error) = watch::channel(None);
        let uploader = EventUploader {
            backend,
            caller,
            lease: lease.clone(),
            lease_ttl,
            renewed_at: requested_at,
        };
        tokio::spawn(async move {
            let result = uploader.run(queue_receiver).await;
            let _ = error_sender.send(result.err());
        });
        let buffer_space = Arc::new(Semaphore::new(MAX_BUFFER_BYTES));
        Self { lease, queue, buffer_space, upload_error }
    }

    /// Queues an event for upload, and waits only if the buffer is full.
    ///
    /// The input of an approval request is never truncated, so the caller has to keep it within
    /// `limits::APPROVAL_REQUEST_BYTES`.
    pub async fn record(&self, mut event: Event) {
        if let Event::Text { text } = &event
            && text.len() > MAX_CONTENT_BYTES
        {
            self.enqueue_text_in_chunks(text).await;
            return;
        }
        event.truncate_labels();
        // The user has to see everything that they are asked to allow.
        let is_approval_request = matches!(event, Event::ApprovalRequest { .. });
        let max_bytes = if is_approval_request { usize::MAX } else { MAX_CONTENT_BYTES };
        event.truncate_middle(max_bytes);
        self.enqueue(event).await;
    }

    /// Waits until every event recorded so far is stored. Fails if the lease is lost first.
    pub async fn flush(&self) -> Result<()> {
        let (waiter, flushed) = oneshot::channel();
        let _ = self.queue.send(QueueItem::Flush(waiter));
        match flushed.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.wait_lease_lost().await),
        }
    }

    /// Waits until the lease is lost, and returns the cause.
    pub async fn wait_lease_lost(&self) -> Error {
        let mut upload_error = self.upload_error.clone();
        if let Ok(current) = upload_error.wait_for(Option::is_some).await
            && let Some(error) = current.as_ref()
        {
            return error.clone();
        }
        Error::conflict("the turn has ended")
    }

    /// Returns whether the lease has been lost, after which events are discarded.
    pub fn is_lease_lost(&self) -> bool {
        self.queue.is_closed()
    }

    /// Queues `text` as several events of at most [`MAX_CONTENT_BYTES`] each.
    async fn enqueue_text_in_chunks(&self, text: &str) {
        let mut remaining = text;
        while !remaining.is_empty() {
            let chunk_end = remaining.floor_char_boundary(MAX_CONTENT_BYTES);
            let (chunk, rest) = remaining.split_at(chunk_end);
            self.enqueue(Event::Text { text: chunk.to_owned() }).await;
            remaining = rest;
        }
    }

    /// Waits for space in the buffer, and then hands the event to the uploader.
    async fn enqueue(&self, event: Event) {
        // The size is capped, because an event larger than the buffer would wait forever.
        let size_bytes = (event.approx_bytes() + EVENT_OVERHEAD_BYTES).min(MAX_BUFFER_BYTES) as u32;
        if let Ok(permit) = self.buffer_space.clone().acquire_many_owned(size_bytes).await {
            let _ = self.queue.send(QueueItem::Event(event, permit));
        }
    }
}

impl EventUploader {
    /// Uploads batches until the recorder has been dropped and the queue is empty. Fails if the
    /// lease is lost.
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<QueueItem>) -> Result<()> {
        let heartbeat_interval = self.lease_ttl / HEARTBEATS_PER_TTL;
        let mut offset = 0;
        loop {
            let batch = match timeout(heartbeat_interval, queue.recv()).await {
                Ok(Some(first_item)) => Batch::collect(first_item, &mut queue),
                Ok(None) => return Ok(()),
                // An empty batch is uploaded as a heartbeat, which renews the lease.
                Err(_elapsed) => Batch::default(),
            };

            let is_only_flush = batch.events.is_empty() && !batch.flush_waiters.is_empty();
            if !is_only_flush {
                let event_count = batch.events.len() as u64;
                let op = RecordEvents { lease: self.lease.clone(), offset, events: batch.events };
                self.upload_with_retry(op).await?;
                offset += event_count;
            }
            for waiter in batch.flush_waiters {
                let _ = waiter.send(());
            }
        }
    }

    /// Uploads one batch. After a failure that may be temporary, it retries with backoff until the
    /// lease is due to expire.
    async fn upload_with_retry(&mut self, op: RecordEvents) -> Result<()> {
        let expires_at = self.renewed_at + self.lease_ttl;
        let min_request_timeout = self.lease_ttl / MIN_REQUEST_TIMEOUT_DIVISOR;
        let mut backoff = Backoff::default();
        loop {
            // If this process was suspended, the lease may look expired by the local clock. The
            // request still gets a little time, because only the store can decide that.
            let requested_at = Instant::now();
            let deadline = expires_at.max(requested_at + min_request_timeout);
            let request = timeout_at(deadline, self.backend.call(&self.caller, op.clone()));
            let error = match request.await {
                Ok(Ok(())) => {
                    self.renewed_at = requested_at;
                    return Ok(());
                }
                Ok(Err(error)) => error,
                Err(_elapsed) => Error::new(ErrorKind::Unavailable, "the store did not answer"),
            };

            let is_retryable = matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed);
            if !is_retryable {
                return Err(error);
            }
            if timeout_at(expires_at, backoff.sleep()).await.is_err() {
                return Err(error.with_context("the lease could not be renewed"));
            }
        }
    }
}

impl Batch {
    /// Builds a batch from `first_item` and the items that are already queued behind it.
    ///
    /// Events that arrive during one upload thus form the next batch, so a busy turn needs fewer
    /// writes.
    fn collect(first_item: QueueItem, queue: &mut mpsc::UnboundedReceiver<QueueItem>) -> Self {
        let mut batch = Self::default();
        batch.add(first_item);
        while batch.size_bytes < MAX_BATCH_BYTES
            && let Ok(item) = queue.try_recv()
        {
            batch.add(item);
        }
        batch
    }

    fn add(&mut self, item: QueueItem) {
        match item {
            QueueItem::Event(event, permit) => {
                self.size_bytes += permit.num_permits();
                self.permits.push(permit);
                self.push_or_merge(event);
            }
            QueueItem::Flush(waiter) => self.flush_waiters.push(waiter),
        }
    }

    /// Appends an event. Consecutive pieces of text, or of thinking, are merged into one event as
    /// long as that stays within [`MAX_CONTENT_BYTES`].
    fn push_or_merge(&mut self, event: Event) {
        match (self.events.last_mut(), &event) {
            (Some(Event::Text { text }), Event::Text { text: new_text })
            | (Some(Event::Thinking { text }), Event::Thinking { text: new_text })
                if text.len() + new_text.len() <= MAX_CONTENT_BYTES =>
            {
                text.push_str(new_text);
            }
            _ => self.events.push(event),
        }
    }
}
