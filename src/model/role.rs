//! Defines a role, which gives an agent a named set of instructions, skills and APIs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::text;
use crate::error::Error;

/// A named set of instructions, skills and APIs that an agent can be launched with.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Role {
    pub name: Name,
    pub instructions: String,
    /// The skills that the role enables.
    pub skills: BTreeSet<Name>,
    /// The extension APIs that the role may call.
    pub apis: BTreeSet<Name>,
    /// The user who last changed the role. The store fills this in.
    pub author: Option<String>,
}

impl Role {
    /// Returns a digest of every field that an edit can overwrite. An edit compares digests to
    /// detect that someone else has changed the role in the meantime.
    pub fn digest(&self) -> String {
        let skills_and_apis = format!("{:?} {:?}", self.skills, self.apis);
        text::short_digest([&skills_and_apis, &self.instructions])
    }
}

/// Returns the error for a role that does not exist.
pub fn unknown_role_error(name: &Name) -> Error {
    Error::not_found(format!("no role is named `{name}`"))
        .hint("run `cyborgy roles list` to see yours")
}
