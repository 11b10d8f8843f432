//! Decides who may run which operations. [`Principal::authorize`] is the only place where that is
//! decided.
//!
//! The library is the server's shared collection of skills, roles and cybos (saved personas). A
//! token is scoped if it is limited to one workspace or one role.

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::workspace::Caller;
use super::{limits, text};
use crate::error::{Error, ErrorKind, Result};

/// The name of an embedded store's only user, and of a server's first user. The system's login name
/// is not used, because it differs between containers that share a home directory.
pub const DEFAULT_OWNER: &str = "owner";

/// The rights that an operation requires. The variants are compared by their order, and each level
/// also requires all the levels before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessLevel {
    /// The operation accepts any token, from any workspace.
    Authenticated,
    /// The operation uses the caller's workspace, or reads the library.
    Workspace,
    /// The operation uses the notes in the `user` scope.
    UserMemory,
    /// The operation changes the library, or something that applies to every workspace.
    Unscoped,
    /// The operation manages the user's own tokens or privacy, or runs agents on their machines.
    Account,
    /// The operation is only for an owner of the server.
    Owner,
}

/// An authenticated user, together with the rights of the token that they used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    pub user: String,
    /// Whether the user is an owner of the server, as opposed to a member.
    pub is_owner: bool,
    /// The token's id. It is `None` for a process that has opened the store itself.
    pub token: Option<String>,
    #[serde(flatten)]
    pub grant: TokenGrant,
}

/// The subset of a user's rights that one token grants.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenGrant {
    /// Whether the token may be used at [`AccessLevel::Account`] and above.
    pub is_full: bool,
    /// The id of the only workspace in which the token may be used, if it is limited to one.
    pub workspace: Option<String>,
    /// The only role with which the token may be used, if it is limited to one.
    pub role: Option<Name>,
}

impl TokenGrant {
    /// The grant of a token that has all its user's rights.
    pub const FULL: Self = Self { is_full: true, workspace: None, role: None };

    /// Returns whether the token is limited to a workspace or to a role.
    pub fn is_scoped(&self) -> bool {
        self.workspace.is_some() || self.role.is_some()
    }

    /// Describes the token's rights for a person, as in "memory and the library, only as reviewer".
    pub fn describe_rights(&self) -> String {
        let level = if self.is_full { "all your rights" } else { "memory and the library" };
        let mut parts = vec![level.to_owned()];
        if let Some(workspace) = &self.workspace {
            parts.push(format!("only in {workspace}"));
        }
        if let Some(role) = &self.role {
            parts.push(format!("only as {role}"));
        }
        parts.join(", ")
    }

    /// Returns whether the token may use the notes in the `user` scope. Those notes apply to every
    /// workspace, so a scoped token may not.
    pub fn can_access_user_memory(&self) -> bool {
        !self.is_scoped()
    }
}

impl Principal {
    /// Returns the principal of a process that has opened the store itself, which has all rights.
    pub fn local_owner() -> Self {
        Self {
            user: DEFAULT_OWNER.to_owned(),
            is_owner: true,
            token: None,
            grant: TokenGrant::FULL,
        }
    }

    /// Checks that this principal may run an operation that requires `access` on behalf of
    /// `caller`. Returns the caller for the operation to use, with the token's limits applied.
    pub fn authorize(&self, access: AccessLevel, mut caller: Caller) -> Result<Caller> {
        if caller.agent_scope.is_some() && access >= AccessLevel::Unscoped {
            return Err(forbidden(
                "an agent that Cyborgy runs cannot change the library, or see or manage users, \
                 tokens, sharing, sessions, their files, workers or other workspaces",
                "ask your user to run this",
            ));
        }
        self.check_access_level(access)?;
        validate_caller(&caller)?;
        self.check_scope(access, &caller)?;

        if let Some(role) = &self.grant.role {
            caller.role = Some(role.clone());
        }
        // Naming a workspace as a former id moves its notes into the caller's workspace. Such a
        // move must not be possible with a token for one workspace, nor in an operation that
        // accepts any workspace.
        if self.grant.workspace.is_some() || access == AccessLevel::Authenticated {
            caller.workspace.auto_merge_ids.clear();
            caller.workspace.previous_ids.clear();
        }
        Ok(caller)
    }

    /// Fails if the user or the token lacks the rights for `access`.
    fn check_access_level(&self, access: AccessLevel) -> Result<()> {
        if access >= AccessLevel::Account && !self.grant.is_full {
            return Err(forbidden(
                "this token cannot manage users, tokens, sharing, sessions or workers",
                "run `cyborgy login`, or use a token made with `--full`",
            ));
        }
        if access == AccessLevel::Owner && !self.is_owner {
            return Err(forbidden(
                format!("only an owner may do this, and `{}` is a member", self.user),
                "ask an owner of the server",
            ));
        }
        let exceeds_scope = access >= AccessLevel::Unscoped && self.grant.is_scoped();
        let lacks_user_memory =
            access == AccessLevel::UserMemory && !self.grant.can_access_user_memory();
        if exceeds_scope || lacks_user_memory {
            return Err(forbidden(
                "this token is limited to a workspace or a role, and this would reach beyond it",
                "use a token without such a limit",
            ));
        }
        Ok(())
    }

    /// Fails if the caller names a workspace or a role that the token does not allow.
    fn check_scope(&self, access: AccessLevel, caller: &Caller) -> Result<()> {
        if let Some(granted_workspace) = &self.grant.workspace
            && access >= AccessLevel::Workspace
            && *granted_workspace != caller.workspace.id
        {
            let message = format!(
                "this token is for the workspace {granted_workspace}, but the current one is {}",
                caller.workspace.id
            );
            return Err(forbidden(message, "run this in that project, or set CYBORGY_WORKSPACE"));
        }
        if let Some(granted_role) = &self.grant.role
            && let Some(requested_role) = &caller.role
            && granted_role != requested_role
        {
            return Err(forbidden(
                format!("this token is limited to the role `{granted_role}`"),
                "leave out `--role`",
            ));
        }

        Ok(())
    }
}

fn forbidden(message: impl Into<String>, hint: &str) -> Error {
    Error::new(ErrorKind::Forbidden, message).hint(hint)
}

/// Checks the workspace ids and the agent name that a caller has supplied.
fn validate_caller(caller: &Caller) -> Result<()> {
    let workspace = &caller.workspace;
    for former_id in workspace.auto_merge_ids.iter().chain(&workspace.previous_ids) {
        validate_workspace_id(former_id)?;
    }
    validate_workspace_id(&workspace.id)?;
    let former_id_count = workspace.auto_merge_ids.len().max(workspace.previous_ids.len());
    limits::FORMER_IDS_PER_WORKSPACE.check(former_id_count)?;

    if let Some(agent) = &caller.agent {
        text::reject_nul(agent)?;
        limits::LABEL_BYTES.check(agent.len())?;
    }
    Ok(())
}

/// Fails if a workspace id is empty, holds a NUL character or is too long. An empty id is refused
/// because the store uses it to mean all of a user's workspaces.
pub fn validate_workspace_id(id: &str) -> Result<()> {
    if id.is_empty() {
        return Err(Error::invalid("the workspace has no name").hint("name one"));
    }
    text::reject_nul(id)?;
    limits::WORKSPACE_ID_BYTES.check(id.len())
}
