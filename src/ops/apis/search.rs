//! Defines the operation that searches the operations of all APIs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::read::{self, Api, OperationDetails};
use super::{permission, table};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::name::Name;
use crate::model::{exact_words, limits};
use crate::openapi::{self, OperationSummary};
use crate::ops::effective_role::effective_role_name;
use crate::ops::{Op, OpContext, meaning};
use crate::store::Db;
use crate::store::search::{self, Partition, Query};

/// The number of operations that the search index proposes, of those that the caller may call, and
/// again of the others.
const CANDIDATE_COUNT: u32 = 150;
/// What a cosine of 1 adds to an operation's score, where the best match by words has 1.
const MEANING_WEIGHT: f64 = 0.5;
/// The size of one result as JSON. The most deeply nested inputs are left out first.
const MAX_RESULT_BYTES: usize = 3500;

/// An operation that searches the API operations that the caller may call.
#[derive(Debug, Serialize, Deserialize)]
pub struct SearchApis {
    pub query: String,
    /// The one API to search, or `None` for all.
    pub api: Option<Name>,
    pub limit: u32,
}

/// The result of a search.
#[derive(Debug, Serialize, Deserialize)]
pub struct FoundOperations {
    /// The operations that the caller may call, the best match first.
    pub operations: Vec<OperationDetails>,
    /// What the caller lacks, if the best match of all is one that they may not call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

struct Candidate {
    api: String,
    operation: OperationSummary,
    is_permitted: bool,
    /// The cosine with the query, if the two have vectors.
    cosine: Option<f64>,
}

impl Op for SearchApis {
    const NAME: &'static str = "apis/search";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = FoundOperations;

    async fn run(self, cx: &OpContext<'_>) -> Result<FoundOperations> {
        limits::SEARCH_RESULTS.check(self.limit as usize)?;
        limits::QUERY_BYTES.check(self.query.len())?;
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        let mut apis = read::list(&mut db, role.as_ref()).await?;
        if let Some(name) = &self.api {
            let chosen = table::get(&mut db, name).await?;
            apis.retain(|api| api.name == chosen.name);
        }
        drop(db);
        let partitions = [true, false].map(|is_permitted| partitions_of(&apis, is_permitted));
        let query = meaning::prepare_query(cx.store, &partitions.concat(), &self.query).await?;
        let mut db = cx.store.read().await?;
        let ranked = self.rank(&mut db, &apis, query).await?;

        let note = ranked.first().filter(|best| !best.is_permitted).map(|best| {
            let OperationSummary { id, method, path, .. } = &best.operation;
            let opening = format!("The best match, `{id}` ({method} {path}), is not listed");
            let api = apis.iter().find(|api| api.name == best.api);
            let roles = api.map_or(&[][..], |api| &api.roles);
            let error = permission::not_granted_error(&best.api, roles, id, role.as_ref());
            read::as_note(&opening, &error)
        });
        let mut operations = Vec::new();
        for candidate in ranked.iter().filter(|one| one.is_permitted).take(self.limit as usize) {
            let Candidate { api, operation, .. } = candidate;
            let operation = table::get_operation(&mut db, api, &operation.id).await?;
            let mut details = OperationDetails::new(api, &operation);
            details.set_inputs(&mut db, &operation.input_schema(), MAX_RESULT_BYTES).await?;
            operations.push(details);
        }
        Ok(FoundOperations { operations, note })
    }
}

impl SearchApis {
    /// Returns the operations that match, whether or not the caller may call them, the best first.
    async fn rank(&self, db: &mut Db, apis: &[Api], query: Query<'_>) -> Result<Vec<Candidate>> {
        let query = Query { text: &openapi::expand_query(&self.query), ..query };
        let mut candidates = Vec::new();
        for is_permitted in [true, false] {
            let count = CANDIDATE_COUNT.max(self.limit);
            let found = search::rank(db, &partitions_of(apis, is_permitted), &query, count).await?;
            let cosines: BTreeMap<_, _> =
                found.into_iter().map(|one| (one.id, one.cosine)).collect();
            let document_ids: Vec<_> = cosines.keys().cloned().collect();
            for (api, operation) in table::load_summaries(db, &document_ids).await? {
                let cosine = cosines.get(&format!("{api} {}", operation.id)).copied().flatten();
                candidates.push(Candidate { api, operation, is_permitted, cosine });
            }
        }

        let summaries: Vec<_> = candidates.iter().map(|one| (&*one.api, &one.operation)).collect();
        let word_scores = openapi::score_operations(&self.query, &summaries);
        let best_word_score = word_scores
            .iter()
            .flatten()
            .fold(f64::MIN_POSITIVE, |best, score| best.max(score.abs()));
        let best_cosine = candidates.iter().filter_map(|one| one.cosine).fold(0.0, f64::max);
        // An operation's id or path has to be found as it is written.
        let has_identifier = exact_words::identifiers(&self.query).next().is_some();
        let mut scored = Vec::new();
        for (word_score, candidate) in word_scores.into_iter().zip(candidates) {
            let cosine = candidate.cosine.filter(|_| !has_identifier);
            if word_score.is_some() || cosine.is_some() {
                let word_share = word_score.unwrap_or_default() / best_word_score;
                let nearness = cosine.unwrap_or(best_cosine * word_share);
                scored.push((word_share + MEANING_WEIGHT * nearness, candidate));
            }
        }
        let tie_breaker = |one: &Candidate| {
            (!one.is_permitted, one.operation.path.len(), one.operation.id.clone(), one.api.clone())
        };
        scored.sort_by(|(score_a, a), (score_b, b)| {
            score_b.total_cmp(score_a).then_with(|| tie_breaker(a).cmp(&tie_breaker(b)))
        });
        Ok(scored.into_iter().map(|(_, candidate)| candidate).collect())
    }
}

/// Returns the partitions with the operations that the caller may call, or those with the others.
fn partitions_of(apis: &[Api], is_permitted: bool) -> Vec<Partition> {
    let halves = apis.iter().flat_map(|api| [(api, true), (api, false)]);
    let chosen = halves.filter(|(api, is_safe)| api.allows.permits(*is_safe) == is_permitted);
    chosen.map(|(api, is_safe)| table::search_partition(&api.name, is_safe)).collect()
}
