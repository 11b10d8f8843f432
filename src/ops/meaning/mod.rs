//! Prepares searches by meaning, and keeps the documents' vectors filled in.
//!
//! A document is stored without its vector. A search waits a moment for the first few that are missing,
//! and leaves the rest to a task in the background. A model that fails never fails a search, which then goes by words alone.

mod texts;

use std::sync::Arc;
use std::time::{Duration, Instant};

use sentence_model::vector;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedMutexGuard, oneshot};

use super::{Op, OpContext};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::{exact_words, limits};
use crate::store::Store;
use crate::store::search::model::Model;
use crate::store::search::{Partition, Query, vectors};

/// The amount of text that a search waits for, which takes about a tenth of a second.
const AWAITED_TOKENS: usize = 400;
/// The time after which it goes on without that, as on a busy machine.
const MAX_WAIT: Duration = Duration::from_millis(500);
/// The most documents whose vectors are made and stored at a time.
const BATCH_DOCUMENTS: usize = 64;
/// The time for which one [`UpdateVectors`] works.
const UPDATE_DURATION: Duration = Duration::from_secs(1);

/// Returns the query with which to search `partitions` for `text`. The caller must not have a
/// transaction open, because this may write.
pub(super) async fn prepare_query<'a>(
    store: &Store,
    partitions: &[Partition],
    text: &'a str,
) -> Result<Query<'a>> {
    limits::QUERY_BYTES.check(text.len())?;
    let meaning = embed_query(store, partitions, text).await.unwrap_or_else(|error| {
        tracing::warn!("searching by words alone: {error}");
        None
    });
    Ok(Query { text, meaning, matches_prefixes: true })
}

async fn embed_query(
    store: &Store,
    partitions: &[Partition],
    text: &str,
) -> Result<Option<(i64, vector::Query)>> {
    if !text.contains(char::is_alphabetic) || exact_words::has_other_script(text) {
        return Ok(None);
    }
    let Some(model) = store.model.get().await? else { return Ok(None) };
    if let Ok(lock) = store.model.fill_lock.clone().try_lock_owned() {
        let (sender, first_batches_done) = oneshot::channel();
        tokio::spawn(catch_up(store.clone(), model.clone(), partitions.to_vec(), lock, sender));
        let _ = tokio::time::timeout(MAX_WAIT, first_batches_done).await;
    }
    let vector = model.embed(vec![text.to_owned()]).await?.pop().unwrap_or_default();
    Ok(Some((model.id, vector::Query::new(vector))))
}

/// Makes the first few vectors that `partitions` lack, and reports that through `sender`. If there
/// may be more, it then makes all others.
async fn catch_up(
    store: Store,
    model: Arc<Model>,
    partitions: Vec<Partition>,
    lock: OwnedMutexGuard<()>,
    sender: oneshot::Sender<()>,
) {
    let mut remaining_tokens = AWAITED_TOKENS;
    for partition in partitions {
        match fill_batch(&store, &model, partition, remaining_tokens).await {
            Ok(Fill::Saved { token_count }) if token_count >= remaining_tokens => {
                let _ = sender.send(());
                return fill_all(store, lock).await;
            }
            Ok(Fill::Saved { token_count }) => remaining_tokens -= token_count,
            Ok(Fill::NoneMissing | Fill::GaveWay) => {}
            Err(error) => tracing::warn!("cannot make the missing vectors: {error}"),
        }
    }
    // The search that comes next has to find the lock free.
    drop(lock);
    let _ = sender.send(());
}

/// Starts to make all missing vectors, unless there is no model, or this process is at it already.
pub(super) fn fill_in_background(store: &Store) {
    if let Ok(lock) = store.model.fill_lock.clone().try_lock_owned() {
        tokio::spawn(fill_all(store.clone(), lock));
    }
}

async fn fill_all(store: Store, _lock: OwnedMutexGuard<()>) {
    loop {
        match fill_next_batch(&store).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => return tracing::warn!("cannot make the missing vectors: {error}"),
        }
    }
}

