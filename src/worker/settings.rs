//! What a worker is and may do, from its own machine alone. No server can change any of it.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::backend::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::session::Lease;
use crate::model::text;
use crate::model::worker::WorkerInfo;
use crate::ops::workers::LEASE_SECONDS_RANGE;
use crate::sys::config::Config;
use crate::sys::{caller, fs};

const MAX_TURNS: u64 = 16;
/// Below the share at which agents compact a conversation by themselves.
const ROLLOVER_PERCENT: u64 = 80;

#[derive(Debug, Clone)]
pub struct WorkerSettings {
    pub info: WorkerInfo,
    /// How many run at once.
    pub max_turns: usize,
    pub rollover_percent: u64,
    pub lease_duration: Duration,
    /// With links resolved.
    allowed_dirs: Vec<PathBuf>,
    config_file: PathBuf,
}

/// A worker's identity. Its name and its root are no part of it.
pub fn scope_id(site: &AppContext) -> Result<String> {
    let address = site.backend.server_address()?.map(ToString::to_string).unwrap_or_default();
    let (device, folder) =
        (caller::device_id(&site.dirs)?, fs::canonicalize_lenient(&site.dirs.home));
    Ok(text::short_digest([&device, site.profile.name(), &address, &folder.to_string_lossy()]))
}

impl WorkerSettings {
    pub fn read(site: &AppContext, name: Option<String>, root: Option<&Path>) -> Result<Self> {
        let Config { path: config_file, worker: config, .. } = Config::read(&site.dirs)?;
        let invalid = |message: String| Error::invalid(message).with_context(config_file.display());
        let number = |key: &str, value: Option<u64>, usual: u64, range: RangeInclusive<u64>| {
            Some(value.unwrap_or(usual)).filter(|value| range.contains(value)).ok_or_else(|| {
                invalid(format!("`worker.{key}` is out of range")).hint(format!(
                    "use {} to {}",
                    range.start(),
                    range.end()
                ))
            })
        };
        let (root, home) =
            (folder(&site.env.cwd()?.join(root.unwrap_or(".".as_ref())))?, site.env.user_home()?);
        let allowed = |dir: &PathBuf| match dir.strip_prefix("~") {
            Ok(below) => Ok(fs::canonicalize_lenient(&home.join(below))),
            Err(_) if dir.is_absolute() => Ok(fs::canonicalize_lenient(dir)),
            Err(_) => {
                Err(invalid(format!("`{}` in `worker.allowed_dirs` is relative", dir.display()))
                    .hint("start it with / or ~/"))
            }
        };
        let name = name.map_or_else(
            || rustix::system::uname().nodename().to_string_lossy().into_owned(),
            |name| text::one_line(&name),
        );
        if name.is_empty() {
            return Err(Error::usage("the worker has no name").hint("give one with `--name`"));
        }
        let settings = Self {
            info: WorkerInfo {
                id: scope_id(site)?,
                name,
                device: caller::device_id(&site.dirs)?,
                root: fs::path_to_str(&root)?.to_owned(),
                home: fs::path_to_str(home)?.to_owned(),
                repository: site.repository_workspace_id(&root)?,
            },
            max_turns: number("max_turns", config.max_turns, MAX_TURNS, 1..=256)? as usize,
            rollover_percent: number(
                "rollover_percent",
                config.rollover_percent,
                ROLLOVER_PERCENT,
                1..=100,
            )?,
            lease_duration: Duration::from_secs(number(
                "lease_seconds",
                config.lease_seconds,
                Lease::DEFAULT_TTL.as_secs(),
                LEASE_SECONDS_RANGE,
            )?),
            allowed_dirs: config
                .allowed_dirs
                .unwrap_or(vec![home.to_owned(), root.clone()])
                .iter()
                .map(allowed)
                .collect::<Result<_>>()?,
            config_file: config_file.clone(),
        };
        settings.resolve_allowed_dir(&root).map_err(|error| {
            error.hint(format!("give a `--root` that is, or add it in {}", config_file.display()))
        })?;
        Ok(settings)
    }

    /// Where `path` really is, if a session may work there.
    pub fn resolve_allowed_dir(&self, path: &Path) -> Result<PathBuf> {
        if !self
            .allowed_dirs
            .iter()
            .any(|allowed| fs::canonicalize_lenient(path).starts_with(allowed))
        {
            let message = format!(
                "{} is not within `worker.allowed_dirs` of `{}`",
                path.display(),
                self.info.name
            );
            let hint = format!(
                "choose another `--dir`, or add it in {} and restart that worker",
                self.config_file.display()
            );
            return Err(Error::new(ErrorKind::Forbidden, message).hint(hint));
        }
        folder(path)
    }
}

fn folder(path: &Path) -> Result<PathBuf> {
    path.read_dir().and_then(|_| path.canonicalize()).io_context("work in", path)
}
