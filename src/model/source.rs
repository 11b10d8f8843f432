//! Describes the folder or Git repository that a skill was installed from.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use super::workspace_id::{parse_remote_url, remote_id, strip_userinfo};

const GITHUB_RAW_HOST: &str = "raw.githubusercontent.com";

/// The location of one skill inside a local folder or a Git repository.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SkillSource {
    #[serde(flatten)]
    pub root: SourceRoot,
    /// The skill's folder, relative to `root`. It is empty if the root itself is the skill.
    pub path: PathBuf,
}

/// A local folder or a Git repository that contains skills.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SourceRoot {
    Folder {
        folder: PathBuf,
    },
    Git {
        /// The address of the repository.
        git: String,
        /// The branch, tag or commit to use, or `None` for the default branch.
        #[serde(rename = "ref")]
        reference: Option<String>,
    },
}

impl SkillSource {
    /// Returns whether the source is local, which is the case for a folder and for a Git repository
    /// whose address is not a remote one.
    pub fn is_on_disk(&self) -> bool {
        match &self.root {
            SourceRoot::Folder { .. } => true,
            SourceRoot::Git { git, .. } => parse_remote_url(git).is_none(),
        }
    }

    /// Parses `URL[#REF]`, the GitHub shorthand `owner/repo[/PATH][#REF]`, or the address of a page
    /// on a Git host. The page of a file stands for the folder that contains the file.
    pub fn parse_git(text: &str) -> Option<Self> {
        let text = text.trim().trim_start_matches("git clone ").trim_start_matches("git+");
        let (address, reference) = match text.split_once('#') {
            Some((address, reference)) => (address, Some(reference)),
            None => (text, None),
        };
        let segments: Vec<_> = address.trim_end_matches('/').split('/').collect();
        match segments.as_slice() {
            ["https:" | "http:", ..] => Self::from_web_address(address, reference),
            _ if address.starts_with("file://") || parse_remote_url(address).is_some() => {
                Self::in_repository(address.to_owned(), reference, &[])
            }
            [owner, repo, path @ ..] if is_github_account_name(owner) => {
                Self::in_repository(github_url(owner, repo), reference, path)
            }
            [host, _, _, ..] if host.split('.').all(is_github_account_name) => {
                Self::from_web_address(&format!("https://{address}"), reference)
            }
            _ => None,
        }
    }

    /// Parses the HTTP address of a repository, or of a page that shows a part of one.
    fn from_web_address(address: &str, reference: Option<&str>) -> Option<Self> {
        let mut url = Url::parse(address).ok()?;
        let path = percent_decode_str(url.path()).decode_utf8_lossy().into_owned();
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        match (url.host_str()?, segments.as_slice()) {
            (GITHUB_RAW_HOST, [owner, repo, "refs", _, branch, path @ .., _])
            | (GITHUB_RAW_HOST, [owner, repo, branch, path @ .., _]) => {
                return Self::in_repository(github_url(owner, repo), Some(branch), path);
            }
            ("github.com" | "www.github.com", [_, _]) if url.username().is_empty() => {
                // The page of a repository may link to its README, which is not a branch.
                let reference = reference.filter(|name| *name != "readme" && url.query().is_none());
                return Self::in_repository(github_url(segments[0], segments[1]), reference, &[]);
            }
            _ => {}
        }
        let Some(page) = RepositoryPage::parse(&segments) else {
            return Self::in_repository(address.to_owned(), reference, &[]);
        };
        url.set_path(&page.repository.join("/"));
        url.set_query(None);
        Self::in_repository(url.into(), Some(page.reference), page.folder)
    }

    /// Returns this source with the start of its path moved into its reference, if that makes the
    /// reference one of `names`. The address of a page does not show where a branch's name ends.
    pub fn with_reference_among(&self, names: &[&str]) -> Option<Self> {
        let SourceRoot::Git { git, reference: Some(start) } = &self.root else { return None };
        let whole = Path::new(start).join(&self.path);
        let name = names.iter().find(|name| whole.starts_with(name))?;
        let root = SourceRoot::Git { git: git.clone(), reference: Some((*name).to_owned()) };
        Some(Self { root, path: whole.strip_prefix(name).ok()?.to_owned() })
    }

    /// Returns the path of the skill, if its source is a local folder.
    pub fn local_path(&self) -> Option<PathBuf> {
        let SourceRoot::Folder { folder } = &self.root else { return None };
        Some(folder.join(&self.path).components().collect())
    }

    /// Returns the source at `path` in the same folder or repository.
    pub fn with_path(&self, path: PathBuf) -> Self {
        Self { root: self.root.clone(), path }
    }

    /// Creates a source in a Git repository. Returns `None` if the path could lead outside the
    /// repository.
    fn in_repository(url: String, reference: Option<&str>, path_segments: &[&str]) -> Option<Self> {
        if path_segments.iter().any(|segment| matches!(*segment, "" | "..")) {
            return None;
        }
        let root = SourceRoot::Git { git: url, reference: reference.map(str::to_owned) };
        Some(Self { root, path: path_segments.iter().collect() })
    }

    /// Returns whether both sources point to the same skill, even if their addresses are spelled
    /// differently or their revisions differ.
    pub fn is_same_location(&self, other: &Self) -> bool {
        self.normalized_location() == other.normalized_location()
    }

    fn normalized_location(&self) -> PathBuf {
        match &self.root {
            SourceRoot::Folder { folder } => folder.join(&self.path),
            SourceRoot::Git { git, .. } => {
                let repository = remote_id(git).unwrap_or_else(|| git.clone());
                PathBuf::from(repository).join(&self.path)
            }
        }
    }
}

