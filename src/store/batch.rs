//! Lets requests of one kind share a trip to the database.
//!
//! Those that come while a trip is under way make up the next. So none waits for company, none is
//! answered from before it came, and a busy server pays for one commit or query in place of hundreds.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::Store;
use crate::error::{Error, ErrorKind, Result};

const ON_ONE_TRIP: usize = 256;
/// How long the next trip waits for the last.
const PATIENCE: Duration = Duration::from_secs(2);

pub trait BatchedQuery: Sized + Send + Sync + 'static {
    type Output: Send + 'static;

    /// Answers each, in their order. After the outer error, nothing may have been changed.
    fn run_batch(
        store: &Store,
        errands: &[Self],
    ) -> impl Future<Output = Result<Vec<Result<Self::Output>>>> + Send;
}

/// A kind of errand has a queue for as long as a task is running its trips.
#[derive(Debug, Default)]
pub struct BatchQueues(Mutex<HashMap<TypeId, Box<dyn Any + Send>>>);

type Queue<E> = Vec<(E, oneshot::Sender<Result<<E as BatchedQuery>::Output>>)>;

impl Store {
    /// The caller must hold no transaction, which the trip might have to wait for.
    pub async fn batched<E: BatchedQuery>(&self, errand: E) -> Result<E::Output> {
        let (answer, answered) = oneshot::channel();
        {
            let mut queues = self.queues.lock();
            match queues.get_mut(&TypeId::of::<E>()).and_then(|queue| queue.downcast_mut()) {
                Some(queue) => Queue::<E>::push(queue, (errand, answer)),
                None => {
                    queues.insert(TypeId::of::<E>(), Box::new(vec![(errand, answer)]));
                    tokio::spawn(run_trips::<E>(self.clone()));
                }
            }
        }
        answered
            .await
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Unavailable, "the store has closed")))
    }
}

async fn run_trips<E: BatchedQuery>(store: Store) {
    while let Some(trip) = store.queues.next_trip::<E>() {
        // One whose connection has gone silent is left to itself.
        let _ = tokio::time::timeout(PATIENCE, tokio::spawn(run_trip(store.clone(), trip))).await;
    }
}

async fn run_trip<E: BatchedQuery>(store: Store, trip: Queue<E>) {
    let (errands, answers): (Vec<_>, Vec<_>) = trip.into_iter().unzip();
    let mut outcomes = Vec::new();
    match E::run_batch(&store, &errands).await {
        Ok(all) => outcomes = all,
        Err(error) if error.kind == ErrorKind::Unavailable || errands.len() == 1 => {
            outcomes.extend(errands.iter().map(|_| Err(error.clone())))
        }
        // One of them may have met a damaged row, and the others must not fail for that.
        Err(_) => {
            for alone in errands.chunks(1) {
                outcomes.extend(
                    E::run_batch(&store, alone).await.unwrap_or_else(|error| vec![Err(error)]),
                );
            }
        }
    }
    answers.into_iter().zip(outcomes).for_each(|(answer, outcome)| _ = answer.send(outcome));
}

impl BatchQueues {
    fn next_trip<E: BatchedQuery>(&self) -> Option<Queue<E>> {
        let mut queues = self.lock();
        let queue: &mut Queue<E> = queues.get_mut(&TypeId::of::<E>())?.downcast_mut()?;
        if queue.is_empty() {
            queues.remove(&TypeId::of::<E>());
            return None;
        }
        Some(queue.drain(..queue.len().min(ON_ONE_TRIP)).collect())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<TypeId, Box<dyn Any + Send>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::scratch;
    use super::*;

    /// Answers its number and the size of its trip. An odd one fails, 0 fails its trip, and 100 hangs it.
    struct Numbered(usize);

    impl BatchedQuery for Numbered {
        type Output = (usize, usize);

        async fn run_batch(_: &Store, trip: &[Self]) -> Result<Vec<Result<(usize, usize)>>> {
            if trip[0].0 == 100 {
                std::future::pending::<()>().await;
            }
            if trip.iter().any(|errand| errand.0 == 0) {
                return Err(Error::failed("all"));
            }
            let answer = |Self(number): &Self| match number % 2 {
                0 => Ok((*number, trip.len())),
                _ => Err(Error::failed("one")),
            };
            Ok(trip.iter().map(answer).collect())
        }
    }

    #[tokio::test]
    async fn errands_share_a_trip_and_each_gets_its_own_answer() {
        let (_folder, store) = scratch().await;
        let run = |number| store.batched(Numbered(number));
        let failed = |message| Err(Error::failed(message));
        assert_eq!(tokio::join!(run(2), run(3), run(4)), (Ok((2, 3)), failed("one"), Ok((4, 3))));
        assert_eq!(tokio::join!(run(0), run(2)), (failed("all"), Ok((2, 1))));
        assert!(tokio::time::timeout(PATIENCE / 20, run(100)).await.is_err());
        assert_eq!(run(6).await, Ok((6, 1)));
    }
}
