//! Combines concurrent queries of the same type into one round trip to the database.
//!
//! This is group commit: the queries that arrive while one batch runs form the next batch. No query
//! is delayed to fill a batch. A query never joins a batch that has already started, so its result
//! is not stale. A busy server pays for one commit or query instead of hundreds.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::Store;
use crate::error::{Error, ErrorKind, Result};

/// The longest time that a batch waits for the previous batch to finish.
const PREVIOUS_BATCH_TIMEOUT: Duration = Duration::from_secs(2);

/// A query that can run together with others of its type. Submit one with [`Store::batched`].
pub trait BatchedQuery: Sized + Send + Sync + 'static {
    /// The maximum number of queries in one batch.
    const MAX_BATCH_SIZE: usize = 1024;
    /// The result of one query.
    type Output: Send + 'static;

    /// Runs all `queries`, and returns one result for each, in the same order.
    ///
    /// If the batch as a whole fails, it must not have changed anything, because its queries may
    /// then be retried one by one.
    fn run_batch(
        store: &Store,
        queries: &[Self],
    ) -> impl Future<Output = Result<Vec<Result<Self::Output>>>> + Send;
}

/// The waiting queries, in one [`Queue`] for each query type. A type has a queue exactly as long as
/// a task is running its batches.
#[derive(Debug, Default)]
pub struct BatchQueues(Mutex<HashMap<TypeId, Box<dyn Any + Send>>>);

/// A list of queries of one type, each with the channel on which its caller awaits the result.
type Queue<Q> = Vec<(Q, oneshot::Sender<Result<<Q as BatchedQuery>::Output>>)>;

impl Store {
    /// Runs `query` in the next batch of its type, and returns its result.
    ///
    /// The caller must not hold a transaction, because the batch might wait for that transaction
    /// and deadlock.
    pub async fn batched<Q: BatchedQuery>(&self, query: Q) -> Result<Q::Output> {
        let (sender, receiver) = oneshot::channel();
        self.enqueue(query, sender);
        match receiver.await {
            Ok(result) => result,
            Err(_) => Err(Error::new(ErrorKind::Unavailable, "the store has closed")),
        }
    }

    /// Adds `query` to the queue for its type. If there is no such queue, creates it and spawns the
    /// task that drains it.
    fn enqueue<Q: BatchedQuery>(&self, query: Q, sender: oneshot::Sender<Result<Q::Output>>) {
        let query_type = TypeId::of::<Q>();
        let mut queues = self.queues.lock();
        match queues.get_mut(&query_type).and_then(|queue| queue.downcast_mut::<Queue<Q>>()) {
            Some(queue) => queue.push((query, sender)),
            None => {
                let queue: Queue<Q> = vec![(query, sender)];
                queues.insert(query_type, Box::new(queue));
                tokio::spawn(drain_queue::<Q>(self.clone()));
            }
        }
    }
}

/// Runs one batch after another until the queue for `Q` is empty.
async fn drain_queue<Q: BatchedQuery>(store: Store) {
    while let Some(batch) = store.queues.next_batch::<Q>() {
        let task = tokio::spawn(run_and_reply(store.clone(), batch));
        // A batch whose connection hangs must not block the queue. After the timeout, the batch is
        // left running in the background.
        let _ = tokio::time::timeout(PREVIOUS_BATCH_TIMEOUT, task).await;
    }
}

/// Runs one batch, and sends each caller its result.
async fn run_and_reply<Q: BatchedQuery>(store: Store, batch: Queue<Q>) {
    let (queries, senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
    let results = match Q::run_batch(&store, &queries).await {
        Ok(results) => results,
        Err(error) if error.kind == ErrorKind::Unavailable || queries.len() == 1 => {
            queries.iter().map(|_| Err(error.clone())).collect()
        }
        // One query may have hit a damaged row, and that must not fail the others.
        Err(_) => retry_one_by_one(&store, &queries).await,
    };
    for (sender, result) in senders.into_iter().zip(results) {
        let _ = sender.send(result);
    }
}

/// Runs each of `queries` as a batch of its own.
async fn retry_one_by_one<Q: BatchedQuery>(store: &Store, queries: &[Q]) -> Vec<Result<Q::Output>> {
    let mut results = Vec::new();
    for batch_of_one in queries.chunks(1) {
        match Q::run_batch(store, batch_of_one).await {
            Ok(batch_results) => results.extend(batch_results),
            Err(error) => results.push(Err(error)),
        }
    }
    results
}

impl BatchQueues {
    /// Takes the next batch from the queue for `Q`. If the queue is empty, removes it and returns
    /// `None`.
    fn next_batch<Q: BatchedQuery>(&self) -> Option<Queue<Q>> {
        let query_type = TypeId::of::<Q>();
        let mut queues = self.lock();
        let queue: &mut Queue<Q> = queues.get_mut(&query_type)?.downcast_mut()?;
        if queue.is_empty() {
            queues.remove(&query_type);
            return None;
        }
        let batch_size = queue.len().min(Q::MAX_BATCH_SIZE);
        Some(queue.drain(..batch_size).collect())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<TypeId, Box<dyn Any + Send>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::temp_store;
    use super::*;

    const FAILS_WHOLE_BATCH: usize = 0;
    const HANGS_BATCH: usize = 100;

    /// A query that returns its number and the size of its batch. An odd number fails on its own.
    struct NumberedQuery(usize);

    impl BatchedQuery for NumberedQuery {
        type Output = (usize, usize);

        async fn run_batch(_: &Store, batch: &[Self]) -> Result<Vec<Result<(usize, usize)>>> {
            if batch[0].0 == HANGS_BATCH {
                std::future::pending::<()>().await;
            }
            if batch.iter().any(|query| query.0 == FAILS_WHOLE_BATCH) {
                return Err(Error::failed("all"));
            }
            let result_of = |Self(number): &Self| match number % 2 {
                0 => Ok((*number, batch.len())),
                _ => Err(Error::failed("one")),
            };
            Ok(batch.iter().map(result_of).collect())
        }
    }

    #[tokio::test]
    async fn concurrent_queries_share_a_batch_and_each_gets_its_own_result() {
        let (_temp_dir, store) = temp_store().await;
        let run = |number| store.batched(NumberedQuery(number));
        let failed = |message| Err(Error::failed(message));

        // One query can fail without affecting the rest of its batch.
        assert_eq!(tokio::join!(run(2), run(3), run(4)), (Ok((2, 3)), failed("one"), Ok((4, 3))));

        // When the whole batch fails, its queries are retried one by one.
        assert_eq!(tokio::join!(run(FAILS_WHOLE_BATCH), run(2)), (failed("all"), Ok((2, 1))));

        // A batch that hangs does not block the next one forever.
        let short_timeout = PREVIOUS_BATCH_TIMEOUT / 20;
        assert!(tokio::time::timeout(short_timeout, run(HANGS_BATCH)).await.is_err());
        assert_eq!(run(6).await, Ok((6, 1)));
    }
}
