//! Holds a lease: takes a turn's events to the store, in order and once, and renews it meanwhile.
//!
//! While the store is away, events wait in a bounded buffer, and then their source has to. Only the
//! store ends a lease. Our own clock serves just to give up no later than it will.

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

const BUFFER_BYTES: usize = 16 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// What an event takes beside its text.
const EVENT_OVERHEAD: usize = 256;
/// Of a piece of text, and of what is kept of a tool's input or output.
const PIECE_BYTES: usize = 64 << 10;

/// Dropping it lets the lease lapse, once what was recorded is stored.
pub struct EventRecorder {
    pub lease: Lease,
    queue: mpsc::UnboundedSender<Item>,
    room: Arc<Semaphore>,
    loss: watch::Receiver<Option<Error>>,
}

enum Item {
    Event(Event, OwnedSemaphorePermit),
    Flush(oneshot::Sender<()>),
}

struct Courier {
    backend: Arc<Backend>,
    caller: Caller,
    lease: Lease,
    length: Duration,
    /// When the last request that renewed the lease was sent.
    renewed_at: Instant,
}

impl EventRecorder {
    /// Begins a session that this process runs by itself.
    pub async fn open_session(
        site: &AppContext,
        kind: session::SessionKind,
        title: &str,
    ) -> Result<Self> {
        let (client, asked_at) = (site.client()?, Instant::now());
        let lease = Lease { session: sys::new_id()?, epoch: 1, key: sys::new_id()? };
        let folder = site.env.cwd()?.to_string_lossy().into_owned();
        client
            .call(OpenSession {
                lease: lease.clone(),
                kind,
                title: session::title_from_prompt(title),
                folder,
            })
            .await?;
        Ok(Self::start(site.backend.clone(), client.caller, lease, Lease::DEFAULT_TTL, asked_at))
    }

    /// `asked_at` is when the request that got the lease was sent.
    pub fn start(
        backend: Arc<Backend>,
        caller: Caller,
        lease: Lease,
        length: Duration,
        asked_at: Instant,
    ) -> Self {
        let ((queue, items), (lose, loss)) = (mpsc::unbounded_channel(), watch::channel(None));
        let courier =
            Courier { backend, caller, lease: lease.clone(), length, renewed_at: asked_at };
        tokio::spawn(async move { lose.send(courier.run(items).await.err()) });
        Self { lease, queue, room: Arc::new(Semaphore::new(BUFFER_BYTES)), loss }
    }

    /// Waits only while the buffer is full. A request for approval has to be within `limits::APPROVAL`.
    pub async fn record(&self, mut event: Event) {
        if let Event::Text { text } = &event
            && text.len() > PIECE_BYTES
        {
            let mut rest = text.as_str();
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                self.enqueue(Event::Text { text: piece.to_owned() }).await;
            }
            return;
        }
        event.truncate_labels();
        // The user has to see all that they are asked to allow.
        event.truncate_middle(if let Event::ApprovalRequest { .. } = event {
            usize::MAX
        } else {
            PIECE_BYTES
        });
        self.enqueue(event).await;
    }

    /// Waits until all that was recorded is stored.
    pub async fn flush(&self) -> Result<()> {
        let (done, is_done) = oneshot::channel();
        let _ = self.queue.send(Item::Flush(done));
        match is_done.await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.wait_lease_lost().await),
        }
    }

    /// Waits until the lease is lost, and answers why.
    pub async fn wait_lease_lost(&self) -> Error {
        let mut loss = self.loss.clone();
        let cause = loss.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or_else(|| Error::conflict("the turn has ended"))
    }

    pub fn is_lease_lost(&self) -> bool {
        self.queue.is_closed()
    }

    async fn enqueue(&self, event: Event) {
        let size = (event.approx_bytes() + EVENT_OVERHEAD).min(BUFFER_BYTES) as u32;
        if let Ok(room) = self.room.clone().acquire_many_owned(size).await {
            let _ = self.queue.send(Item::Event(event, room));
        }
    }
}

impl Courier {
    async fn run(mut self, mut items: mpsc::UnboundedReceiver<Item>) -> Result<()> {
        let mut first = 0;
        loop {
            let mut next = match timeout(self.length / 4, items.recv()).await {
                Ok(None) => return Ok(()),
                waited => waited.ok().flatten(),
            };
            // What came while the last batch was under way is the next, so a busy turn takes fewer writes.
            let (mut events, mut rooms, mut flushes, mut bytes) =
                (Vec::new(), Vec::new(), Vec::new(), 0);
            while let Some(item) = next {
                match item {
                    Item::Event(event, room) => {
                        bytes += room.num_permits();
                        rooms.push(room);
                        join(&mut events, event);
                    }
                    Item::Flush(done) => flushes.push(done),
                }
                next = (bytes < BATCH_BYTES).then(|| items.try_recv().ok()).flatten();
            }
            if flushes.is_empty() || !events.is_empty() {
                let count = events.len() as u64;
                self.deliver(RecordEvents { lease: self.lease.clone(), offset: first, events })
                    .await?;
                first += count;
            }
            flushes.into_iter().for_each(|done| _ = done.send(()));
        }
    }

    async fn deliver(&mut self, batch: RecordEvents) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            // After a pause of this process, it is still the store that says the lease has passed.
            let asked_at = Instant::now();
            let deadline = (self.renewed_at + self.length).max(asked_at + self.length / 60);
            let late = |_| Err(Error::new(ErrorKind::Unavailable, "the store did not answer"));
            match timeout_at(deadline, self.backend.call(&self.caller, batch.clone()))
                .await
                .unwrap_or_else(late)
            {
                Ok(()) => {
                    self.renewed_at = asked_at;
                    return Ok(());
                }
                Err(error) if !matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed) => {
                    return Err(error);
                }
                Err(error) => {
                    if timeout_at(self.renewed_at + self.length, backoff.sleep()).await.is_err() {
                        return Err(error.with_context("the lease could not be renewed"));
                    }
                }
            }
        }
    }
}

fn join(events: &mut Vec<Event>, event: Event) {
    match (events.last_mut(), &event) {
        (Some(Event::Text { text }), Event::Text { text: more })
        | (Some(Event::Thinking { text }), Event::Thinking { text: more })
            if text.len() + more.len() <= PIECE_BYTES =>
        {
            text.push_str(more)
        }
        _ => events.push(event),
    }
}