/// The parts of the address of a page that shows a folder or a file in a repository.
struct RepositoryPage<'a> {
    repository: &'a [&'a str],
    reference: &'a str,
    folder: &'a [&'a str],
}

impl<'a> RepositoryPage<'a> {
    /// Parses the path of a page on GitHub, GitLab, Gitea, Forgejo or Bitbucket.
    fn parse(segments: &'a [&'a str]) -> Option<Self> {
        if segments.last()?.ends_with(".git") {
            return None;
        }
        // GitLab has groups inside groups, so it marks the end of a repository's path.
        let (repository, view) = match segments.iter().position(|segment| *segment == "-") {
            Some(marker) => (&segments[..marker], &segments[marker + 1..]),
            None => segments.split_at_checked(2)?,
        };
        let (reference, folder) = match view {
            ["src", "branch" | "tag" | "commit", reference, path @ ..]
            | ["releases", "tag", reference, path @ ..]
            | ["tree" | "src" | "commit", reference, path @ ..]
            | ["blob" | "raw", reference, path @ .., _] => (*reference, path),
            _ => return None,
        };
        let folder = match folder {
            [parent @ .., file] if file.eq_ignore_ascii_case("SKILL.md") => parent,
            _ => folder,
        };
        Some(Self { repository, reference, folder })
    }
}

fn github_url(owner: &str, repo: &str) -> String {
    format!("https://github.com/{owner}/{repo}")
}

fn is_github_account_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric)
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

impl SourceRoot {
    /// Returns the branch, tag or commit, if the source names one.
    pub fn reference(&self) -> Option<&str> {
        match self {
            Self::Folder { .. } => None,
            Self::Git { reference, .. } => reference.as_deref(),
        }
    }

    /// Returns a copy without credentials, which is safe to store and to show.
    pub fn redacted(&self) -> Self {
        match self {
            Self::Folder { .. } => self.clone(),
            Self::Git { git, reference } => {
                Self::Git { git: without_credentials(git), reference: reference.clone() }
            }
        }
    }
}

/// Removes the parts of a Git address that can hold a secret: the password, the query string and,
/// except over ssh, the user name.
pub fn without_credentials(address: &str) -> String {
    let Some(mut url) = Url::parse(address).ok().filter(Url::has_host) else {
        return strip_userinfo(address);
    };
    // Over ssh, the user name is part of the address. Over https, it is often the token.
    let user = if url.scheme() == "ssh" { url.username().to_owned() } else { String::new() };
    url.set_query(None);
    // These two calls fail only for URLs that cannot hold credentials.
    let _ = url.set_username(&user);
    let _ = url.set_password(None);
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
        if self.path.as_os_str().is_empty() {
            return self.root.fmt(f);
        }
        match &self.root {
            SourceRoot::Folder { folder } => write!(f, "{}", folder.join(&self.path).display()),
            SourceRoot::Git { .. } => write!(f, "{} in {}", self.path.display(), self.root),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn git_sources_are_parsed_and_shown_without_credentials() {
        for (text, expected) in [
            ("acme/skills", Some("https://github.com/acme/skills")),
            ("acme/skills/docs/pdf#v2", Some("docs/pdf in https://github.com/acme/skills#v2")),
            ("https://github.com/a/b/tree/main/pdf", Some("pdf in https://github.com/a/b#main")),
            ("https://github.com/a/b/blob/v1/x/SKILL.md", Some("x in https://github.com/a/b#v1")),
            ("git@example.com:a/b.git", Some("git@example.com:a/b.git")),
            ("ssh://git@example.com/a/b", Some("ssh://git@example.com/a/b")),
            ("https://token@example.com/a/b", Some("https://example.com/a/b")),
            ("https://me:secret@example.com/a/b?key=secret", Some("https://example.com/a/b")),
            ("file:///srv/skills", Some("file:///srv/skills")),
            ("github.com/a/b", Some("https://github.com/a/b")),
            ("git clone https://example.com/a/b.git", Some("https://example.com/a/b.git")),
            ("git+ssh://git@example.com/a/b#v1", Some("ssh://git@example.com/a/b#v1")),
            ("https://www.github.com/a/b?tab=readme-ov-file#use", Some("https://github.com/a/b")),
            (
                "https://github.com/a/b/tree/v1/my%20x?x=1",
                Some("my x in https://github.com/a/b#v1"),
            ),
            ("https://gitlab.com/a/b/c/-/tree/v1/x", Some("x in https://gitlab.com/a/b/c#v1")),
            ("https://example.com/a/b/src/branch/v1/x", Some("x in https://example.com/a/b#v1")),
            ("https://example.com/a/b/src/v1/x/SKILL.md", Some("x in https://example.com/a/b#v1")),
            ("https://example.com/a/b/src/c.git", Some("https://example.com/a/b/src/c.git")),
            (
                "https://raw.githubusercontent.com/a/b/refs/heads/v1/x/SKILL.md",
                Some("x in https://github.com/a/b#v1"),
            ),
            ("pdf", None),
            ("./acme/skills", None),
            ("/acme/skills", None),
            ("acme/skills/../..", None),
        ] {
            let shown = SkillSource::parse_git(text).map(|source| source.to_string());
            assert_eq!(shown.as_deref(), expected);
        }
    }

    #[test]
    fn another_address_form_or_revision_is_the_same_location() {
        let parse = |text| SkillSource::parse_git(text).unwrap();
        assert!(parse("acme/skills#v1").is_same_location(&parse("git@github.com:acme/skills.git")));
        assert!(!parse("acme/skills/a").is_same_location(&parse("acme/skills/b")));
    }
}
