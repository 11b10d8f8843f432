//! The step of migration 8 that writes the postings again from the documents' stored terms.

use crate::error::Result;
use crate::store::{Db, is_sqlite, search};

const BATCH_DOCUMENTS: i64 = 4096;

pub async fn fill(db: &mut Db) -> Result<()> {
    // The terms are read as bytes, because damaged ones must not keep the store from opening.
    let sql = if is_sqlite(db) {
        "SELECT number, CAST(terms AS BLOB) FROM search_documents
         WHERE shelf = $1 AND number > $2 ORDER BY number LIMIT $3"
    } else {
        "SELECT number, convert_to(terms, 'UTF8') FROM search_documents
         WHERE shelf = $1 AND number > $2 ORDER BY number LIMIT $3"
    };
    let shelves: Vec<i64> =
        sqlx::query_scalar("SELECT shelf FROM search_shelves").fetch_all(&mut *db).await?;
    for shelf in shelves {
        let mut last_number = -1_i64;
        loop {
            let query = sqlx::query_as(sql).bind(shelf).bind(last_number).bind(BATCH_DOCUMENTS);
            let rows: Vec<(i64, Vec<u8>)> = query.fetch_all(&mut *db).await?;
            let Some((number, _)) = rows.last() else { break };
            last_number = *number;
            let to_text = |(number, terms): &(i64, Vec<u8>)| {
                (*number, String::from_utf8_lossy(terms).into_owned())
            };
            search::fill_postings(db, shelf, &Vec::from_iter(rows.iter().map(to_text))).await?;
        }
    }
    Ok(())
}
