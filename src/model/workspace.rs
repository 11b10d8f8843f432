//! A workspace: a project, under an identity that all its checkouts share.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use super::name::Name;
use super::role::Role;
use super::skill::ActiveSkill;
use super::text;

/// What starts the id of a project that has no origin.
pub const LOCAL_ID_PREFIX: &str = "local:";

/// Who calls an operation, and from where.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub workspace: WorkspaceIdentity,
    /// A role chosen for this launch, in place of the workspace's own.
    pub role: Option<Name>,
    pub agent: Option<String>,
    /// Whether the call comes through MCP, whose client may not give its name.
    #[serde(default)]
    pub is_tool_call: bool,
}

impl Caller {
    /// Returns a person who calls from no folder.
    pub fn in_workspace(id: &str) -> Self {
        Self {
            workspace: WorkspaceIdentity::from_id(id.to_owned()),
            role: None,
            agent: None,
            is_tool_call: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceIdentity {
    pub id: String,
    /// The ids that this folder's path had while it, or the folder it was cloned from, had no origin.
    /// What they hold moves to `id` unasked, unless that would share a note or is older than `born_at`.
    #[serde(rename = "formerly")]
    pub auto_merge_ids: Vec<String>,
    /// When the oldest of those folders was made, if the file system knows.
    #[serde(default)]
    pub folder_created_at: Option<jiff::Timestamp>,
    /// Whether this very folder was seen with one of those ids. If not, only a note can show that it had it.
    #[serde(default)]
    pub was_seen_before: bool,
    /// All other ids that this folder or its path has had. The user is told what they still hold.
    #[serde(default)]
    pub previous_ids: Vec<String>,
    /// Whether this folder got its id so lately that each launch should tell the user so.
    #[serde(skip)]
    pub id_changed_recently: bool,
}

impl WorkspaceIdentity {
    pub fn from_id(id: String) -> Self {
        Self {
            id,
            auto_merge_ids: Vec::new(),
            folder_created_at: None,
            was_seen_before: false,
            previous_ids: Vec::new(),
            id_changed_recently: false,
        }
    }
}

/// What a user has in one workspace.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkspaceSummary {
    pub id: String,
    pub notes: usize,
    pub skills: usize,
    pub role: Option<String>,
    pub is_shared: bool,
}

impl WorkspaceSummary {
    /// Describes what it holds, as in `2 notes, the role reviewer`.
    pub fn describe_contents(&self) -> String {
        let mut parts = vec![text::plural(self.notes, "note")];
        parts.extend((self.skills > 0).then(|| text::plural(self.skills, "skill")));
        parts.extend(self.role.as_ref().map(|role| format!("the role {role}")));
        parts.join(", ")
    }

    /// Tells the user that the current folder has left this workspace behind.
    pub fn merge_notice(&self) -> String {
        let id = shlex::try_quote(&self.id).unwrap_or_default();
        format!(
            "this folder had another workspace, {}, with {}. If that is the same project, run \
             `cyborgy workspace merge {id}`",
            self.id,
            self.describe_contents()
        )
    }
}

/// What a launch in a workspace gets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    pub id: String,
    pub role: Option<Role>,
    /// The role's skills first, then the workspace's, then the user's global ones.
    pub skills: Vec<ActiveSkill>,
}

/// The id of a workspace that someone names, by that id or by its Git address.
pub fn normalize_id(name: &str) -> String {
    let starts_with_host =
        name.split_once('/').is_some_and(|(host, _)| host.trim_matches('.').contains('.'));
    let id = if name.starts_with(LOCAL_ID_PREFIX) {
        None
    } else if name.contains("://") || name.contains('@') {
        remote_id(name)
    } else if starts_with_host && !name.contains(['%', '#', '?', ':']) {
        remote_id(&format!("https://{name}"))
    } else {
        None
    };
    id.unwrap_or_else(|| strip_userinfo(name))
}

/// For a URL that does not parse, as when its password holds a slash.
pub fn strip_userinfo(address: &str) -> String {
    match address.split_once("://").zip(address.rsplit_once('@')) {
        Some(((scheme, _), (_, place))) => format!("{scheme}://{place}"),
        None => address.to_owned(),
    }
}

/// Parses a remote Git address, which is a URL or `user@host:path`. A local path gives `None`.
pub fn parse_remote_url(address: &str) -> Option<Url> {
    let url = if address.contains("://") {
        Url::parse(address)
    } else {
        let (host, path) = address.split_once(':').filter(|(host, _)| !host.contains('/'))?;
        Url::parse(&format!("ssh://{host}/{}", path.trim_start_matches('/')))
    };
    url.ok().filter(|url| url.scheme() != "file" && url.has_host())
}

/// The host and path of a remote, the same for each of its spellings and free of credentials.
pub fn remote_id(address: &str) -> Option<String> {
    let url = parse_remote_url(address)?;
    let host = url.host_str()?.to_lowercase();
    let path = percent_decode_str(url.path()).decode_utf8_lossy().to_lowercase();
    let path = path.trim_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/');
    // These hosts give one repository different names over ssh and https.
    Some(match host.as_str() {
        "ssh.github.com" | "www.github.com" => format!("github.com/{path}"),
        "altssh.gitlab.com" => format!("gitlab.com/{path}"),
        "altssh.bitbucket.org" => format!("bitbucket.org/{path}"),
        "ssh.dev.azure.com" => format!("dev.azure.com/{}", path.trim_start_matches("v3/")),
        "dev.azure.com" => format!("{host}/{}", path.replace("/_git/", "/")),
        _ => format!("{host}/{path}"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_spellings_of_a_remote_are_equal() {
        for address in [
            "https://github.com/acme/app",
            "https://GitHub.com/Acme/App.git/",
            "https://user:p%40ss@github.com:443/acme/app.git?token=x",
            "git@github.com:acme/app.git",
            "github.com:/acme/app",
            "ssh://git@ssh.github.com:443/acme/app.git",
            "git://github.com/acme/app",
        ] {
            assert_eq!(remote_id(address).as_deref(), Some("github.com/acme/app"), "{address}");
        }
        assert_eq!(
            remote_id("git@ssh.dev.azure.com:v3/acme/My%20Team/app"),
            remote_id("https://acme@dev.azure.com/acme/My%20Team/_git/app"),
        );
    }

    #[test]
    fn a_workspace_is_named_by_any_spelling_of_its_address() {
        for name in [
            "github.com/Acme/App.git/",
            "git@github.com:acme/app.git",
            "https://github.com/acme/app",
        ] {
            assert_eq!(normalize_id(name), "github.com/acme/app");
        }
        for id in ["Team/App", "local:1f:/home/a@b.c/App", "dev.azure.com/acme/my team/app"] {
            assert_eq!(normalize_id(id), id);
        }
    }

    #[test]
    fn local_paths_are_not_remotes() {
        for address in ["/srv/app.git", "../app", "./a:b", "file:///srv/app"] {
            assert_eq!(remote_id(address), None, "{address}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn credentials_never_reach_the_id(
            user in "[a-z@.]{1,9}",
            secret in "[A-Za-z0-9:@!$%_-]{0,30}",
        ) {
            let id = remote_id(&format!("https://{user}:{secret}@example.com/group/sub/app.git"));
            prop_assert_eq!(id.as_deref(), Some("example.com/group/sub/app"));
        }
    }
}
