//! Following a session's events from a cursor. A busy server looks for many readers at once.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{FromRow, Row};
use tokio::time::Instant;

use super::table::{self, SessionRows};
use super::txn::expire_leases;
use crate::error::Result;
use crate::model::access::{AccessLevel, Principal};
use crate::model::session::{self, Session, StoredEvent};
use crate::ops::{Op, OpContext, timestamp_from_micros, workers};
use crate::store::{BatchedQuery, Db, Store, bulk_query};

const PAGE_EVENTS: u64 = 500;
const PAGE_BYTES: usize = 1 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// For the session's user, its agent, and the holder of its lease.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ReadEvents {
    pub session: String,
    /// The number of the last event that the reader has.
    pub after: u64,
    /// Read backward instead: the page ends just before this event.
    pub before: Option<u64>,
    /// Whether to wait a while for an event, if there is none.
    pub long_poll: bool,
    /// A smaller page than usual. It always has an event, if there is one.
    pub max_bytes: Option<usize>,
    /// That of the lease.
    pub lease_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadEventsResponse {
    pub entries: Vec<StoredEvent>,
    /// As it was when they were read. It may have more events.
    pub session: Session,
    pub has_live_worker: bool,
}

impl Op for ReadEvents {
    const NAME: &'static str = "sessions/events";
    const ACCESS: AccessLevel = AccessLevel::Identity;
    type Output = ReadEventsResponse;

    fn max_wait(&self) -> Duration {
        if self.long_poll { LONGEST_WAIT } else { Duration::ZERO }
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ReadEventsResponse> {
        session::validate_id(&self.session)?;
        let mut listener =
            if self.long_poll { Some(cx.store.listen(&self.session).await?) } else { None };
        let mut deadline = Instant::now() + self.max_wait();
        loop {
            let look = Look { reader: cx.principal.clone(), op: self.clone() };
            let Sight { page, until_lapse } = cx.store.batched(look).await?;
            let left = deadline.saturating_duration_since(Instant::now());
            match &mut listener {
                _ if until_lapse.is_zero() => expire_leases(cx).await?,
                Some(listener) if page.entries.is_empty() && !left.is_zero() => {
                    if !listener.wait(left.min(until_lapse)).await {
                        deadline = Instant::now();
                    }
                }
                _ => return Ok(page),
            }
        }
    }
}

impl ReadEvents {
    /// The numbers of a full page, in a session with this many events.
    fn numbers(&self, events: u64) -> Range<u64> {
        match self.before {
            _ if self.after >= events => 0..0,
            None => self.after + 1..events.min(self.after + PAGE_EVENTS) + 1,
            Some(before) => {
                let end = before.min(events + 1);
                end.saturating_sub(PAGE_EVENTS)..end
            }
        }
    }

    /// Those that fit the page, of events with these numbers and sizes.
    fn fitting(&self, mut sizes: Vec<(i64, i64)>) -> Range<u64> {
        sizes.sort_by_key(|(number, _)| if self.before.is_some() { -number } else { *number });
        let mut room = self.max_bytes.unwrap_or(PAGE_BYTES).min(PAGE_BYTES) as i64;
        let fitting = sizes.iter().take_while(|(_, size)| {
            room -= size;
            room >= 0
        });
        match sizes.first().zip(fitting.last().or(sizes.first())) {
            Some(((a, _), (b, _))) => *a.min(b) as u64..*a.max(b) as u64 + 1,
            None => 0..0,
        }
    }
}

struct Look {
    reader: Principal,
    op: ReadEvents,
}

struct Sight {
    page: ReadEventsResponse,
    /// How long the session's lease has left.
    until_lapse: Duration,
}

/// Which look it is for, its session, and the numbers of the events.
type Span<'a> = (usize, &'a str, Range<u64>);

impl BatchedQuery for Look {
    type Output = Sight;

