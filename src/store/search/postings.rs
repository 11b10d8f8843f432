//! Encodes postings, each of which records that one term occurs in one document.
//!
//! One row holds a term's postings for a block of document numbers, as text that SQL can append to
//! and cut from. A posting has three numbers, each written in characters of its own:
//!
//! | Number | Digits |
//! |---|---|
//! | The document's place in its block | Exactly two, from `@` to `_` |
//! | The document's length | From `a` to `p` |
//! | The term's occurrences | Decimal, and left out if the number is one |
//!
//! The text of a posting therefore occurs only once in its row, and SQL's `replace` can remove it.

/// The number of documents whose postings for a term share one row. Adding or removing a document
/// copies the row of each of its terms, so the rows have to stay short.
const DOCUMENTS_PER_ROW: usize = PLACE_BASE * PLACE_BASE;
const PLACE_BASE: usize = 32;
const PLACE_ZERO: u8 = b'@';
const LENGTH_BASE: usize = 16;
const LENGTH_ZERO: u8 = b'a';

/// The SQL for a row as [`Posting::decode_rows`] reads it. Such texts can be concatenated.
pub const ROW_TEXT_SQL: &str = "block || ':' || postings || ';'";

#[derive(Debug, Clone, PartialEq)]
pub struct Posting {
    pub document_number: usize,
    pub occurrences: usize,
    /// The number of terms in the document. Every posting repeats it, so ranking needs no join.
    pub document_length: usize,
}

impl Posting {
    /// Returns the number of the block whose row has this posting.
    pub fn block(&self) -> i64 {
        (self.document_number / DOCUMENTS_PER_ROW) as i64
    }

    pub fn append_to(&self, row: &mut String) {
        let digit = |zero: u8, value: usize| char::from(zero + value as u8);
        let place = self.document_number % DOCUMENTS_PER_ROW;
        row.push(digit(PLACE_ZERO, place / PLACE_BASE));
        row.push(digit(PLACE_ZERO, place % PLACE_BASE));
        for power in (0..=self.document_length.max(1).ilog(LENGTH_BASE)).rev() {
            let value = self.document_length / LENGTH_BASE.pow(power) % LENGTH_BASE;
            row.push(digit(LENGTH_ZERO, value));
        }
        if self.occurrences > 1 {
            row.push_str(&self.occurrences.to_string());
        }
    }

    /// Parses rows that [`ROW_TEXT_SQL`] has selected. Damaged text gives wrong numbers, never a panic.
    pub fn decode_rows(text: &str) -> Vec<Self> {
        let mut postings = Vec::new();
        for (block, row) in text.split(';').filter_map(|row| row.split_once(':')) {
            let first_number = block.parse().unwrap_or(0_usize).wrapping_mul(DOCUMENTS_PER_ROW);
            let mut rest = row.as_bytes();
            while let Some((place, after_place)) = rest.split_at_checked(2) {
                let (length, after_length) = split_run(after_place, u8::is_ascii_lowercase);
                let (occurrences, after_occurrences) = split_run(after_length, u8::is_ascii_digit);
                rest = after_occurrences;
                let place = parse_number(place, PLACE_ZERO, PLACE_BASE);
                postings.push(Self {
                    document_number: first_number.wrapping_add(place),
                    occurrences: parse_number(occurrences, b'0', 10).max(1),
                    document_length: parse_number(length, LENGTH_ZERO, LENGTH_BASE),
                });
            }
        }
        postings
    }
}

/// Splits `bytes` after the digits at its start.
fn split_run(bytes: &[u8], is_digit: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().take_while(|byte| is_digit(byte)).count())
}

fn parse_number(digits: &[u8], zero: u8, base: usize) -> usize {
    let mut number = 0_usize;
    for digit in digits {
        number = number.wrapping_mul(base).wrapping_add(usize::from(digit.wrapping_sub(zero)));
    }
    number
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::*;

    use super::*;

    fn encode(postings: &[Posting]) -> String {
        let mut row = String::new();
        for posting in postings {
            posting.append_to(&mut row);
        }
        row
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_row_reads_back_and_replace_removes_exactly_one_posting(
            block in 0..300_usize,
            counts in btree_map(prop_oneof![0..70_usize, 0..DOCUMENTS_PER_ROW], (1..13_usize, 1..5000_usize), 1..40),
        ) {
            let to_posting = |(place, (occurrences, document_length))| Posting {
                document_number: block * DOCUMENTS_PER_ROW + place,
                occurrences,
                document_length,
            };
            let postings: Vec<_> = counts.into_iter().map(to_posting).collect();
            let row = encode(&postings);
            prop_assert_eq!(&Posting::decode_rows(&format!("{block}:{row};")), &postings);
            for index in 0..postings.len() {
                let mut others = postings.clone();
                let removed = others.remove(index);
                prop_assert_eq!(row.replace(&encode(&[removed]), ""), encode(&others));
            }
        }

        #[test]
        fn damaged_text_is_read_without_a_panic(text in "([0-9]{0,25}:[ -~é]{0,30};){0,3}") {
            prop_assert!(Posting::decode_rows(&text).len() <= text.len());
        }
    }
}
