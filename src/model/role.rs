//! A role: named instructions, skills and APIs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::text;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub name: Name,
    pub instructions: String,
    pub skills: BTreeSet<Name>,
    /// The extension APIs that it is granted.
    pub apis: BTreeSet<Name>,
    /// Who changed it last. The store fills this in.
    pub author: Option<String>,
}

impl Role {
    /// Returns a digest of all that an edit can overwrite, by which it notices another edit.
    pub fn digest(&self) -> String {
        text::short_digest([
            format!("{:?} {:?}", self.skills, self.apis),
            self.instructions.clone(),
        ])
    }
}
