//! Finds documents by their words and, if a sentence model is installed, by their meaning.
//!
//! [`index`] writes the terms as [`postings`], and [`words`] scores them. [`model`] makes vectors, and [`vectors`]
//! stores and compares those. [`ranking`] fuses the two kinds of score.

mod index;
pub mod model;
mod partition;
mod postings;
mod ranking;
pub mod vectors;
mod words;

pub(super) use self::index::fill_postings;
pub use self::index::{add, begin_add, clear, merge, remove};
pub use self::partition::Partition;
pub use self::ranking::{Match, Query, rank};
