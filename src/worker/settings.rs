//! A worker's identity and limits. They come only from its own machine, so no server can change
//! them.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::client::AppContext;
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::model::session::Lease;
use crate::model::text;
use crate::model::worker::WorkerInfo;
use crate::ops::workers::LEASE_SECONDS_RANGE;
use crate::session::WarmLimits;
use crate::sys::config::{Config, WorkerSection};
use crate::sys::{self, caller, fs};

const DEFAULT_MAX_TURNS: u64 = 16;
const MAX_TURNS_RANGE: RangeInclusive<u64> = 1..=256;
/// An agent takes a few hundred megabytes of memory, so only a few are kept by default.
const DEFAULT_MAX_WARM_AGENTS: u64 = 4;
const MAX_WARM_AGENTS_RANGE: RangeInclusive<u64> = 0..=256;
const DEFAULT_WARM_SECONDS: u64 = 10 * 60;
const WARM_SECONDS_RANGE: RangeInclusive<u64> = 0..=24 * 60 * 60;
/// The default for `worker.rollover_percent`. It is below the share of the context window at which
/// agents compact a conversation by themselves.
const DEFAULT_ROLLOVER_PERCENT: u64 = 80;
const ROLLOVER_PERCENT_RANGE: RangeInclusive<u64> = 1..=100;

/// The validated settings of a worker, from its command line and the config file.
#[derive(Debug, Clone)]
pub struct WorkerSettings {
    /// The identity, name and folders that the worker reports to the store.
    pub info: WorkerInfo,
    /// The number of turns that may run at once.
    pub max_turns: usize,
    /// The share of the context window, in percent, at which a session rolls over to a new
    /// conversation that starts from a summary.
    pub rollover_percent: u64,
    /// How long the worker's lease (its exclusive right to run a turn) is valid without renewal.
    pub lease_duration: Duration,
    /// The limits on the agents that are kept running between turns.
    pub warm_limits: WarmLimits,
    /// The folders within which sessions may work, with symbolic links resolved.
    allowed_dirs: Vec<PathBuf>,
    /// The path of the config file, for use in hints.
    config_file: PathBuf,
}

/// Returns the id of the worker's scope, which is its identity.
///
/// The id is a digest of the device, the profile, the server's address and Cyborgy's home folder.
/// The worker's name and root are not part of it.
pub fn scope_id(app: &AppContext) -> Result<String> {
    let address = app.backend.server_address()?.map(ToString::to_string).unwrap_or_default();
    let device = caller::device_id(&app.dirs)?;
    let home_dir = fs::canonicalize_lenient(&app.dirs.home);
    Ok(text::short_digest([&device, app.profile.name(), &address, &home_dir.to_string_lossy()]))
}

impl WorkerSettings {
    /// Reads and validates the settings. `name` defaults to the host name, and `root` to the
    /// working directory.
    pub fn read(app: &AppContext, name: Option<String>, root: Option<&Path>) -> Result<Self> {
        let whole_config = Config::read(&app.dirs)?;
        let config = Self::read_section(&whole_config, app)?;
        let config_file = whole_config.path;
        let root = app.env.cwd()?.join(root.unwrap_or(Path::new(".")));
        let root = canonicalize_readable_dir(&root)?;
        let user_home = app.env.user_home()?;
        let name = worker_name(name)?;
        let info = WorkerInfo {
            id: scope_id(app)?.parse()?,
            name,
            device: caller::device_id(&app.dirs)?,
            root: fs::path_to_str(&root)?.to_owned(),
            home: fs::path_to_str(user_home)?.to_owned(),
            repository: app.repository_workspace_id(&root)?,
        };

        let max_turns = config.max_turns.unwrap_or(DEFAULT_MAX_TURNS);

        let max_warm_agents = config.max_warm_agents.unwrap_or(DEFAULT_MAX_WARM_AGENTS);

        let warm_seconds = config.warm_seconds.unwrap_or(DEFAULT_WARM_SECONDS);

        let rollover_percent = config.rollover_percent.unwrap_or(DEFAULT_ROLLOVER_PERCENT);

        let lease_seconds = config.lease_seconds.unwrap_or(Lease::DEFAULT_TTL.as_secs());
        let default_dirs = || vec![fs::canonicalize_lenient(user_home), root.clone()];
        let allowed_dirs = config.allowed_dirs.unwrap_or_else(default_dirs);

        let settings = Self {
            info,
            max_turns: max_turns as usize,
            rollover_percent,
            lease_duration: Duration::from_secs(lease_seconds),
            warm_limits: WarmLimits {
                idle_timeout: Duration::from_secs(warm_seconds),
                max_agents: max_warm_agents as usize,
            },
            allowed_dirs,
            config_file,
        };
        if let Err(error) = settings.resolve_allowed_dir(&root) {
            let config_file = settings.config_file.display();
            return Err(error.replace_hint(format!(
                "choose another `--root`, or allow this folder in {config_file}"
            )));
        }
        Ok(settings)
    }

