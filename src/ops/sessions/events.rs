//! Reads a session's events page by page from a cursor, with optional long polling.
//!
//! A reader that keeps up is served from memory. The queries of the others are batched into a few SQL
//! statements.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};
use sqlx_macros::FromRow;
use tokio::time::Instant;

use super::expiry::expire_leases;
use super::table::{self, SessionRows};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::ids::{LeaseKey, SessionId, WorkerId};
use crate::model::session::{Session, StoredEvent};
use crate::model::time::UnixMicros;
use crate::ops::{Op, OpContext, worker_table};
use crate::store::{BatchedQuery, Db, RecentPage, Store, bulk_query};

const MAX_PAGE_EVENTS: u64 = 500;
const MAX_PAGE_BYTES: usize = 1024 * 1024;
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns one page of a session's events. The caller must be the session's user, its agent, or the
/// holder of its lease (the process that runs the current turn).
#[derive(Clone, Serialize, Deserialize)]
pub struct ReadEvents {
    pub session: SessionId,
    /// The number of the last event that the reader already has.
    pub after: u64,
    /// If set, the events are read backward: the page ends just before the event with this number.
    pub before: Option<u64>,
    /// Whether to wait a while for a new event, if there is none to return.
    pub long_poll: bool,
    /// A size limit for the page that is lower than the default. A page always includes one event,
    /// however large, if there is one to return.
    pub max_bytes: Option<usize>,
    /// The key of the session's lease, with which its holder proves that it may read the session.
    pub lease_key: Option<LeaseKey>,
    /// The [`Session::revision`] that the reader already has. The response then includes the session
    /// only if it has changed.
    pub known_revision: Option<u64>,
}

/// The response to [`ReadEvents`]. [`Self::into_page`] completes it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReadEventsResponse {
    entries: Vec<StoredEvent>,
    event_count: u64,
    /// The session, unless the reader already has its current revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<Box<Session>>,
    has_live_worker: bool,
}

impl ReadEventsResponse {
    /// Returns the page. `known_session` is the session whose revision was sent in the request, if
    /// any.
    pub fn into_page(self, known_session: Option<&Session>) -> Result<SessionPage> {
        let session = self.session.map(|session| *session).or_else(|| known_session.cloned());
        let mut session = session.ok_or_else(|| Error::failed("the store sent no session"))?;
        session.event_count = self.event_count;
        if let Some(last) = self.entries.last() {
            session.updated_at = session.updated_at.max(last.time);
        }
        Ok(SessionPage { entries: self.entries, session, has_live_worker: self.has_live_worker })
    }
}

/// A page of events, with the state of their session.
#[derive(Debug)]
pub struct SessionPage {
    /// The events, in ascending order of their numbers.
    pub entries: Vec<StoredEvent>,
    /// The session as it was when the events were read. It may have more events than this page.
    pub session: Session,
    /// Whether a turn of the session is leased or the session's worker is live.
    pub has_live_worker: bool,
}

impl Op for ReadEvents {
    const NAME: &'static str = "sessions/events";
    const ACCESS: AccessLevel = AccessLevel::Authenticated;
    const IS_FREQUENT: bool = true;
    type Output = ReadEventsResponse;

    fn max_wait(&self) -> Duration {
        if self.long_poll { LONG_POLL_TIMEOUT } else { Duration::ZERO }
    }

    fn prefers_stream(&self) -> bool {
        self.long_poll
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ReadEventsResponse> {
        if !self.long_poll {
            return Ok(self.query_page(cx).await?.response);
        }
        // Listening starts before the first read, so that no event in between is missed.
        let mut listener = cx.store.listen(self.session.as_str()).await?;
        let mut deadline = Instant::now() + self.max_wait();
        let mut has_waited = false;
        loop {
            let EventPage { response, valid_for } = self.read_page(cx, has_waited).await?;
            let poll_time_left = deadline.saturating_duration_since(Instant::now());
            if !response.entries.is_empty() || poll_time_left.is_zero() {
                return Ok(response);
            }
            let can_wait_again = listener.wait(poll_time_left.min(valid_for)).await;
            has_waited = true;
            if !can_wait_again {
                // The store has closed its listeners, so the next read is the last.
                deadline = Instant::now();
            }
        }
    }
}

impl ReadEvents {
    /// Returns a request for the first page of a session.
    pub fn new(session: SessionId) -> Self {
        Self {
            session,
            after: 0,
            before: None,
            long_poll: false,
            max_bytes: None,
            lease_key: None,
            known_revision: None,
        }
    }

