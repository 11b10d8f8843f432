//! Implements `cyborgy self`, which verifies, installs, updates and uninstalls this program.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use semver::Version;
use serde_json::json;

use crate::cli::ui::{OutputFormat, Ui};
use crate::cli::{ENTRY_POINTS, manuals};
use crate::client::AppContext;
use crate::error::{Error, Result};
use crate::release::{
    self, ActivationOutcome, Digest, Installation, ReleaseArtifact, ReleaseSource, ReleaseTree,
    TrustedKeys,
};
use crate::sys::config::Config;
use crate::sys::env::{self, Env};
use crate::sys::fs;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Check this binary against its signed digest, or against a pin
    Verify {
        /// The SHA-256 that the binary has to have
        #[arg(long, value_name = "HEX")]
        sha256: Option<Digest>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Put this binary, its entry points, manual pages and completions under a prefix
    Install {
        #[command(flatten)]
        prefix: PrefixArgs,
        /// Replace a newer release
        #[arg(long)]
        allow_downgrade: bool,
    },
    /// Download a release, verify it, and switch to it
    Update(UpdateArgs),
    /// Remove what `install` put there; your data stays
    Uninstall(PrefixArgs),
    /// Lay this program out in a folder, for a tarball or a package
    #[command(hide = true)]
    Stage { folder: PathBuf },
}

#[derive(Debug, Args)]
pub struct PrefixArgs {
    /// The folder above `bin` [default: where this program is installed, or else ~/.local]
    #[arg(long, value_name = "FOLDER")]
    prefix: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct UpdateArgs {
    /// The address or path of a release's folder, or of its tarball
    #[arg(long, value_name = "URL")]
    from: Option<String>,
    /// The SHA-256 that the tarball has to have
    #[arg(long, value_name = "HEX")]
    sha256: Option<Digest>,
    /// Accept a release that is older than the installed one
    #[arg(long)]
    allow_downgrade: bool,
    /// Only say which version is offered
    #[arg(long, conflicts_with = "allow_downgrade")]
    check: bool,
    /// Say that as JSON
    #[arg(long, requires = "check")]
    json: bool,
}

/// Runs a subcommand of `cyborgy self`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Verify { sha256, format } => verify(sha256, format, app, ui),
        Command::Install { prefix, allow_downgrade } => {
            let installation = prefix.resolve_installation(&app.env)?;
            install(&installation, allow_downgrade, app, ui).await
        }
        Command::Update(args) => update(args, app, ui).await,
        Command::Uninstall(prefix) => {
            let installation = prefix.resolve_installation(&app.env)?;
            uninstall(&installation, app, ui)
        }
        Command::Stage { folder } => create_release_tree(&folder)?.set_permissions_and_sync(),
    }
}

impl PrefixArgs {
    /// Returns the installation under `--prefix`. Without that option, returns the installation
    /// that this binary belongs to, or else the one under `~/.local`.
    fn resolve_installation(self, env: &Env) -> Result<Installation> {
        let current_installation = Installation::from_binary(env.executable()?);
        if let Some(prefix) = self.prefix {
            return Ok(Installation::new(&env.cwd()?.join(prefix)));
        }
        if let Some(installation) = current_installation {
            return Ok(installation);
        }
        Ok(Installation::new(&env.user_home()?.join(".local")))
    }
}

/// Checks this binary against a pinned digest, from `--sha256` or else from the environment.
/// Without a pin, checks it against the signed digest that came with its release.
fn verify(
    pin_from_args: Option<Digest>,
    format: OutputFormat,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let binary = app.env.executable()?;
    let digest = Digest::from_current_exe()?;
    let signed_tree = ReleaseTree::from_signed_binary(binary);
    let pin_from_env = release::pinned_digest(&app.env)?;

    let (version, signing_key) = if let Some(pin) = pin_from_args.or(pin_from_env) {
        let hint = "pin the SHA-256 of the binary, and not that of its tarball; if you did, do \
                    not trust this one";
        digest
            .ensure_matches(pin, &binary.to_string_lossy(), "the pin")
            .map_err(|error| error.hint(hint))?;
        (built_in_version()?, None)
    } else if let Some(tree) = signed_tree {
        let trusted_keys = TrustedKeys::new(&Config::read_for_releases(&app.env)?)?;
        let signature = tree.verify(digest, &trusted_keys)?;
        (signature.version, Some(signature.key))
    } else {
        return Err(cannot_verify_error(binary, digest));
    };

    let report = json!({
        "name": binary.to_string_lossy(),
        "version": version.to_string(),
        "sha256": digest.to_string(),
        "signed_by": signing_key,
    });
    ui.show(format, &report, |_| {
        let verification = match &signing_key {
            Some(key) => format!("signed by {key}"),
            None if release::IS_RELEASE_BUILD => "it matches the pin".to_owned(),
            None => "it matches the pin; it was built from source".to_owned(),
        };
        ui.fields(&[
            ("binary", binary.display().to_string()),
            ("version", version.to_string()),
            ("sha256", digest.to_string()),
            ("verified", verification),
        ])
    })
}

