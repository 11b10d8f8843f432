//! Starts a program under Landlock, the kernel's sandbox for ordinary users.
//!
//! Landlock's interface has a version, the ABI. Each one can restrict more than the one before.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::{Child, Command};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, LandlockStatus, PathBeneath, RestrictSelf, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::thread::CapabilitySet;

use crate::sys::access_policy::{Access, AccessPolicy};
use crate::sys::fs;

/// The capabilities that root keeps. They are those of a default Docker container, less the one
/// that creates devices. With the others, root could read the disk or load code into the kernel.
const KEPT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE)
    .union(CapabilitySet::SETFCAP);

/// Returns the newest ABI that both this kernel and this program know, or 0 without Landlock.
pub fn landlock_abi() -> u8 {
    // With no flag set, this restricts nothing and only asks the kernel.
    let status = RestrictSelf::default().no_new_privs(false).apply();
    match status.map(|status| status.landlock) {
        Ok(LandlockStatus::Available { effective_abi, .. }) => effective_abi as u8,
        Ok(LandlockStatus::NotEnabled | LandlockStatus::NotImplemented) | Err(_) => 0,
    }
}

/// Spawns `command` under `policy`.
///
/// Landlock restricts only the calling thread and its later children. A thread of its own therefore
/// spawns the command, so that the guard stays outside, where the program cannot signal it.
pub(super) fn spawn(command: &mut Command, policy: &AccessPolicy) -> io::Result<Child> {
    let restrict_and_spawn = || {
        restrict_thread(policy)?;
        drop_capabilities()?;
        command.spawn()
    };
    let joined = std::thread::scope(|scope| scope.spawn(restrict_and_spawn).join());
    joined.unwrap_or_else(|_| Err(io::Error::other("the sandbox could not be set up")))
}

fn restrict_thread(policy: &AccessPolicy) -> io::Result<()> {
    let status = enforce(policy)
        .map_err(|error| io::Error::other(format!("the sandbox could not be set up: {error}")))?;
    if status == RulesetStatus::NotEnforced {
        return Err(io::Error::other("the kernel has not enforced the sandbox"));
    }
    Ok(())
}

fn enforce(policy: &AccessPolicy) -> Result<RulesetStatus, landlock::RulesetError> {
    let abi = ABI::from(i32::from(policy.abi));
    // The devices that can be opened at all are harmless, so their ioctls need no rules.
    let handled_rights = AccessFs::from_all(abi) & !AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default().handle_access(handled_rights)?;
    let scopes = Scope::from_all(abi);
    if !scopes.is_empty() {
        ruleset = ruleset.scope(scopes)?;
    }

    let mut ruleset = ruleset.create()?;
    // A rule takes four system calls, so each path gets all its rights in one.
    let mut rights_by_path = BTreeMap::<OsString, BitFlags<AccessFs>>::new();
    for access in [Access::Hidden, Access::Read, Access::Write, Access::Connect] {
        let rights = rights_added_by(access) & handled_rights;
        if rights.is_empty() {
            continue;
        }
        for path in policy.paths_with(access, fs::list_dir) {
            *rights_by_path.entry(path.into()).or_default() |= rights;
        }
    }
    for (path, rights) in rights_by_path {
        // A link needs no rule, as its target has its own, and following it could allow a hidden
        // folder. For a file, the library leaves out the rights that only folders have.
        if let Ok(file) = fs::open_without_links(path.as_ref()) {
            ruleset = ruleset.add_rule(PathBeneath::new(file, rights))?;
        }
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

/// Returns the rights that `access` has, and that the level before it lacks.
fn rights_added_by(access: Access) -> BitFlags<AccessFs> {
    match access {
        // A right is inherited, so if a hidden folder could not be listed, nor could its parents.
        Access::Hidden => AccessFs::ReadDir.into(),
        Access::Read => AccessFs::ReadFile | AccessFs::Execute,
        Access::Write => {
            let device_rights = AccessFs::MakeChar | AccessFs::MakeBlock;
            AccessFs::from_write(ABI::V3) & !device_rights
        }
        Access::Connect => AccessFs::ResolveUnix.into(),
    }
}

/// Takes the dangerous capabilities from this thread. Landlock has set `no_new_privs`, so running a
/// program does not bring them back.
fn drop_capabilities() -> io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.effective &= KEPT_CAPABILITIES;
    sets.permitted &= KEPT_CAPABILITIES;
    sets.inheritable &= KEPT_CAPABILITIES;
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
