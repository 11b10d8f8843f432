//! One statement for many rows.

use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::Db;
use crate::error::Result;

/// In one statement. SQLite's time to bind them grows with the square.
const MOST_VALUES: usize = 192;

/// Runs `sql` with its one `(?, …)` repeated for all `rows`, whose values `bind` gives. It answers
/// what was selected.
pub async fn bulk_query<Row: Sync>(
    db: &mut Db,
    sql: &'static str,
    mut rows: &[Row],
    bind: impl for<'q> Fn(Query<'q, Any, AnyArguments>, &Row) -> Query<'q, Any, AnyArguments>,
) -> Result<Vec<AnyRow>> {
    let (width, mut selected) = (sql.matches('?').count(), Vec::new());
    while !rows.is_empty() {
        // With powers of two there are few statements, and each is prepared once.
        let batch;
        (batch, rows) = rows.split_at(1 << rows.len().min(MOST_VALUES / width).ilog2());
        let query = sqlx::query(AssertSqlSafe(repeated(sql, width, batch.len())));
        selected.extend(batch.iter().fold(query, &bind).fetch_all(&mut *db).await?);
    }
    Ok(selected)
}

fn repeated(sql: &str, width: usize, count: usize) -> String {
    let list = |items: &mut dyn Iterator<Item = String>| Vec::from_iter(items).join(", ");
    let row = |row: usize| {
        format!("({})", list(&mut (1..=width).map(|column| format!("${}", row * width + column))))
    };
    sql.replace(&format!("({})", vec!["?"; width].join(", ")), &list(&mut (0..count).map(row)))
}