/// Returns the error for a binary that has neither a pin nor a signed digest to be checked against.
fn cannot_verify_error(binary: &Path, digest: Digest) -> Error {
    let (cause, remedy) = if release::IS_RELEASE_BUILD {
        (
            "was copied without the signed digest in ../share/cyborgy",
            "install the whole release, or give",
        )
    } else {
        ("was built from source, so nobody has signed it", "to check it against a pin, give")
    };
    let message = format!("{} {cause}; its SHA-256 is {digest}", binary.display());
    Error::invalid(message).hint(format!("{remedy} `--sha256 HEX`"))
}

/// Fails if `new` is older than `installed`, unless a downgrade is allowed.
fn check_downgrade(new: &Version, installed: &Version, allow_downgrade: bool) -> Result<()> {
    if new >= installed || allow_downgrade {
        return Ok(());
    }
    let message = format!("this release is {new}, which is older than the installed {installed}");
    let hint = "add `--allow-downgrade` if you mean it; an older release may refuse a store that a \
                newer one has used";
    Err(Error::conflict(message).hint(hint))
}

fn entry_point_names() -> Vec<&'static str> {
    ENTRY_POINTS.map(|(program, profile)| program.name(profile)).into()
}

/// Returns the version that was compiled into this binary.
fn built_in_version() -> Result<Version> {
    env!("CARGO_PKG_VERSION").parse().map_err(|_| Error::failed("this build has no version"))
}

/// Writes this binary, links for its entry points, manual pages and completions into `folder`.
fn create_release_tree(folder: &Path) -> Result<ReleaseTree> {
    ReleaseTree::create_from_current_exe(folder, &entry_point_names(), &manuals::generate_files()?)
}

/// Copies the running binary into `installation`, and makes it the current release there.
async fn install(
    installation: &Installation,
    allow_downgrade: bool,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let binary = app.env.executable()?;
    let conflicts = installation.conflicting_commands(&entry_point_names(), binary);
    if !conflicts.is_empty() {
        let paths = super::comma_separated(conflicts.iter().map(|path| path.display()));
        let message = format!("something else is in the way, so nothing was installed: {paths}");
        return Err(
            Error::conflict(message).hint("remove those files, or choose another `--prefix`")
        );
    }
    let signed_tree = ReleaseTree::from_signed_binary(binary);
    let version = check_binary_to_install(signed_tree.as_ref(), app, ui)?;

    let staged = installation.stage_release()?;
    if let Some((installed_version, _)) = installation.current() {
        check_downgrade(&version, &installed_version, allow_downgrade)?;
    }
    let new_tree = create_release_tree(staged.dir())?;
    if let Some(signed_tree) = &signed_tree {
        new_tree.copy_metadata_from(signed_tree)?;
    }
    let outcome = staged.activate(&version, binary).await?;
    warn_about_conflicts(&outcome, ui);

    let bin_dir = installation.prefix.join("bin");
    let names = entry_point_names().join(", ");
    ui.status(format!("Installed Cyborgy {version} in {}: {names}.", bin_dir.display()));
    warn_unless_first_on_path(&installation.command_path(), &bin_dir, app, ui)
}

/// Checks the running binary before it is installed, and returns its version. `signed_tree` is the
/// release folder that holds the binary, or `None` if there is no signed digest.
///
/// The user has already chosen to trust this binary by running it. A missing or untrusted signature
/// is therefore at most a warning, but a binary that differs from its signed digest is an error.
fn check_binary_to_install(
    signed_tree: Option<&ReleaseTree>,
    app: &AppContext,
    ui: &Ui,
) -> Result<Version> {
    let digest = Digest::from_current_exe()?;
    let trusted_keys = TrustedKeys::new(&Config::read_for_releases(&app.env)?)?;
    if let Some(tree) = signed_tree {
        tree.check_digest(digest)?;
        if let Ok(signature) = tree.verify(digest, &trusted_keys) {
            return Ok(signature.version);
        }
    }
    if release::IS_RELEASE_BUILD {
        ui.warn(
            "no key that this machine trusts has signed this binary; `cyborgy self verify` says \
             more",
        );
    }
    built_in_version()
}

/// Warns if a search of `PATH` for `cyborgy` does not lead to `installed_command`.
fn warn_unless_first_on_path(
    installed_command: &Path,
    bin_dir: &Path,
    app: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let bin_dir = bin_dir.display();
    let Ok(found) = which::which_in("cyborgy", app.env.var("PATH"), app.env.cwd()?) else {
        ui.warn(format!("{bin_dir} is not on PATH; add it in your shell's profile"));
        return Ok(());
    };
    if fs::canonicalize_lenient(&found) != fs::canonicalize_lenient(installed_command) {
        ui.warn(format!(
            "`cyborgy` is still {}; remove that, or put {bin_dir} first on PATH",
            found.display()
        ));
    }
    Ok(())
}