/// Makes one batch of vectors. Returns false if none is missing, or another process is making them.
async fn fill_next_batch(store: &Store) -> Result<bool> {
    // The model is loaded only if it has work to do.
    let Some((_, model_id)) = store.model.installed()? else { return Ok(false) };
    let unfinished = vectors::unfinished_partitions(&mut *store.read().await?, model_id).await?;
    let Some(partition) = unfinished.first() else { return Ok(false) };
    let Some(model) = store.model.get().await? else { return Ok(false) };
    Ok(matches!(fill_batch(store, &model, *partition, usize::MAX).await?, Fill::Saved { .. }))
}

/// The outcome of [`fill_batch`].
enum Fill {
    Saved {
        token_count: usize,
    },
    NoneMissing,
    /// Another process has stored those vectors meanwhile, or is busy with the store.
    GaveWay,
}

/// Makes the next missing vectors of a partition, for texts of about `max_tokens` at most.
async fn fill_batch(
    store: &Store,
    model: &Arc<Model>,
    partition: Partition,
    max_tokens: usize,
) -> Result<Fill> {
    let mut db = store.read().await?;
    let Some(mut batch) =
        vectors::next_batch(&mut db, partition, model.id, BATCH_DOCUMENTS).await?
    else {
        return Ok(Fill::NoneMissing);
    };
    let token_count = batch.truncate_at_tokens(max_tokens);
    let texts = texts::load(&mut db, &batch).await?;
    drop(db);

    let embedded = model.embed(texts).await?;
    let Some(mut db) = store.write_unless_locked().await? else { return Ok(Fill::GaveWay) };
    let is_saved = vectors::save(&mut db, &batch, model.id, &embedded).await?;
    db.commit().await?;
    Ok(if is_saved { Fill::Saved { token_count } } else { Fill::GaveWay })
}

/// Whether the store searches by meaning.
#[derive(Debug, Serialize, Deserialize)]
pub struct ModelStatus {
    /// The id of the installed model, if there is one.
    pub model: Option<String>,
    /// The number of notes, skills and API operations that have no vector from it yet.
    pub missing_vectors: u64,
}

/// Returns the [`ModelStatus`] of the machine that has the store. Fails if its model is damaged.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetModelStatus;

impl Op for GetModelStatus {
    const NAME: &'static str = "model/status";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ModelStatus;

    async fn run(self, cx: &OpContext<'_>) -> Result<ModelStatus> {
        let Some(model) = cx.store.model.get().await? else {
            return Ok(ModelStatus { model: None, missing_vectors: 0 });
        };
        let missing_vectors =
            vectors::count_missing(&mut *cx.store.read().await?, model.id).await?;
        Ok(ModelStatus { model: Some(model.name.clone()), missing_vectors })
    }
}

/// Makes missing vectors for a moment, and returns the status then.
#[derive(Debug, Serialize, Deserialize)]
pub struct UpdateVectors;

impl Op for UpdateVectors {
    const NAME: &'static str = "model/update-vectors";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ModelStatus;

    fn max_wait(&self) -> Duration {
        // A batch of long texts may start just before the time is up.
        30 * UPDATE_DURATION
    }

    async fn run(self, cx: &OpContext<'_>) -> Result<ModelStatus> {
        let started_at = Instant::now();
        match cx.store.model.fill_lock.try_lock() {
            Ok(_lock) => {
                while fill_next_batch(cx.store).await? && started_at.elapsed() < UPDATE_DURATION {}
            }
            Err(_) => tokio::time::sleep(UPDATE_DURATION).await,
        }
        GetModelStatus.run(cx).await
    }
}

/// Deletes the vectors of every user. They are made again if a model is installed.
#[derive(Debug, Serialize, Deserialize)]
pub struct DeleteVectors;

impl Op for DeleteVectors {
    const NAME: &'static str = "model/delete-vectors";
    const ACCESS: AccessLevel = AccessLevel::Owner;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let mut db = cx.store.write().await?;
        vectors::delete_all(&mut db).await?;
        Ok(db.commit().await?)
    }
}