    /// It needs no transaction, as the events that a session's row counts never change.
    async fn run_batch(store: &Store, looks: &[Self]) -> Result<Vec<Result<Sight>>> {
        let db = &mut *store.read_pool().acquire().await?;
        let rows =
            SessionRows::read(db, &Vec::from_iter(looks.iter().map(|look| &look.op.session)))
                .await?;
        let (now, mut sights, mut spans) = (store.now_micros(db).await?, Vec::new(), Vec::new());
        for (index, look) in looks.iter().enumerate() {
            let sight = look.at_session(db, &rows, now).await;
            let events = sight.as_ref().map_or(0, |sight| sight.page.session.event_count);
            spans.push((index, &*look.op.session, look.op.numbers(events)));
            sights.push(sight);
        }

        // The sizes come first, so that no more is read than fits. One event always does.
        let long =
            Vec::from_iter(spans.iter().filter(|(.., span)| span.end - span.start > 1).cloned());
        let sql = "WITH wanted (look, id, first, past) AS (VALUES (?, ?, ?, ?))
                   SELECT look, number, CAST(octet_length(event) AS BIGINT)
                   FROM wanted CROSS JOIN events
                   WHERE session = id AND number >= first AND number < past";
        let mut sizes = vec![Vec::new(); looks.len()];
        for (index, row) in select(db, sql, long.clone()).await? {
            sizes[index].push((row.try_get(1)?, row.try_get(2)?));
        }
        for (index, ..) in long {
            spans[index].2 = looks[index].op.fitting(std::mem::take(&mut sizes[index]));
        }

        let sql = "WITH wanted (look, id, first, past) AS (VALUES (?, ?, ?, ?))
                   SELECT look, events.* FROM wanted CROSS JOIN events
                   WHERE session = id AND number >= first AND number < past";
        for (index, row) in select(db, sql, spans).await? {
            match (&mut sights[index], EventRow::from_row(&row)?.into_entry()) {
                (Ok(sight), Ok(entry)) => sight.page.entries.push(entry),
                (sight, Err(error)) => *sight = Err(error),
                (Err(_), Ok(_)) => {}
            }
        }
        for sight in sights.iter_mut().flatten() {
            sight.page.entries.sort_by_key(|entry| entry.number);
        }
        Ok(sights)
    }
}

impl Look {
    /// All but the events.
    async fn at_session(&self, db: &mut Db, rows: &SessionRows, now: i64) -> Result<Sight> {
        let Self { reader, op } = self;
        let (session, turns) = rows.get_authorized(reader, &op.session, op.lease_key.as_deref())?;
        let has_live_worker = match session.settings.worker_id() {
            Some(id) if !turns.is_leased() => workers::is_live(db, &reader.user, id, now).await?,
            _ => turns.is_leased(),
        };
        let until_lapse = turns
            .next_expiry()
            .map_or(Duration::MAX, |due| Duration::from_micros((due - now).max(0) as u64));
        Ok(Sight {
            page: ReadEventsResponse { entries: Vec::new(), session, has_live_worker },
            until_lapse,
        })
    }
}

/// Each row with the look that it is for.
async fn select(
    db: &mut Db,
    sql: &'static str,
    mut spans: Vec<Span<'_>>,
) -> Result<Vec<(usize, AnyRow)>> {
    spans.retain(|(.., numbers)| !numbers.is_empty());
    let rows = bulk_query(db, sql, &spans, |query, (index, id, numbers)| {
        query.bind(*index as i64).bind(*id).bind(numbers.start as i64).bind(numbers.end as i64)
    });
    rows.await?.into_iter().map(|row| Ok((row.try_get::<i64, _>(0)? as usize, row))).collect()
}

#[derive(FromRow)]
pub(in crate::ops) struct EventRow {
    session: String,
    number: i64,
    turn: i64,
    time: i64,
    event: String,
}

impl EventRow {
    pub fn into_entry(self) -> Result<StoredEvent> {
        let Self { session, number, turn, time, event } = self;
        let event = serde_json::from_str(&event)
            .map_err(|_| table::damaged_event_error(&session, number))?;
        Ok(StoredEvent {
            number: number as u64,
            turn: turn as u32,
            time: timestamp_from_micros(time)?,
            event,
        })
    }
}