    /// Reads a long poll's page, from memory if that can be trusted.
    async fn read_page(&self, cx: &OpContext<'_>, has_waited: bool) -> Result<EventPage> {
        if let Some(page) = self.recent_page(cx) {
            // What has ended a wait may be a change by another process, which only a query shows.
            let may_lack_events = has_waited && page.response.entries.is_empty();
            if !may_lack_events {
                return Ok(page);
            }
        }
        // Boxing keeps this future small, as thousands of them may be waiting.
        Box::pin(self.query_page(cx)).await
    }

    /// Returns the page from this process's memory, if the reader is following the session closely.
    fn recent_page(&self, cx: &OpContext<'_>) -> Option<EventPage> {
        if !cx.has_full_access() || self.before.is_some() || self.max_bytes.is_some() {
            return None;
        }
        let RecentPage { events, event_count, expires_at } = cx.store.recent_events.page(
            cx.user,
            &self.session,
            self.known_revision?,
            self.after,
        )?;
        let response = ReadEventsResponse {
            entries: events,
            event_count,
            session: None,
            has_live_worker: true,
        };
        Some(EventPage {
            response,
            valid_for: expires_at.saturating_duration_since(Instant::now()),
        })
    }

    /// Reads the page from the database. If the session's lease has expired, ends that turn first.
    async fn query_page(&self, cx: &OpContext<'_>) -> Result<EventPage> {
        let lease_key = cx.lease_key(self.lease_key.as_ref()).cloned();
        let mut request = Self { lease_key, ..self.clone() };
        loop {
            let query = EventQuery {
                user: cx.user.to_owned(),
                has_full_access: cx.has_full_access(),
                request: request.clone(),
            };
            let page = cx.store.batched(query).await?;
            let has_lease_expired = page.valid_for.is_zero();
            if !has_lease_expired {
                return Ok(page);
            }
            // Expiring the lease ends its turn and adds an event, so the page is read again.
            expire_leases(cx).await?;
            // A damaged session's lease cannot be expired, so this loop would never end. Asking
            // for the whole session makes the next read fail with the damage.
            request.known_revision = None;
        }
    }

    /// Returns the event numbers of a full page, in a session that has `event_count` events. The
    /// size limit is not applied yet.
    fn full_page_numbers(&self, event_count: u64) -> Range<u64> {
        if self.after >= event_count {
            return 0..0;
        }
        if let Some(before) = self.before {
            let end = before.min(event_count + 1);
            return end.saturating_sub(MAX_PAGE_EVENTS)..end;
        }
        let first = self.after + 1;
        let last = event_count.min(self.after + MAX_PAGE_EVENTS);
        first..last + 1
    }

    /// Returns the numbers of those `events` that are within the page's size limit, starting from
    /// the cursor. The event next to the cursor is included even if it alone exceeds the limit.
    fn numbers_within_size_limit(&self, mut events: Vec<EventSize>) -> Range<u64> {
        if self.before.is_some() {
            events.sort_by_key(|event| Reverse(event.number));
        } else {
            events.sort_by_key(|event| event.number);
        }
        let Some(nearest) = events.first() else { return 0..0 };

        let mut bytes_left = self.max_bytes.unwrap_or(MAX_PAGE_BYTES).min(MAX_PAGE_BYTES) as i64;
        let mut farthest = nearest;
        for event in &events {
            bytes_left -= event.bytes;
            if bytes_left < 0 {
                break;
            }
            farthest = event;
        }
        let first = nearest.number.min(farthest.number) as u64;
        let last = nearest.number.max(farthest.number) as u64;
        first..last + 1
    }
}

/// One reader's request for a page, as part of a batch.
struct EventQuery {
    user: String,
    /// Whether the reader may see all of the user's sessions, and so needs no lease key.
    has_full_access: bool,
    request: ReadEvents,
}

/// The result of an [`EventQuery`].
struct EventPage {
    response: ReadEventsResponse,
    /// The time after which the page has to be read again even without a notification, as when the
    /// session's lease expires.
    valid_for: Duration,
}

/// The events that one query of a batch needs.
#[derive(Clone)]
struct EventRange<'a> {
    /// The position of the query in its batch.
    query_index: usize,
    session_id: &'a SessionId,
    numbers: Range<u64>,
}