fn uninstall(installation: &Installation, app: &AppContext, ui: &Ui) -> Result<()> {
    let prefix = installation.prefix.display();
    let was_installed = installation.remove()?;
    if !was_installed {
        let message = format!("`cyborgy self install` has put nothing under {prefix}");
        let hint = "pass the installation's `--prefix`, or remove this program the way that you \
                    installed it";
        return Err(Error::not_found(message).hint(hint));
    }
    ui.status(format!(
        "Removed Cyborgy from {prefix}. Your data stays in {}, and any entry that `mcp install` \
         made in an agent's config.",
        app.dirs.home.display()
    ));
    Ok(())
}

/// Replaces the installed release with the one that the release source offers. With `--check`, only
/// prints both versions.
async fn update(args: UpdateArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let binary = app.env.executable()?;
    let config = Config::read_for_releases(&app.env)?;
    let installation = Installation::from_binary(binary);
    let writable = installation.as_ref().filter(|installation| installation.is_writable());
    if !args.check {
        let can_update = writable.is_some() && release::pinned_digest(&app.env)?.is_none();
        if !can_update {
            return Err(cannot_update_error(&app.env, binary, installation.is_some()));
        }
    }
    let trusted_keys = TrustedKeys::new(&config)?;
    let source = ReleaseSource::resolve(args.from.as_deref(), &config, app.env.cwd()?)?;
    let artifact = ReleaseArtifact::find(&source, &trusted_keys, args.sha256).await?;

    // Staging locks the installation. The installed version is read only under that lock,
    // because another update may be about to change the version.
    let staged = match writable {
        Some(installation) if !args.check => Some(installation.stage_release()?),
        _ => None,
    };
    let installed = match installation.as_ref().and_then(Installation::current) {
        Some((version, _)) => version,
        None => built_in_version()?,
    };
    let offered = &artifact.version;
    let Some(staged) = staged else {
        // Nothing is staged when `--check` is given.
        return print_versions(&installed, offered, OutputFormat { json: args.json }, ui);
    };
    check_downgrade(offered, &installed, args.allow_downgrade)?;
    if *offered == installed && writable.is_some_and(Installation::is_intact) {
        ui.status(format!("Cyborgy {installed} is installed already."));
        return Ok(());
    }

    download_with_progress(&artifact, staged.dir(), &trusted_keys).await?;
    let outcome = staged.activate(offered, binary).await?;
    warn_about_conflicts(&outcome, ui);
    let verified_by = if trusted_keys.has_key() {
        "its signature"
    } else {
        "your pin alone, as this build trusts no key"
    };
    ui.status(format!("Updated from {installed} to {offered}, verified by {verified_by}."));
    Ok(())
}

fn print_versions(
    installed: &Version,
    offered: &Version,
    format: OutputFormat,
    ui: &Ui,
) -> Result<()> {
    let versions = [("installed", installed.to_string()), ("offered", offered.to_string())];
    let report = BTreeMap::from(versions.clone());
    ui.show(format, &report, |_| ui.fields(&versions))
}

/// Downloads a release and unpacks it into `folder`. The progress bar appears only on a terminal.
async fn download_with_progress(
    artifact: &ReleaseArtifact,
    folder: &Path,
    trusted_keys: &TrustedKeys,
) -> Result<()> {
    let style = ProgressStyle::with_template("Downloading {wide_bar} {bytes}/{total_bytes}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let progress_bar = ProgressBar::no_length().with_style(style);
    let on_progress = |received_bytes, total_bytes: Option<u64>| {
        progress_bar.set_length(total_bytes.unwrap_or(received_bytes));
        progress_bar.set_position(received_bytes);
    };
    let result = artifact.download_and_unpack(folder, trusted_keys, on_progress).await;
    progress_bar.finish_and_clear();
    result?;
    Ok(())
}

/// Returns an error that explains why this binary cannot update itself, and what to do instead.
fn cannot_update_error(env: &Env, binary: &Path, is_installed: bool) -> Error {
    let binary_dir = binary.with_file_name("");
    let (cause, remedy) = if binary.starts_with("/nix/store") {
        (
            "is in the Nix store",
            "run `nix profile upgrade cyborgy`, or `nix flake update` in the flake that uses it",
        )
    } else if env.var(env::PIN_SHA256).is_some() {
        (
            "is pinned, so no other binary would run",
            "unset CYBORGY_PIN_SHA256 to update, and then pin the new binary",
        )
    } else if is_installed {
        (
            "is installed where you cannot write",
            "run this as the folder's owner, or build a read-only image again",
        )
    } else if !fs::is_writable(&binary_dir) {
        (
            "is in a read-only place",
            "in a container, pull a newer image or build yours again; elsewhere, update its \
             package",
        )
    } else {
        (
            "was not installed by `cyborgy self install`",
            "run that first, or update it the way that it came: with cargo, a package or a newer \
             image",
        )
    };
    Error::conflict(format!("{} {cause}", binary.display())).hint(remedy)
}

/// Warns about each path that got no link to the new release, because another file is there.
fn warn_about_conflicts(outcome: &ActivationOutcome, ui: &Ui) {
    for path in &outcome.conflicting_paths {
        ui.warn(format!("{} is not ours, and is left as it is", path.display()));
    }
}
