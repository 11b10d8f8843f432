//! Decides when a search also takes a term as the start of longer ones, as `kube` for `kubectl`.

/// A term is taken as a prefix if it has at least this many letters, and is itself in fewer than this
/// many documents.
const MIN_CHARS: usize = 4;
const MAX_DOCUMENTS: usize = 10;

/// The share of a term's weight that a longer term gets.
pub const WEIGHT: f64 = 0.3;

/// Returns whether `term` is taken as a prefix. `documents` are those that have the term itself.
pub fn applies_to(term: &str, documents: impl Iterator) -> bool {
    term.chars().count() >= MIN_CHARS
        && term.chars().all(char::is_alphabetic)
        && documents.take(MAX_DOCUMENTS).count() < MAX_DOCUMENTS
}
