//! A role: named instructions, skills and APIs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::name::Name;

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
