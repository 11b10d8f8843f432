//! Defines the operations that add, list and remove third-party MCP servers.

use serde::{Deserialize, Serialize};
use sqlx_macros::FromRow;

use super::effective_role::effective_role_name;
use super::{ALL_WORKSPACES, Op, OpContext};
use crate::error::{Error, Result};
use crate::model::access::AccessLevel;
use crate::model::limits;
use crate::model::mask::Secrets;
use crate::model::mcp_server::{self, ActiveServer, McpServer};
use crate::model::name::Name;
use crate::model::skill::EnabledBy;
use crate::store::{Db, decode_json, decode_text};

/// The launches that get a server.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServerScope {
    /// The user's own, in the caller's workspace.
    Workspace,
    /// The user's own, in every workspace.
    Global,
    /// Those of any user with this role.
    Role(Name),
}

impl ServerScope {
    /// Returns the words that complete "Added the server …".
    pub fn describe(&self) -> String {
        match self {
            Self::Workspace => "for this workspace".to_owned(),
            Self::Global => "for every workspace".to_owned(),
            Self::Role(role) => format!("for the role {role}"),
        }
    }

    /// Returns the values of the columns `owner`, `workspace` and `role`.
    fn columns<'a>(&'a self, cx: &'a OpContext<'_>) -> [&'a str; 3] {
        match self {
            Self::Workspace => [cx.user, cx.workspace(), ""],
            Self::Global => [cx.user, ALL_WORKSPACES, ""],
            Self::Role(role) => ["", ALL_WORKSPACES, role.as_str()],
        }
    }
}

/// A row of the `mcp_servers` table.
#[derive(FromRow, Serialize, Deserialize)]
pub struct ServerRow {
    pub owner: String,
    pub workspace: String,
    pub role: String,
    pub name: String,
    pub author: String,
    /// The [`McpServer`] as JSON.
    definition: String,
}

/// Adds a server. Returns whether that has changed anything.
#[derive(Debug, Serialize, Deserialize)]
pub struct AddMcpServer {
    pub scope: ServerScope,
    pub name: Name,
    pub definition: McpServer,
    /// Whether to replace a different server with this name.
    pub force: bool,
}

impl Op for AddMcpServer {
    const NAME: &'static str = "mcp/add";
    // A server is a command that runs on the user's machines.
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = bool;

    async fn run(self, cx: &OpContext<'_>) -> Result<bool> {
        let [owner, workspace, role] = self.scope.columns(cx).map(str::to_owned);
        let definition = serde_json::to_string(&self.definition)?;
        let name = self.name.to_string();
        let row =
            ServerRow { owner, workspace, role, name, author: cx.user.to_owned(), definition };
        let mut db = cx.store.write().await?;
        match row.compare_with_stored(&mut db).await? {
            Some(true) => return Ok(false),
            Some(false) if !self.force => {
                let message = format!(
                    "a different MCP server is named `{}` {}",
                    row.name,
                    self.scope.describe()
                );
                return Err(Error::conflict(message).hint("add `--force` to replace it"));
            }
            Some(false) | None => row.save(&mut db).await?,
        }
        db.commit().await?;
        Ok(true)
    }
}

/// Removes a server.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveMcpServer {
    pub scope: ServerScope,
    pub name: Name,
}

impl Op for RemoveMcpServer {
    const NAME: &'static str = "mcp/remove";
    const ACCESS: AccessLevel = AccessLevel::Account;
    type Output = ();

    async fn run(self, cx: &OpContext<'_>) -> Result<()> {
        let [owner, workspace, role] = self.scope.columns(cx);
        let mut db = cx.store.write().await?;
        let deleted = sqlx::query(
            "DELETE FROM mcp_servers WHERE owner = $1 AND workspace = $2 AND role = $3 AND name = $4",
        )
        .bind(owner)
        .bind(workspace)
        .bind(role)
        .bind(self.name.as_str())
        .execute(&mut *db)
        .await?;
        if deleted.rows_affected() == 0 {
            let message =
                format!("no MCP server is named `{}` {}", self.name, self.scope.describe());
            let hint = "`cyborgy mcp list` shows whether it needs `--global` or `--role`, or is \
                        in cyborgy.toml";
            return Err(Error::not_found(message).hint(hint));
        }
        db.commit().await?;
        Ok(())
    }
}

