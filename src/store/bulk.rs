//! Runs an SQL statement for many rows at once, by expanding its `VALUES` list.

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::Db;
use crate::error::Result;

/// The maximum number of parameters in one statement. The time that SQLite takes to bind them grows
/// with the square of their number.
const MAX_PARAMETERS: usize = 192;

/// Runs `sql` for all `rows`, in one or more statements, and returns all the result rows.
///
/// `sql` must hold exactly one placeholder tuple, such as `(?, ?, ?)`, which is repeated once for
/// each row. `bind_row` binds the values of one row.
pub async fn bulk_query<Row: Sync>(
    db: &mut Db,
    sql: &str,
    rows: &[Row],
    bind_row: impl for<'q> Fn(Query<'q, Any, AnyArguments>, &Row) -> Query<'q, Any, AnyArguments>,
) -> Result<Vec<AnyRow>> {
    let column_count = sql.matches('?').count();
    let mut selected = Vec::new();
    let mut remaining = rows;
    while !remaining.is_empty() {
        // Rounding down to a power of two keeps the number of distinct statements small, and each
        // of them is prepared only once.
        let max_rows = remaining.len().min(MAX_PARAMETERS / column_count);
        let (batch, rest) = remaining.split_at(1 << max_rows.ilog2());
        remaining = rest;

        let batch_sql = expand_placeholders(sql, column_count, batch.len());
        let mut query = sqlx::query(AssertSqlSafe(batch_sql));
        for row in batch {
            query = bind_row(query, row);
        }
        selected.extend(query.fetch_all(&mut *db).await?);
    }
    Ok(selected)
}

/// Replaces the placeholder tuple in `sql` with `row_count` tuples of numbered parameters. For two
/// rows, `(?, ?)` becomes `($1, $2), ($3, $4)`.
fn expand_placeholders(sql: &str, column_count: usize, row_count: usize) -> String {
    let numbered_tuple = |row: usize| {
        let parameters: Vec<String> =
            (1..=column_count).map(|column| format!("${}", row * column_count + column)).collect();
        format!("({})", parameters.join(", "))
    };
    let placeholder_tuple = format!("({})", vec!["?"; column_count].join(", "));
    let numbered_tuples: Vec<String> = (0..row_count).map(numbered_tuple).collect();
    sql.replace(&placeholder_tuple, &numbered_tuples.join(", "))
}
