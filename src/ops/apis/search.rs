//! Defines the operation that searches the operations of all APIs.

use serde::{Deserialize, Serialize};

use super::read::{self, Api, OperationDetails};
use super::{permission, table};
use crate::error::Result;
use crate::model::access::AccessLevel;
use crate::model::limits;
use crate::model::name::Name;
use crate::openapi::{self, OperationSummary};
use crate::ops::effective_role::effective_role_name;
use crate::ops::{Op, OpContext};
use crate::store::{Db, search};

/// The number of operations that the search index proposes, of those that the caller may call, and
/// again of the others.
const CANDIDATE_COUNT: u32 = 150;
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
        let ranked = self.rank(&mut db, &apis).await?;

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
    async fn rank(&self, db: &mut Db, apis: &[Api]) -> Result<Vec<Candidate>> {
        let query = openapi::expand_query(&self.query);
        let mut candidates = Vec::new();
        for is_permitted in [true, false] {
            let mut partitions = Vec::new();
            for (api, is_safe) in apis.iter().flat_map(|api| [(api, true), (api, false)]) {
                if api.allows.permits(is_safe) == is_permitted {
                    partitions.push(table::search_partition(&api.name, is_safe));
                }
            }
            let count = CANDIDATE_COUNT.max(self.limit);
            let document_ids = search::rank(db, &partitions, &query, count).await?;
            for (api, operation) in table::load_summaries(db, &document_ids).await? {
                candidates.push(Candidate { api, operation, is_permitted });
            }
        }

        let summaries: Vec<_> = candidates.iter().map(|one| (&*one.api, &one.operation)).collect();
        let scores = openapi::score_operations(&self.query, &summaries);
        let scored = scores.into_iter().zip(candidates);
        let mut scored: Vec<_> = scored.filter_map(|(score, one)| Some((score?, one))).collect();
        let tie_breaker = |one: &Candidate| {
            (!one.is_permitted, one.operation.path.len(), one.operation.id.clone(), one.api.clone())
        };
        scored.sort_by(|(score_a, a), (score_b, b)| {
            score_b.total_cmp(score_a).then_with(|| tie_breaker(a).cmp(&tie_breaker(b)))
        });
        Ok(scored.into_iter().map(|(_, candidate)| candidate).collect())
    }
}
