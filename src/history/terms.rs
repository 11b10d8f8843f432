//! Turns text into the terms of the index, with the tokenizer that notes use, and looks terms up.

use rusqlite::Connection;
use rusqlite::functions::{Aggregate, Context, FunctionFlags};

use crate::error::Result;
use crate::model::tokenizer::CachingTokenizer;

/// The distance from an ASCII character to its full-width form.
const FULL_WIDTH_OFFSET: u32 = 0xfee0;

pub fn new_tokenizer() -> CachingTokenizer {
    CachingTokenizer::new(|term, terms| terms.extend(escape(term)))
}

/// Returns the rowids of the passages that have `term`, in ascending order.
pub fn find_passages(db: &Connection, term: &str) -> Result<Vec<i64>> {
    // A common term has tens of thousands, and a result row for each would be most of a search.
    let sql = "SELECT pack_integers(rowid) FROM passages WHERE passages MATCH ?";
    let quoted_term = format!("\"{}\"", String::from_iter(escape(term)));
    let mut rowids: Vec<i64> = db.prepare_cached(sql)?.query_one([quoted_term], |row| {
        let (integers, _) = row.get_ref(0)?.as_blob()?.as_chunks();
        Ok(integers.iter().copied().map(i64::from_ne_bytes).collect())
    })?;
    rowids.sort_unstable();
    Ok(rowids)
}

/// Adds the SQL function that [`find_passages`] needs.
pub fn add_functions(db: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DIRECTONLY;
    Ok(db.create_aggregate_function("pack_integers", 1, flags, PackIntegers)?)
}

/// An aggregate function that joins the bytes of its integers into one blob.
struct PackIntegers;

impl Aggregate<Vec<u8>, Vec<u8>> for PackIntegers {
    fn init(&self, _: &mut Context<'_>) -> rusqlite::Result<Vec<u8>> {
        Ok(Vec::new())
    }

    fn step(&self, context: &mut Context<'_>, blob: &mut Vec<u8>) -> rusqlite::Result<()> {
        blob.extend(context.get_raw(0).as_i64()?.to_ne_bytes());
        Ok(())
    }

    fn finalize(&self, _: &mut Context<'_>, blob: Option<Vec<u8>>) -> rusqlite::Result<Vec<u8>> {
        Ok(blob.unwrap_or_default())
    }
}

/// Returns the characters of `term` as the index has them. SQLite would split a term such as `c++`
/// at ASCII punctuation, so that becomes its full-width form, which the tokenizer never produces.
fn escape(term: &str) -> impl Iterator<Item = char> {
    term.chars().map(|c| {
        let full_width = char::from_u32(u32::from(c) + FULL_WIDTH_OFFSET);
        full_width.filter(|_| c.is_ascii_punctuation()).unwrap_or(c)
    })
}
