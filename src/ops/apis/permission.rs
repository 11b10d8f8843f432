//! Decides which operations of an API a caller may call.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::table;
use crate::error::{Error, ErrorKind, Result};
use crate::model::name::Name;
use crate::store::Db;

/// The set of an API's operations that a caller may call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ApiPermission {
    /// The caller may not call any operation.
    Nothing,
    /// The caller may call the safe operations, which only read data.
    Reading,
    /// The caller may call every operation.
    Everything,
}

impl ApiPermission {
    /// Returns what a caller with this role may do with an API that is granted to `granted_roles`.
    ///
    /// This is the only rule for access to APIs. A caller with a role has full use of the APIs that
    /// are granted to that role, and no use of the others. A caller with no role may read from all.
    pub(super) fn for_role(role: Option<&Name>, granted_roles: &[String]) -> Self {
        let Some(role) = role else { return Self::Reading };
        let is_granted = granted_roles.iter().any(|granted| granted == role.as_str());
        if is_granted { Self::Everything } else { Self::Nothing }
    }

    /// Returns whether an operation may be called, given whether it is safe (only reads data).
    pub(super) fn permits(self, is_safe: bool) -> bool {
        match self {
            Self::Nothing => false,
            Self::Reading => is_safe,
            Self::Everything => true,
        }
    }

    /// Returns the word with which this permission is shown to users.
    pub fn label(self) -> &'static str {
        self.into()
    }
}

/// Returns the error for a caller whose role, or lack of one, does not permit an operation.
pub fn not_granted_error(
    api: &str,
    granted_roles: &[String],
    operation_id: &str,
    role: Option<&Name>,
) -> Error {
    let message = match role {
        Some(role) => format!("the role `{role}` is not granted `{api}`"),
        None => format!(
            "`{operation_id}` changes something, which requires a role that is granted `{api}`"
        ),
    };
    let hint = match (role, granted_roles.first()) {
        (Some(role), _) => format!("an owner can run `cyborgy roles edit {role} --api {api}`"),
        (None, Some(granted)) => {
            format!("the user can start again with `cyborgy --role {granted} …`")
        }
        (None, None) => format!(
            "an owner can run `cyborgy roles create ROLE --api {api}`, and the user can then start \
             again with `cyborgy --role ROLE …`"
        ),
    };
    Error::new(ErrorKind::Forbidden, message).hint(hint)
}

/// Replaces the set of APIs that a role is granted. Fails if one of the APIs does not exist.
pub async fn set_role_grants(db: &mut Db, role: &Name, apis: &BTreeSet<Name>) -> Result<()> {
    sqlx::query("DELETE FROM role_apis WHERE role = $1")
        .bind(role.as_str())
        .execute(&mut *db)
        .await?;
    for api in apis {
        // This fails if the API does not exist.
        table::get(db, api).await?;
        sqlx::query("INSERT INTO role_apis (role, api) VALUES ($1, $2)")
            .bind(role.as_str())
            .bind(api.as_str())
            .execute(&mut *db)
            .await?;
    }
    Ok(())
}

/// Returns the names of the roles that an API is granted to, in alphabetical order.
pub async fn granted_roles(db: &mut Db, api: &str) -> Result<Vec<String>> {
    let query = sqlx::query_scalar("SELECT role FROM role_apis WHERE api = $1 ORDER BY role");
    Ok(query.bind(api).fetch_all(db).await?)
}
