//! Who may ask for what. [`Principal::admit`] is the one place where that is decided.

use serde::{Deserialize, Serialize};

use super::name::Name;
use super::workspace::Caller;
use super::{limits, text};
use crate::error::{Error, ErrorKind, Result};

/// The one user of an embedded store, who is also a server's first. It is not the login name,
/// which differs between containers that share a home.
pub const DEFAULT_OWNER: &str = "owner";

/// What an operation needs. Each level needs all that those before it do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AccessLevel {
    /// Any token, in any workspace.
    Identity,
    /// The caller's workspace, and reading the library.
    Workspace,
    /// `user` memory.
    UserMemory,
    /// Changing the library, or what applies to every workspace.
    Unscoped,
    /// The user's own tokens and privacy, and running agents on their machines.
    Account,
    Owner,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    pub user: String,
    pub is_owner: bool,
    /// The token's id. `None` for a process that has opened the store itself.
    pub token: Option<String>,
    #[serde(flatten)]
    pub grant: TokenGrant,
}

/// How much of its user's rights a token has.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenGrant {
    pub is_full: bool,
    pub workspace: Option<String>,
    pub role: Option<Name>,
    /// The session whose agent holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
}

impl TokenGrant {
    pub const FULL: Self = Self { is_full: true, workspace: None, role: None, session: None };

    pub fn is_scoped(&self) -> bool {
        self.workspace.is_some() || self.role.is_some()
    }

    /// In words.
    pub fn describe_rights(&self) -> String {
        let Self { is_full, workspace, role, .. } = self;
        let limits = [
            workspace.as_ref().map(|id| format!("only in {id}")),
            role.as_ref().map(|role| format!("only as {role}")),
        ];
        let level = if *is_full { "all your rights" } else { "memory and the library" };
        Vec::from_iter([level.to_owned()].into_iter().chain(limits.into_iter().flatten()))
            .join(", ")
    }

    /// A session's agent has its user's memory, as it would under a wrapper.
    pub fn can_access_user_memory(&self) -> bool {
        !self.is_scoped() || self.session.is_some()
    }
}

impl Principal {
    pub fn local_owner() -> Self {
        Self {
            user: DEFAULT_OWNER.to_owned(),
            is_owner: true,
            token: None,
            grant: TokenGrant::FULL,
        }
    }

    /// Answers the caller as the operation is to see it.
    pub fn authorize(&self, access: AccessLevel, mut caller: Caller) -> Result<Caller> {
        let forbidden =
            |message: String, hint: &str| Err(Error::new(ErrorKind::Forbidden, message).hint(hint));
        let TokenGrant { is_full, workspace, role, session } = &self.grant;
        if access >= AccessLevel::Account && !is_full {
            return forbidden(
                "this token cannot manage users, tokens, sharing, sessions or workers".to_owned(),
                "run `cyborgy login`, or use a token made with `--full`",
            );
        }
        if access == AccessLevel::Owner && !self.is_owner {
            return forbidden(
                format!("only an owner may do this, and `{}` is a member", self.user),
                "ask an owner of the server",
            );
        }
        if (access >= AccessLevel::Unscoped && self.grant.is_scoped())
            || (access == AccessLevel::UserMemory && !self.grant.can_access_user_memory())
        {
            return forbidden(
                "this token is limited to a workspace or a role, and this would reach beyond it"
                    .to_owned(),
                "use a token without such a limit",
            );
        }

        caller
            .workspace
            .auto_merge_ids
            .iter()
            .chain(&caller.workspace.previous_ids)
            .chain([&caller.workspace.id])
            .try_for_each(|id| validate_workspace_id(id))?;
        limits::FORMER_IDS_PER_WORKSPACE.check(
            caller.workspace.auto_merge_ids.len().max(caller.workspace.previous_ids.len()),
        )?;
        caller.agent.iter().try_for_each(|agent| {
            text::reject_nul(agent).and(limits::LABEL_BYTES.check(agent.len()))
        })?;
        if let Some(own) = workspace
            .as_ref()
            .filter(|own| access >= AccessLevel::Workspace && **own != caller.workspace.id)
        {
            let message = format!(
                "this token is for the workspace {own}, and this is {}",
                caller.workspace.id
            );
            return forbidden(message, "run this in that project, or set CYBORGY_WORKSPACE");
        }
        if let Some((own, _)) =
            role.as_ref().zip(caller.role.as_ref()).filter(|(own, asked)| own != asked)
        {
            return forbidden(
                format!("this token is limited to the role `{own}`"),
                "leave out `--role`",
            );
        }
        if session.is_some() && role.is_none() && caller.role.is_some() {
            return forbidden(
                "this token is for a session that has no role".to_owned(),
                "leave out `--role`",
            );
        }
        caller.role = role.clone().or(caller.role);
        // Naming a workspace as a former one moves its notes here.
        if workspace.is_some() || access == AccessLevel::Identity {
            caller.workspace.auto_merge_ids.clear();
            caller.workspace.previous_ids.clear();
        }
        Ok(caller)
    }
}

/// In the store, an empty id stands for all of a user's workspaces.
pub fn validate_workspace_id(id: &str) -> Result<()> {
    if id.is_empty() {
        return Err(Error::invalid("the workspace has no name").hint("name one"));
    }
    text::reject_nul(id).and(limits::WORKSPACE_ID_BYTES.check(id.len()))
}
