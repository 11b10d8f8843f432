//! `cyborgy self`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use semver::Version;
use serde_json::json;

use crate::backend::AppContext;
use crate::cli::ui::{OutputFormat, Ui};
use crate::cli::{ENTRY_POINTS, manuals};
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

pub async fn run(command: Command, site: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Verify { sha256, format } => verify(sha256, format, site, ui),
        Command::Install { prefix, allow_downgrade } => {
            install(&prefix.installation(&site.env)?, allow_downgrade, site, ui).await
        }
        Command::Update(args) => update(args, site, ui).await,
        Command::Uninstall(prefix) => uninstall(&prefix.installation(&site.env)?, site, ui),
        Command::Stage { folder } => stage(&folder)?.set_permissions_and_sync(),
    }
}

impl PrefixArgs {
    fn installation(self, env: &Env) -> Result<Installation> {
        match (self.prefix, Installation::from_binary(env.executable()?)) {
            (Some(prefix), _) => Ok(Installation::new(&env.cwd()?.join(prefix))),
            (None, Some(own)) => Ok(own),
            (None, None) => Ok(Installation::new(&env.user_home()?.join(".local"))),
        }
    }
}

fn verify(pin: Option<Digest>, format: OutputFormat, site: &AppContext, ui: &Ui) -> Result<()> {
    let (binary, digest) = (site.env.executable()?, Digest::from_current_exe()?);
    let (version, key) =
        match (pin, ReleaseTree::from_signed_binary(binary), release::pinned_digest(&site.env)?) {
            (None, Some(tree), None) => {
                let signed = tree
                    .verify(digest, &TrustedKeys::new(&Config::read_for_releases(&site.env)?)?)?;
                (signed.version, Some(signed.key))
            }
            (Some(pin), ..) | (None, _, Some(pin)) => {
                let matches = digest.ensure_matches(pin, &binary.to_string_lossy(), "the pin");
                matches.map_err(|error| {
                    error.hint(
                    "pin the SHA-256 of the binary, and not that of its tarball; if you did, do \
                     not trust this one",
                )
                })?;
                (own_version()?, None)
            }
            (None, None, None) => {
                let (cause, step) = match release::IS_RELEASE_BUILD {
                    true => (
                        "was copied without the signed digest in ../share/cyborgy",
                        "install the whole release, or give",
                    ),
                    false => (
                        "was built from source, so nobody has signed it",
                        "to check it against a pin, give",
                    ),
                };
                return Err(Error::invalid(format!(
                    "{} {cause}; its SHA-256 is {digest}",
                    binary.display()
                ))
                .hint(format!("{step} `--sha256 HEX`")));
            }
        };
    let report = json!({
        "name": binary.to_string_lossy(),
        "version": version.to_string(),
        "sha256": digest.to_string(),
        "signed_by": key,
    });
    ui.show(format, &report, |_| {
        let proof = match &key {
            Some(key) => format!("signed by {key}"),
            None if release::IS_RELEASE_BUILD => "it matches the pin".to_owned(),
            None => "it matches the pin; it was built from source".to_owned(),
        };
        ui.fields(&[
            ("binary", binary.display().to_string()),
            ("version", version.to_string()),
            ("sha256", digest.to_string()),
            ("verified", proof),
        ])
    })
}

fn refuse_downgrade(new: &Version, installed: &Version, is_allowed: bool) -> Result<()> {
    if new >= installed || is_allowed {
        return Ok(());
    }
    Err(Error::conflict(format!(
        "this release is {new}, which is older than the installed {installed}"
    ))
    .hint(
        "add `--allow-downgrade` if you mean it; an older release may refuse a store that a newer \
         one has used",
    ))
}

fn names() -> Vec<&'static str> {
    ENTRY_POINTS.map(|(program, profile)| program.name(profile)).into()
}

fn own_version() -> Result<Version> {
    env!("CARGO_PKG_VERSION").parse().map_err(|_| Error::failed("this build has no version"))
}

fn stage(folder: &Path) -> Result<ReleaseTree> {
    ReleaseTree::create_from_current_exe(folder, &names(), &manuals::generate_files()?)
}

