//! Inserts and updates rows whose columns are chosen at run time, such as only those that changed.

use std::collections::BTreeMap;
use std::time::Duration;

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe};

use super::{Db, bulk_query};
use crate::error::Result;
use crate::model::time::{UnixMicros, duration_to_micros};

/// The value of one column. `None` is SQL's `NULL`, which PostgreSQL needs to know the type of.
#[derive(Debug, Clone, PartialEq)]
pub enum SqlValue {
    Text(Option<String>),
    Integer(Option<i64>),
    Real(Option<f64>),
}

/// The names and values of some of a row's columns. The names must never come from input.
pub type Columns = Vec<(&'static str, SqlValue)>;

/// Inserts a row into `table`. Returns `false`, and changes nothing, if its key is already taken.
pub async fn insert_row(db: &mut Db, table: &'static str, mut columns: Columns) -> Result<bool> {
    // Columns without a value are left out of the statement, and so get their defaults.
    columns.retain(|(_, value)| !value.is_null());
    let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
    let parameters: Vec<_> = (1..=columns.len()).map(|number| format!("${number}")).collect();
    let sql = format!(
        "INSERT INTO {table} ({}) VALUES ({}) ON CONFLICT DO NOTHING",
        names.join(", "),
        parameters.join(", ")
    );
    let query = bind_columns(sqlx::query(AssertSqlSafe(sql)), &columns);
    Ok(query.execute(db).await?.rows_affected() > 0)
}

/// Sets columns of the rows of `table` that have the given `id`s. Rows that set the same columns
/// share a statement.
pub async fn update_by_id(
    db: &mut Db,
    table: &'static str,
    rows: Vec<(String, Columns)>,
) -> Result<()> {
    let mut rows_by_names: BTreeMap<Vec<&str>, Vec<(String, Columns)>> = BTreeMap::new();
    for (id, columns) in rows {
        if !columns.is_empty() {
            let names = columns.iter().map(|(name, _)| *name).collect();
            rows_by_names.entry(names).or_default().push((id, columns));
        }
    }

    for (names, rows) in rows_by_names {
        let assignments: Vec<_> = names.iter().map(|name| format!("{name} = new.{name}")).collect();
        let sql = format!(
            "WITH new (id, {}) AS (VALUES (?{}))
             UPDATE {table} SET {} FROM new WHERE {table}.id = new.id",
            names.join(", "),
            ", ?".repeat(names.len()),
            assignments.join(", ")
        );
        bulk_query(db, &sql, &rows, |query, (id, columns)| bind_columns(query.bind(id), columns))
            .await?;
    }
    Ok(())
}

fn bind_columns<'q>(
    mut query: Query<'q, Any, AnyArguments>,
    columns: &Columns,
) -> Query<'q, Any, AnyArguments> {
    for (_, value) in columns {
        query = match value {
            SqlValue::Text(text) => query.bind(text),
            SqlValue::Integer(integer) => query.bind(*integer),
            SqlValue::Real(real) => query.bind(*real),
        };
    }
    query
}

impl SqlValue {
    fn is_null(&self) -> bool {
        matches!(self, Self::Text(None) | Self::Integer(None) | Self::Real(None))
    }
}

impl From<Option<&str>> for SqlValue {
    /// PostgreSQL cannot store a NUL character, so each becomes the replacement character.
    fn from(text: Option<&str>) -> Self {
        Self::Text(text.map(|text| text.replace('\0', "\u{fffd}")))
    }
}

impl From<&str> for SqlValue {
    fn from(text: &str) -> Self {
        Some(text).into()
    }
}

impl From<Option<u64>> for SqlValue {
    /// A value above `i64::MAX` is stored as a negative number, and reads back unchanged.
    fn from(integer: Option<u64>) -> Self {
        Self::Integer(integer.map(u64::cast_signed))
    }
}

impl From<u64> for SqlValue {
    fn from(integer: u64) -> Self {
        Some(integer).into()
    }
}

impl From<Option<UnixMicros>> for SqlValue {
    fn from(time: Option<UnixMicros>) -> Self {
        Self::Integer(time.map(UnixMicros::as_i64))
    }
}

impl From<UnixMicros> for SqlValue {
    fn from(time: UnixMicros) -> Self {
        Some(time).into()
    }
}

impl From<Duration> for SqlValue {
    /// A duration is stored as a number of microseconds.
    fn from(duration: Duration) -> Self {
        Self::Integer(Some(duration_to_micros(duration)))
    }
}

impl From<bool> for SqlValue {
    fn from(flag: bool) -> Self {
        Self::Integer(Some(flag.into()))
    }
}
