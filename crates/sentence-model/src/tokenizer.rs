//! Splits a text into BERT's WordPiece tokens.
//!
//! The `tokenizers` crate does this for every kind of model, and is several megabytes of code.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;
use unicode_properties::{GeneralCategory, GeneralCategoryGroup, UnicodeGeneralCategory};

use crate::{files, invalid};

/// The start of a token that continues a word.
const CONTINUATION_PREFIX: &str = "##";
/// The length of the longest word that is split. A longer one is one unknown token.
const MAX_WORD_CHARS: usize = 100;

pub struct Tokenizer {
    ids: HashMap<String, usize>,
    /// Whether the model knows only lower case, with no accents.
    is_uncased: bool,
    start_id: usize,
    end_id: usize,
    unknown_id: usize,
    max_tokens: usize,
}

#[derive(Deserialize)]
struct TokenizerFile {
    normalizer: Normalizer,
    model: Vocabulary,
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Normalizer {
    BertNormalizer { lowercase: bool },
}

#[derive(Deserialize)]
struct Vocabulary {
    vocab: HashMap<String, usize>,
}

impl Tokenizer {
    pub fn load(path: &Path, max_tokens: usize) -> io::Result<Self> {
        let file: TokenizerFile = files::read_json(path)?;
        let Normalizer::BertNormalizer { lowercase } = file.normalizer;
        Self::new(file.model.vocab, lowercase, max_tokens)
    }

    fn new(ids: HashMap<String, usize>, is_uncased: bool, max_tokens: usize) -> io::Result<Self> {
        let id_of = |token: &str| {
            ids.get(token).copied().ok_or_else(|| invalid(format!("it has no {token}")))
        };
        let start_id = id_of("[CLS]")?;
        let end_id = id_of("[SEP]")?;
        let unknown_id = id_of("[UNK]")?;
        Ok(Self { ids, is_uncased, start_id, end_id, unknown_id, max_tokens })
    }

    /// Returns the ids of the text's first tokens, between the marks for its start and its end.
    pub fn encode(&self, text: &str) -> Vec<usize> {
        let mut ids = vec![self.start_id];
        for word in self.separate_words(text).split_whitespace() {
            if ids.len() >= self.max_tokens {
                break;
            }
            ids.extend(self.split_word(word).unwrap_or_else(|| vec![self.unknown_id]));
        }
        ids.truncate(self.max_tokens - 1);
        ids.push(self.end_id);
        ids
    }

    /// Normalizes a text, and puts spaces around each character that is a word of its own.
    fn separate_words(&self, text: &str) -> String {
        let visible = text.chars().filter(|c| !is_invisible(*c));
        let normalized: String = if self.is_uncased {
            let is_accent = |c: &char| c.general_category() == GeneralCategory::NonspacingMark;
            visible.nfd().filter(|c| !is_accent(c)).flat_map(char::to_lowercase).collect()
        } else {
            visible.collect()
        };
        let mut separated = String::with_capacity(normalized.len());
        for c in normalized.chars() {
            if is_punctuation(c) || is_han(c) {
                separated.extend([' ', c, ' ']);
            } else {
                separated.push(c);
            }
        }
        separated
    }

    /// Splits a word into the longest tokens that there are. Returns `None` if a part has none.
    fn split_word(&self, word: &str) -> Option<Vec<usize>> {
        if word.chars().count() > MAX_WORD_CHARS {
            return None;
        }
        let mut ids = Vec::new();
        let mut rest = word;
        while !rest.is_empty() {
            let prefix = if ids.is_empty() { "" } else { CONTINUATION_PREFIX };
            let mut token = format!("{prefix}{rest}");
            while !self.ids.contains_key(&token) {
                token.pop();
                if token.len() == prefix.len() {
                    return None;
                }
            }
            ids.push(self.ids[&token]);
            rest = &rest[token.len() - prefix.len()..];
        }
        Some(ids)
    }
}

fn is_invisible(c: char) -> bool {
    let is_control = c.general_category_group() == GeneralCategoryGroup::Other
        && c.general_category() != GeneralCategory::Unassigned;
    (is_control && !matches!(c, '\t' | '\n' | '\r')) || c == char::REPLACEMENT_CHARACTER
}

fn is_punctuation(c: char) -> bool {
    c.is_ascii_punctuation() || c.general_category_group() == GeneralCategoryGroup::Punctuation
}

/// Returns whether `c` is in one of the blocks of Chinese characters that BERT splits apart.
fn is_han(c: char) -> bool {
    matches!(u32::from(c), 0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff | 0x20000..=0x2fa1f)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKENS: [&str; 10] =
        ["[CLS]", "[SEP]", "[UNK]", "cafe", "un", "##do", "##d", "_", "猫", "do"];

    fn encode(text: &str, max_tokens: usize) -> String {
        let ids = TOKENS.iter().map(|token| (*token).to_owned()).zip(0..).collect();
        let tokenizer = Tokenizer::new(ids, true, max_tokens).unwrap();
        Vec::from_iter(tokenizer.encode(text).into_iter().map(|id| TOKENS[id])).join(" ")
    }

    #[test]
    fn a_text_is_split_into_the_longest_tokens() {
        assert_eq!(
            encode("CAFÉ\u{200b} undo_do猫 undx", 99),
            "[CLS] cafe un ##do _ do 猫 [UNK] [SEP]"
        );
        assert_eq!(encode("", 99), "[CLS] [SEP]");
        assert_eq!(encode("undo undo", 5), "[CLS] un ##do un [SEP]");
    }
}
