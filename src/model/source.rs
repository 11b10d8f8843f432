//! Where a skill was installed from.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Url;

use super::workspace::{parse_remote_url, remote_id, strip_userinfo};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SkillSource {
    #[serde(flatten)]
    pub root: SourceRoot,
    /// The skill's folder inside the tree; empty for its top.
    pub path: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SourceRoot {
    Folder {
        folder: PathBuf,
    },
    Git {
        git: String,
        /// A branch, tag or commit, if not the default branch.
        #[serde(rename = "ref")]
        reference: Option<String>,
    },
}

impl SkillSource {
    pub fn is_on_disk(&self) -> bool {
        match &self.root {
            SourceRoot::Folder { .. } => true,
            SourceRoot::Git { git, .. } => parse_remote_url(git).is_none(),
        }
    }

    /// Reads `URL[#REF]`, `owner/repo[/PATH][#REF]`, or the address of a folder's page on GitHub.
    pub fn parse_git(text: &str) -> Option<Self> {
        let (address, reference) = text.split_once('#').map_or((text, None), |(a, r)| (a, Some(r)));
        let git = |url: String, reference: Option<&str>, path: &[&str]| {
            let tree = SourceRoot::Git { git: url, reference: reference.map(str::to_owned) };
            let is_inside = path.iter().all(|part| !matches!(*part, "" | ".."));
            is_inside.then(|| Self { root: tree, path: path.iter().collect() })
        };
        let github = |owner: &str, repo: &str| format!("https://github.com/{owner}/{repo}");
        let is_account = |owner: &str| {
            owner.starts_with(char::is_alphanumeric)
                && owner.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };

        match address.trim_end_matches('/').split('/').collect::<Vec<_>>().as_slice() {
            ["https:", "", "github.com", owner, repo, "tree", branch, path @ ..]
            | ["https:", "", "github.com", owner, repo, "blob", branch, path @ .., _] => {
                git(github(owner, repo), Some(branch), path)
            }
            _ if address.starts_with("file://") || parse_remote_url(address).is_some() => {
                git(address.to_owned(), reference, &[])
            }
            [owner, repo, path @ ..] if is_account(owner) => {
                git(github(owner, repo), reference, path)
            }
            _ => None,
        }
    }

    /// Whether both name one skill, perhaps by another spelling or at another revision.
    pub fn is_same_location(&self, other: &Self) -> bool {
        self.place() == other.place()
    }

    fn place(&self) -> PathBuf {
        match &self.root {
            SourceRoot::Folder { folder } => folder.join(&self.path),
            SourceRoot::Git { git, .. } => {
                PathBuf::from(remote_id(git).unwrap_or_else(|| git.clone())).join(&self.path)
            }
        }
    }
}

impl SourceRoot {
    /// The tree as it may be stored and shown.
    pub fn redacted(&self) -> Self {
        match self {
            Self::Folder { .. } => self.clone(),
            Self::Git { git, reference } => {
                Self::Git { git: without_credentials(git), reference: reference.clone() }
            }
        }
    }
}

pub fn without_credentials(address: &str) -> String {
    let Some(mut url) = Url::parse(address).ok().filter(Url::has_host) else {
        return strip_userinfo(address);
    };
    // Over ssh the user name is part of the address; over https it is often the token.
    let user = if url.scheme() == "ssh" { url.username().to_owned() } else { String::new() };
    url.set_query(None);
    // These fail only for URLs that cannot hold credentials.
    let _ = (url.set_username(&user), url.set_password(None));
    url.into()
}

impl fmt::Display for SourceRoot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.redacted() {
            Self::Folder { folder } => write!(f, "{}", folder.display()),
            Self::Git { git, reference: None } => f.write_str(&git),
            Self::Git { git, reference: Some(reference) } => write!(f, "{git}#{reference}"),
        }
    }
}

impl fmt::Display for SkillSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.root {
            tree if self.path.as_os_str().is_empty() => tree.fmt(f),
            SourceRoot::Folder { folder } => write!(f, "{}", folder.join(&self.path).display()),
            SourceRoot::Git { .. } => write!(f, "{} in {}", self.path.display(), self.root),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn git_sources_are_read_and_shown_without_credentials() {
        for (text, shown) in [
            ("acme/skills", Some("https://github.com/acme/skills")),
            ("acme/skills/docs/pdf#v2", Some("docs/pdf in https://github.com/acme/skills#v2")),
            ("https://github.com/a/b/tree/main/pdf", Some("pdf in https://github.com/a/b#main")),
            ("https://github.com/a/b/blob/v1/x/SKILL.md", Some("x in https://github.com/a/b#v1")),
            ("git@example.com:a/b.git", Some("git@example.com:a/b.git")),
            ("ssh://git@example.com/a/b", Some("ssh://git@example.com/a/b")),
            ("https://token@example.com/a/b", Some("https://example.com/a/b")),
            ("https://me:secret@example.com/a/b?key=secret", Some("https://example.com/a/b")),
            ("file:///srv/skills", Some("file:///srv/skills")),
            ("pdf", None),
            ("./acme/skills", None),
            ("/acme/skills", None),
            ("acme/skills/../..", None),
        ] {
            assert_eq!(
                SkillSource::parse_git(text).map(|source| source.to_string()).as_deref(),
                shown
            );
        }
    }

    #[test]
    fn another_spelling_or_revision_is_the_same_place() {
        let source = |text| SkillSource::parse_git(text).unwrap();
        assert!(
            source("acme/skills#v1").is_same_location(&source("git@github.com:acme/skills.git"))
        );
        assert!(!source("acme/skills/a").is_same_location(&source("acme/skills/b")));
    }
}