    /// Returns the `[worker]` table with its folders resolved. Fails if any value is invalid.
    pub fn read_section(config: &Config, app: &AppContext) -> Result<WorkerSection> {
        let mut section = config.worker()?;
        for (key, value, range) in [
            ("max_turns", section.max_turns, MAX_TURNS_RANGE),
            ("max_warm_agents", section.max_warm_agents, MAX_WARM_AGENTS_RANGE),
            ("warm_seconds", section.warm_seconds, WARM_SECONDS_RANGE),
            ("rollover_percent", section.rollover_percent, ROLLOVER_PERCENT_RANGE),
            ("lease_seconds", section.lease_seconds, LEASE_SECONDS_RANGE),
        ] {
            if let Some(value) = value {
                check_range(&config.path, key, value, range)?;
            }
        }
        for dir in section.allowed_dirs.iter_mut().flatten() {
            *dir = expand_allowed_dir(&config.path, dir, app.env.user_home()?)?;
        }
        Ok(section)
    }

    /// Returns the canonical form of `path`. Fails unless it is a readable folder in which a
    /// session may work.
    pub fn resolve_allowed_dir(&self, path: &Path) -> Result<PathBuf> {
        let resolved = fs::canonicalize_lenient(path);
        let is_allowed = self.allowed_dirs.iter().any(|allowed| resolved.starts_with(allowed));
        if !is_allowed {
            let message = format!(
                "{} is not within `worker.allowed_dirs` of `{}`",
                path.display(),
                self.info.name
            );
            let hint = format!(
                "choose another folder, or add it in {} and restart that worker",
                self.config_file.display()
            );
            return Err(Error::new(ErrorKind::Forbidden, message).hint(hint));
        }
        if !resolved.is_dir() {
            let message =
                format!("the worker `{}` has no folder {}", self.info.name, path.display());
            return Err(Error::not_found(message).hint("check how its path is spelt"));
        }
        canonicalize_readable_dir(path)
    }
}

/// Returns `requested` as a single line, or the host name if no name was requested.
fn worker_name(requested: Option<String>) -> Result<String> {
    let name = match requested {
        Some(name) => text::one_line(&name),
        None => sys::hostname(),
    };
    if name.is_empty() {
        return Err(Error::usage("the worker has no name").hint("give one with `--name`"));
    }
    Ok(name)
}

/// Fails unless `value`, which is the setting `worker.KEY`, is within `range`.
fn check_range(
    config_file: &Path,
    key: &str,
    value: u64,
    range: RangeInclusive<u64>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let message = format!("`worker.{key}` is out of range");
    let hint = format!("use {} to {}", range.start(), range.end());
    Err(Error::invalid(message).with_context(config_file.display()).hint(hint))
}

/// Returns an entry of `worker.allowed_dirs` with `~` expanded and symbolic links resolved.
fn expand_allowed_dir(config_file: &Path, dir: &Path, user_home: &Path) -> Result<PathBuf> {
    if let Ok(below_home) = dir.strip_prefix("~") {
        return Ok(fs::canonicalize_lenient(&user_home.join(below_home)));
    }
    if dir.is_absolute() {
        return Ok(fs::canonicalize_lenient(dir));
    }
    let message = format!("`{}` in `worker.allowed_dirs` is relative", dir.display());
    Err(Error::invalid(message).with_context(config_file.display()).hint("start it with / or ~/"))
}

/// Returns the canonical form of `path`. Fails unless it is a folder that can be listed.
fn canonicalize_readable_dir(path: &Path) -> Result<PathBuf> {
    path.read_dir().io_context("work in", path)?;
    path.canonicalize().io_context("work in", path)
}