async fn install(
    installation: &Installation,
    allows_downgrade: bool,
    site: &AppContext,
    ui: &Ui,
) -> Result<()> {
    let binary = site.env.executable()?;
    let foreign = installation.conflicting_commands(&names(), binary);
    if !foreign.is_empty() {
        let paths = super::comma_separated(foreign.iter().map(|path| path.display()));
        return Err(Error::conflict(format!(
            "something else is in the way, so nothing was installed: {paths}"
        ))
        .hint("uninstall that, or choose another `--prefix`"));
    }
    // Whoever runs this has chosen to trust it, so only damage stops the installation.
    let (release, digest, trust) = (
        ReleaseTree::from_signed_binary(binary),
        Digest::from_current_exe()?,
        TrustedKeys::new(&Config::read_for_releases(&site.env)?)?,
    );
    release.iter().try_for_each(|release| release.check_digest(digest))?;
    let signed = release.as_ref().and_then(|release| release.verify(digest, &trust).ok());
    if signed.is_none() && release::IS_RELEASE_BUILD {
        ui.warn(
            "no key that this machine trusts has signed this binary; `cyborgy self verify` says \
             more",
        );
    }
    let version = signed.map_or_else(own_version, |signed| Ok(signed.version))?;

    let draft = installation.stage_release()?;
    installation.current().map_or(Ok(()), |(installed, _)| {
        refuse_downgrade(&version, &installed, allows_downgrade)
    })?;
    let tree = stage(draft.folder())?;
    release.iter().try_for_each(|release| tree.copy_metadata_from(release))?;
    report_taken(draft.activate(&version, binary).await?, ui);
    let (command, bin) = (installation.command_path(), installation.prefix.join("bin"));
    ui.status(format!("Installed Cyborgy {version} in {}: {}.", bin.display(), names().join(", ")));
    match which::which_in("cyborgy", site.env.var("PATH"), site.env.cwd()?) {
        Ok(first) if fs::canonicalize_lenient(&first) == fs::canonicalize_lenient(&command) => {}
        Ok(first) => ui.warn(format!(
            "`cyborgy` is still {}; remove that, or put {} first on PATH",
            first.display(),
            bin.display()
        )),
        Err(_) => {
            ui.warn(format!("{} is not on PATH; add it in your shell's profile", bin.display()))
        }
    }
    Ok(())
}

fn uninstall(installation: &Installation, site: &AppContext, ui: &Ui) -> Result<()> {
    let prefix = installation.prefix.display();
    if !installation.remove()? {
        return Err(Error::not_found(format!(
            "`cyborgy self install` has put nothing under {prefix}"
        ))
        .hint("name its `--prefix`, or remove this program the way that you installed it"));
    }
    ui.status(format!(
        "Removed Cyborgy from {prefix}. Your data stays in {}, and any entry that `mcp install` \
         made in an agent's config.",
        site.dirs.home.display()
    ));
    Ok(())
}

async fn update(args: UpdateArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let (binary, config) = (site.env.executable()?, Config::read_for_releases(&site.env)?);
    let installation = Installation::from_binary(binary);
    let writable = installation.as_ref().filter(|installation| installation.is_writable());
    if !args.check && (writable.is_none() || release::pinned_digest(&site.env)?.is_some()) {
        return Err(cannot_update(&site.env, binary, installation.is_some()));
    }
    let trust = TrustedKeys::new(&config)?;
    let offer = ReleaseArtifact::find(
        &ReleaseSource::resolve(args.from.as_deref(), &config, site.env.cwd()?)?,
        &trust,
        args.sha256,
    )
    .await?;

    // The installed version is read under the lock, as another update may be about to change it.
    let draft = writable.filter(|_| !args.check).map(Installation::stage_release).transpose()?;
    let current = installation.as_ref().and_then(Installation::current);
    let installed =
        current.as_ref().map_or_else(own_version, |(version, _)| Ok(version.clone()))?;
    let offered = &offer.version;
    let Some(draft) = draft else {
        let versions = [("installed", installed.to_string()), ("offered", offered.to_string())];
        return ui.show(
            OutputFormat { json: args.json },
            &BTreeMap::from(versions.clone()),
            |_| ui.fields(&versions),
        );
    };
    refuse_downgrade(offered, &installed, args.allow_downgrade)?;
    if *offered == installed && writable.is_some_and(Installation::is_intact) {
        ui.status(format!("Cyborgy {installed} is installed already."));
        return Ok(());
    }

    // It shows only on a terminal.
    let style = ProgressStyle::with_template("Downloading {wide_bar} {bytes}/{total_bytes}");
    let bar =
        ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    let progress = |received, total: Option<u64>| {
        bar.set_length(total.unwrap_or(received));
        bar.set_position(received);
    };
    let unpacked = offer.download_and_unpack(draft.folder(), &trust, progress).await;
    bar.finish_and_clear();
    unpacked?;
    report_taken(draft.activate(offered, binary).await?, ui);
    let proof = if trust.has_key() {
        "its signature"
    } else {
        "your pin alone, as this build trusts no key"
    };
    ui.status(format!("Updated from {installed} to {offered}, verified by {proof}."));
    Ok(())
}

fn cannot_update(env: &Env, binary: &Path, is_installed: bool) -> Error {
    let (cause, step) = if binary.starts_with("/nix/store") {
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
    } else if !fs::is_writable(&binary.with_file_name("")) {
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
    Error::conflict(format!("{} {cause}", binary.display())).hint(step)
}

fn report_taken(ActivationOutcome { conflicting_paths: taken }: ActivationOutcome, ui: &Ui) {
    taken
        .iter()
        .for_each(|path| ui.warn(format!("{} is not ours, and is left as it is", path.display())));
}
