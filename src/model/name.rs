//! The name of a skill or role.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_LENGTH: usize = 64;

/// A name as the Agent Skills specification defines it, and so safe as a folder name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The valid name nearest to free text: `PDF Tools` gives `pdf-tools`.
    pub fn slugify(text: &str) -> Option<Self> {
        let slug: String = slug::slugify(text).chars().take(MAX_LENGTH).collect();
        let slug = slug.trim_end_matches('-');
        (!slug.is_empty()).then(|| Self(slug.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    /// Letter case does not matter; anything else must already be valid.
    fn from_str(text: &str) -> Result<Self> {
        let is_word =
            |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_alphanumeric());
        if text.len() <= MAX_LENGTH && text.split('-').all(is_word) {
            return Ok(Self(text.to_ascii_lowercase()));
        }
        let example = Self::slugify(text).map_or_else(|| "code-review".to_owned(), |name| name.0);
        Err(Error::invalid(format!("`{text}` is not a valid name")).hint(format!(
            "use up to {MAX_LENGTH} letters, digits and single hyphens, as in `{example}`"
        )))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_name_cannot_be_a_path() {
        for text in ["", "..", "a/b", "-a", "a--b", "a b", &"a".repeat(65)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_nearest_name_is_valid(text in ".{0,100}") {
            if let Some(name) = Name::slugify(&text) {
                prop_assert_eq!(name.as_str().parse(), Ok(name.clone()));
            }
        }
    }
}