/// The stored size of one event.
#[derive(Clone)]
struct EventSize {
    number: i64,
    bytes: i64,
}

impl BatchedQuery for EventQuery {
    // Each page may take a megabyte.
    const MAX_BATCH_SIZE: usize = 128;
    type Output = EventPage;

    /// Reads a page for each query. This needs no transaction, because an event never changes once
    /// its session's row counts it.
    async fn run_batch(store: &Store, queries: &[Self]) -> Result<Vec<Result<EventPage>>> {
        let mut db = store.read_pool().acquire().await?;
        let headers = SessionHeader::read_all(&mut db, queries).await?;
        let changed_sessions = queries.iter().filter(|query| query.needs_session(&headers));
        let session_ids: Vec<_> = changed_sessions.map(|query| &query.request.session).collect();
        let rows = SessionRows::read(&mut db, &session_ids).await?;
        let now = store.now_micros(&mut db).await?;

        let mut pages = Vec::new();
        let mut ranges = Vec::new();
        for (query_index, query) in queries.iter().enumerate() {
            let page = query.page_without_events(&mut db, &headers, &rows, now).await;
            let event_count = page.as_ref().map_or(0, |page| page.response.event_count);
            ranges.push(EventRange {
                query_index,
                session_id: &query.request.session,
                numbers: query.request.full_page_numbers(event_count),
            });
            pages.push(page);
        }

        apply_size_limits(&mut db, queries, &mut ranges).await?;
        fill_pages(&mut db, ranges, &mut pages).await?;
        Ok(pages)
    }
}

/// The few columns of a session that every read of its events needs.
#[derive(FromRow)]
struct SessionHeader {
    id: SessionId,
    owner: String,
    event_count: i64,
    revision: i64,
    worker_id: Option<WorkerId>,
    lease_key: Option<LeaseKey>,
    lease_expires_at: Option<UnixMicros>,
    /// The time from which the session has an abandoned turn to end, such as its lease's expiry.
    due_at: Option<UnixMicros>,
}

/// The headers of the sessions in a batch, keyed by session id.
type SessionHeaders = HashMap<SessionId, SessionHeader>;

impl SessionHeader {
    async fn read_all(db: &mut Db, queries: &[EventQuery]) -> Result<SessionHeaders> {
        let sql = "SELECT id, owner, event_count, revision, worker_id, lease_key, lease_expires_at,
                       due_at
                   FROM sessions WHERE id IN (VALUES (?))";
        let rows = bulk_query(db, sql, queries, |sql, query| sql.bind(&query.request.session));
        let mut headers = HashMap::new();
        for row in rows.await? {
            let header = Self::from_row(&row)?;
            headers.insert(header.id.clone(), header);
        }
        Ok(headers)
    }
}

impl EventQuery {
    /// Returns the header of the query's session, if the session exists and the reader may see it.
    fn authorized_header<'a>(&self, headers: &'a SessionHeaders) -> Option<&'a SessionHeader> {
        let header = headers.get(&self.request.session)?;
        let holds_lease = header.lease_key.is_some() && header.lease_key == self.request.lease_key;
        let is_authorized = header.owner == self.user && (self.has_full_access || holds_lease);
        is_authorized.then_some(header)
    }

    /// Returns whether the response has to include the whole session.
    fn needs_session(&self, headers: &SessionHeaders) -> bool {
        let header = self.authorized_header(headers);
        header.is_some_and(|header| self.request.known_revision != Some(header.revision as u64))
    }

    /// Checks that the reader may see the session, and returns a page that has no events yet.
    async fn page_without_events(
        &self,
        db: &mut Db,
        headers: &SessionHeaders,
        rows: &SessionRows,
        now: UnixMicros,
    ) -> Result<EventPage> {
        let id = &self.request.session;
        let header =
            self.authorized_header(headers).ok_or_else(|| table::not_found_error(id.as_str()))?;
        let mut response = ReadEventsResponse {
            entries: Vec::new(),
            event_count: header.event_count as u64,
            session: None,
            has_live_worker: header.lease_expires_at.is_some(),
        };
        let valid_for = match header.due_at {
            Some(expires_at) => expires_at.saturating_duration_since(now),
            None => Duration::MAX,
        };
        if self.needs_session(headers) {
            // The session was read after its header, so it may have more events.
            let (session, _) = rows.get(&self.user, id)?;
            response.event_count = session.event_count;
            response.session = Some(Box::new(session));
        }
        if !response.has_live_worker
            && let Some(worker_id) = &header.worker_id
        {
            response.has_live_worker =
                worker_table::is_live(db, &self.user, worker_id, now).await?;
        }
        Ok(EventPage { response, valid_for })
    }
}

