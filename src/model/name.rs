//! Defines the validated name of a skill or a role.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const MAX_NAME_CHARS: usize = 64;

/// A name as the Agent Skills specification defines it: lowercase ASCII letters and digits, with
/// single hyphens between words. Such a name is safe to use as a folder name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// Converts free text to the closest valid name. For example, `PDF Tools` becomes `pdf-tools`.
    /// Returns `None` if nothing in the text can be used.
    pub fn slugify(text: &str) -> Option<Self> {
        let slug: String = slug::slugify(text).chars().take(MAX_NAME_CHARS).collect();
        let slug = slug.trim_end_matches('-');
        if slug.is_empty() {
            return None;
        }
        Some(Self(slug.to_owned()))
    }

    /// Returns the name as a string slice.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = Error;

    /// Parses a name and converts it to lowercase. Apart from its case, the text must already be a
    /// valid name.
    fn from_str(text: &str) -> Result<Self> {
        let is_word =
            |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if text.len() <= MAX_NAME_CHARS && text.split('-').all(is_word) {
            return Ok(Self(text.to_ascii_lowercase()));
        }
        let example = Self::slugify(text).map_or_else(|| "code-review".to_owned(), |name| name.0);
        let hint = format!(
            "use up to {MAX_NAME_CHARS} letters, digits and single hyphens, as in `{example}`"
        );
        Err(Error::invalid(format!("`{text}` is not a valid name")).hint(hint))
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
        fn a_slugified_name_is_valid(text in ".{0,100}") {
            if let Some(name) = Name::slugify(&text) {
                prop_assert_eq!(name.as_str().parse(), Ok(name.clone()));
            }
        }
    }
}