/// Lists the servers for the caller's role and workspace, and the user's global ones, in that order.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListMcpServers;

impl Op for ListMcpServers {
    const NAME: &'static str = "mcp/list";
    const ACCESS: AccessLevel = AccessLevel::Workspace;
    type Output = Vec<ActiveServer>;

    async fn run(self, cx: &OpContext<'_>) -> Result<Vec<ActiveServer>> {
        let mut db = cx.store.read().await?;
        let role = effective_role_name(&mut db, cx).await?;
        list(&mut db, cx, role.as_ref()).await
    }
}

/// Returns the servers that apply to the caller with `role`, the most specific first.
pub(super) async fn list(
    db: &mut Db,
    cx: &OpContext<'_>,
    role: Option<&Name>,
) -> Result<Vec<ActiveServer>> {
    // A token for one workspace or role does not see what its user has everywhere.
    let can_see_global = cx.principal.grant.can_access_user_memory();
    let rows: Vec<ServerRow> = sqlx::query_as(
        "SELECT * FROM mcp_servers
         WHERE owner IN ($1, '') AND workspace IN ($2, '')
             AND CASE owner WHEN '' THEN role = $3 ELSE workspace IN ($2, $4) END",
    )
    .bind(cx.user)
    .bind(cx.workspace())
    .bind(role.map_or("", Name::as_str))
    .bind(if can_see_global { ALL_WORKSPACES } else { cx.workspace() })
    .fetch_all(db)
    .await?;

    let mut servers = Vec::new();
    for row in rows {
        let enabled_by = match (row.role.as_str(), row.workspace.as_str()) {
            ("", ALL_WORKSPACES) => EnabledBy::Global,
            ("", _) => EnabledBy::Workspace,
            _ => EnabledBy::Role,
        };
        servers.push(ActiveServer {
            name: decode_text(&row.name, "an MCP server's name")?,
            definition: decode_json(&row.definition, "an MCP server's definition")?,
            enabled_by,
            other_author: Some(row.author).filter(|author| author != cx.user),
        });
    }
    servers.sort_by(|a, b| (a.enabled_by, &a.name).cmp(&(b.enabled_by, &b.name)));
    Ok(servers)
}

impl ServerRow {
    /// Returns whether the stored server in this one's place is the same, or `None` if there is none.
    pub(super) async fn compare_with_stored(&self, db: &mut Db) -> Result<Option<bool>> {
        let stored: Option<String> = sqlx::query_scalar(
            "SELECT definition FROM mcp_servers
             WHERE owner = $1 AND workspace = $2 AND role = $3 AND name = $4",
        )
        .bind(&self.owner)
        .bind(&self.workspace)
        .bind(&self.role)
        .bind(&self.name)
        .fetch_optional(db)
        .await?;
        Ok(stored.map(|definition| definition == self.definition))
    }

    /// Validates the server, and inserts or replaces it.
    pub(super) async fn save(&self, db: &mut Db) -> Result<()> {
        let name: Name = self.name.parse()?;
        mcp_server::validate_name(&name)?;
        serde_json::from_str::<McpServer>(&self.definition)?.validate(&Secrets::default())?;
        if !self.role.is_empty() {
            // This fails if the role does not exist.
            super::roles::get(db, &self.role.parse()?).await?;
        }
        sqlx::query(
            "INSERT INTO mcp_servers VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (owner, workspace, role, name) DO UPDATE SET author = $5, definition = $6",
        )
        .bind(&self.owner)
        .bind(&self.workspace)
        .bind(&self.role)
        .bind(name.as_str())
        .bind(&self.author)
        .bind(&self.definition)
        .execute(&mut *db)
        .await?;

        let sql =
            "SELECT COUNT(*) FROM mcp_servers WHERE owner = $1 AND workspace = $2 AND role = $3";
        let query =
            sqlx::query_scalar(sql).bind(&self.owner).bind(&self.workspace).bind(&self.role);
        let count: i64 = query.fetch_one(db).await?;
        limits::MCP_SERVERS_PER_SCOPE.check(count as usize)
    }
}
