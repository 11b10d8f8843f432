//! Runs an SQL statement for many rows at once, by expanding its `VALUES` list.

use std::fmt::Write;

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::{Db, is_sqlite};
use crate::error::Result;

/// The maximum number of parameters in one statement. Each connection keeps its prepared statements,
/// whose memory grows with this number.
const MAX_PARAMETERS: usize = 1024;

/// Runs `sql` for all `rows`, in one or more statements, and returns all the result rows.
///
/// `sql` must hold exactly one placeholder tuple, such as `(?, ?, ?)`, which is repeated once for
/// each row. `bind_row` binds the values of one row.
pub async fn bulk_query<Row: Sync>(
    db: &mut Db,
    sql: &str,
    rows: &[Row],
    bind_row: impl for<'q> Fn(Query<'q, Any, AnyArguments>, &Row) -> Query<'q, Any, AnyArguments> + Sync,
) -> Result<Vec<AnyRow>> {
    let column_count = sql.matches('?').count();
    // SQLite would look up each numbered parameter in a list, which takes quadratic time.
    let numbers_parameters = !is_sqlite(db);
    let mut remaining = rows;
    let mut next_query = || {
        if remaining.is_empty() {
            return None;
        }
        // Rounding down to a power of two keeps the number of distinct statements small, and each
        // of them is prepared only once.
        let max_rows = remaining.len().min(MAX_PARAMETERS / column_count);
        let (batch, rest) = remaining.split_at(1 << max_rows.ilog2());
        remaining = rest;

        let batch_sql = expand_placeholders(sql, column_count, batch.len(), numbers_parameters);
        let mut query = sqlx::query(AssertSqlSafe(batch_sql));
        for row in batch {
            query = bind_row(query, row);
        }
        Some(query)
    };

    let mut selected = Vec::new();
    let mut waiting_query = next_query();
    while let Some(query) = waiting_query {
        // The next statement is bound while the database runs this one.
        let (result, next) =
            tokio::join!(biased; query.fetch_all(&mut *db), async { next_query() });
        selected.extend(result?);
        waiting_query = next;
    }
    Ok(selected)
}

/// Repeats the placeholder tuple in `sql` for `row_count` rows.
fn expand_placeholders(
    sql: &str,
    column_count: usize,
    row_count: usize,
    numbers_parameters: bool,
) -> String {
    let tuple = format!("({})", vec!["?"; column_count].join(", "));
    let tuples = vec![tuple.as_str(); row_count].join(", ");
    let expanded = sql.replace(&tuple, &tuples);
    if !numbers_parameters {
        return expanded;
    }
    let mut numbered = String::with_capacity(2 * expanded.len());
    for (index, part) in expanded.split('?').enumerate() {
        if index > 0 {
            let _ = write!(numbered, "${index}");
        }
        numbered.push_str(part);
    }
    numbered
}
