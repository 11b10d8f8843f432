//! A project's settings for Claude Code and Gemini, which leave a run as they entered it.
//!
//! We never change them, but an agent can, and could so loosen its own permissions for good.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::{HOOKS, RunDir};
use crate::error::{Error, IoContext, Result};
use crate::model::limits;
use crate::sys::fs;

const AGENTS: [&str; 3] = ["claude", "claude-local", "gemini"];

pub struct AgentSettingsSnapshot {
    agent: &'static str,
    /// The start of the names of its snapshot and its changed version.
    copies: String,
    /// Where its folder really is, and its target if the file is a link: dotfiles often are.
    folder: PathBuf,
    link: Option<PathBuf>,
    /// The bytes and the mode, if it exists.
    content: Option<(Vec<u8>, Permissions)>,
}

impl AgentSettingsSnapshot {
    /// `session` is unique to this process.
    pub fn capture_all(bench: &RunDir, session: &str) -> Result<Vec<Self>> {
        let snapshot = |agent| {
            let path = bench.root.join(file(agent));
            let settings = Self {
                agent,
                copies: format!("{HOOKS}/{agent}.{session}"),
                folder: fs::canonicalize_lenient(&path.with_file_name("")),
                link: path.read_link().ok(),
                content: read(&path)?
                    .zip(path.metadata().ok().map(|metadata| metadata.permissions())),
            };
            settings.keep(bench, "snapshot", settings.bytes()).map(|()| settings)
        };
        AGENTS.into_iter().map(snapshot).collect()
    }

    /// Puts the file back if it differs, and then answers what to tell the user.
    pub fn restore(&self, bench: &RunDir) -> Result<Option<String>> {
        let (name, snapshot) = (file(self.agent), format!("{}.snapshot.json", self.copies));
        let path = bench.root.join(&name);
        let (now, link) = (read(&path)?, path.read_link().ok());
        if now.as_deref() == self.bytes() && link == self.link {
            return bench.remove_if_exists(snapshot.as_ref()).map(|()| None);
        }
        self.keep(bench, "snapshot", self.bytes())?;
        self.keep(bench, "changed", Some(now.as_deref().unwrap_or_default()))?;
        if fs::canonicalize_lenient(&path.with_file_name("")) != self.folder {
            return Err(Error::failed(format!(
                "{name} now leads to another folder, so it was not restored"
            ))
            .hint(format!("check it against {snapshot}")));
        }

        std::fs::create_dir_all(&self.folder).io_context("create", &self.folder)?;
        if link != self.link {
            let _ = std::fs::remove_file(&path);
            self.link
                .iter()
                .try_for_each(|target| symlink(target, &path))
                .io_context("restore", &path)?;
        }
        match &self.content {
            Some((bytes, mode)) => fs::write_atomic_with(&path, mode.mode(), |file| {
                std::io::Write::write_all(file, bytes)
            })?,
            None if path.exists() => fs::remove(&fs::canonicalize_lenient(&path))?,
            None => {}
        }
        Ok(Some(format!(
            "{name} changed during the run, and is restored; the changed version is \
             {}.changed.json",
            self.copies
        )))
    }

    /// What to tell the user about snapshots that a killed run left. They are never restored, as
    /// that would undo the user's own edits since.
    pub fn check_stale_snapshots(bench: &RunDir) -> Result<Vec<String>> {
        let mut news = Vec::new();
        for snapshot in fs::list_dir(&bench.symlink_free_path(HOOKS.as_ref())?) {
            let name = snapshot.file_name().unwrap_or_default().to_string_lossy();
            let Some(copies) = name.strip_suffix(".snapshot.json") else { continue };
            let Some(agent) =
                AGENTS.into_iter().find(|agent| copies.starts_with(&format!("{agent}.")))
            else {
                continue;
            };
            let (changed, now) =
                (format!("{HOOKS}/{copies}.changed.json"), read(&bench.root.join(file(agent)))?);
            if bench.root.join(&changed).exists() {
                continue;
            } else if read(&snapshot)? == now {
                fs::remove(&snapshot)?;
            } else {
                fs::write_atomic(&bench.prepare_file_path(changed)?, &now.unwrap_or_default())?;
                news.push(format!(
                    "{} has changed since a killed run began, and is left as it is; its old \
                     content is in {HOOKS}/{name}",
                    file(agent)
                ));
            }
        }
        Ok(news)
    }

    fn bytes(&self) -> Option<&[u8]> {
        self.content.as_ref().map(|(bytes, _)| &**bytes)
    }

    /// The copies are private, as settings can hold secrets.
    fn keep(&self, bench: &RunDir, kind: &str, bytes: Option<&[u8]>) -> Result<()> {
        bytes.map_or(Ok(()), |bytes| {
            fs::write_atomic(
                &bench.prepare_file_path(format!("{}.{kind}.json", self.copies))?,
                bytes,
            )
        })
    }
}

fn file(agent: &str) -> String {
    match agent.strip_suffix("-local") {
        Some(agent) => format!(".{agent}/settings.local.json"),
        None => format!(".{agent}/settings.json"),
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    if path.is_file() { fs::read_if_exists(path, limits::AGENT_CONFIG_BYTES) } else { Ok(None) }
}