/// Shrinks each range to the events that are within its page's size limit. There is one range for
/// each query.
///
/// Only the sizes of the events are read here, so that no event is loaded just to be dropped.
async fn apply_size_limits(
    db: &mut Db,
    queries: &[EventQuery],
    ranges: &mut [EventRange<'_>],
) -> Result<()> {
    // A single event is always included, so its size does not matter.
    let has_several_events = |range: &EventRange<'_>| range.numbers.end - range.numbers.start > 1;
    let ranges_to_measure: Vec<_> =
        ranges.iter().filter(|range| has_several_events(range)).cloned().collect();

    let sql = "WITH wanted (query_index, id, range_start, range_end) AS (VALUES (?, ?, ?, ?))
               SELECT query_index, number, CAST(octet_length(event) AS BIGINT)
               FROM wanted CROSS JOIN events
               WHERE session = id AND number >= range_start AND number < range_end";
    let mut sizes_by_query = vec![Vec::new(); queries.len()];
    for (query_index, row) in select_ranges(db, sql, ranges_to_measure).await? {
        let size = EventSize { number: row.try_get(1)?, bytes: row.try_get(2)? };
        sizes_by_query[query_index].push(size);
    }

    for (range, sizes) in ranges.iter_mut().zip(sizes_by_query) {
        if has_several_events(range) {
            range.numbers = queries[range.query_index].request.numbers_within_size_limit(sizes);
        }
    }
    Ok(())
}

/// Reads the events in each range into its page. A damaged event fails only the page it is on.
async fn fill_pages(
    db: &mut Db,
    ranges: Vec<EventRange<'_>>,
    pages: &mut [Result<EventPage>],
) -> Result<()> {
    let sql = "WITH wanted (query_index, id, range_start, range_end) AS (VALUES (?, ?, ?, ?))
               SELECT query_index, events.* FROM wanted CROSS JOIN events
               WHERE session = id AND number >= range_start AND number < range_end";
    for (query_index, row) in select_ranges(db, sql, ranges).await? {
        match EventRow::from_row(&row)?.into_stored_event() {
            Ok(event) => {
                if let Ok(page) = &mut pages[query_index] {
                    page.response.entries.push(event);
                }
            }
            Err(error) => pages[query_index] = Err(error),
        }
    }
    for page in pages.iter_mut().flatten() {
        page.response.entries.sort_by_key(|event| event.number);
    }
    Ok(())
}

/// Runs `sql` for all the ranges that are not empty. Returns each row with the index of the query
/// that it belongs to, which `sql` must select as its first column.
async fn select_ranges(
    db: &mut Db,
    sql: &'static str,
    mut ranges: Vec<EventRange<'_>>,
) -> Result<Vec<(usize, AnyRow)>> {
    ranges.retain(|range| !range.numbers.is_empty());
    let rows = bulk_query(db, sql, &ranges, |query, range| {
        query
            .bind(range.query_index as i64)
            .bind(range.session_id)
            .bind(range.numbers.start as i64)
            .bind(range.numbers.end as i64)
    })
    .await?;

    let mut indexed_rows = Vec::with_capacity(rows.len());
    for row in rows {
        let query_index: i64 = row.try_get(0)?;
        indexed_rows.push((query_index as usize, row));
    }
    Ok(indexed_rows)
}

/// A row of the `events` table.
#[derive(FromRow)]
pub(in crate::ops) struct EventRow {
    session: SessionId,
    number: i64,
    turn: i64,
    time: UnixMicros,
    /// The event as JSON.
    event: String,
}

impl EventRow {
    /// Parses the row. Fails with an error that names the event if its JSON is damaged.
    pub fn into_stored_event(self) -> Result<StoredEvent> {
        let Self { session, number, turn, time, event } = self;
        let event = serde_json::from_str(&event).map_err(|error| {
            table::damaged_event_error(session.as_str(), number).with_source(error)
        })?;
        Ok(StoredEvent {
            number: number as u64,
            turn: turn as u32,
            time: time.to_timestamp()?,
            event,
        })
    }
}
