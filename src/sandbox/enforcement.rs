//! Finds out how much of the sandbox this kernel enforces, and says so exactly.
//!
//! Landlock's interface has a version, the ABI. Each one can restrict more than the one before.

use crate::error::{Error, Result};
use crate::model::sandbox::SandboxSettings;
use crate::sys::env::{self, Env};
use crate::sys::guard;

/// The first ABI that is of use. Before it, no file can move between folders, which every build does.
const FIRST_USABLE_ABI: u8 = 2;
/// The first ABI that keeps a process from emptying a file that it may not write to.
const TRUNCATION_ABI: u8 = 3;
/// The first ABI that confines signals and abstract sockets.
const SIGNAL_ABI: u8 = 6;
/// The first ABI that confines the sockets that have a path.
const SOCKET_ABI: u8 = 9;

/// How far the kernel confines a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Enforcement {
    /// The user has turned the sandbox off.
    Off,
    /// The kernel has no Landlock that is of use.
    Unavailable,
    Landlock {
        abi: u8,
    },
}

impl Enforcement {
    /// Returns what this kernel enforces, up to the ABI that the environment caps it at.
    pub fn detect(env: &Env) -> Result<Self> {
        let mut abi = guard::landlock_abi();
        if let Some(cap) = env.var_string(env::LANDLOCK_ABI) {
            let invalid = |_| {
                Error::invalid(format!("{} is not a number", env::LANDLOCK_ABI)).hint("unset it")
            };
            abi = abi.min(cap.trim().parse().map_err(invalid)?);
        }
        Ok(if abi < FIRST_USABLE_ABI { Self::Unavailable } else { Self::Landlock { abi } })
    }

    /// Returns what is enforced under `settings`. Fails if they require a sandbox, and there is none.
    pub fn choose(env: &Env, settings: &SandboxSettings) -> Result<Self> {
        let enforcement = if settings.is_disabled { Self::Off } else { Self::detect(env)? };
        match enforcement {
            Self::Off if settings.is_required => {
                Err(Error::usage("the sandbox is `required`, so it cannot be turned off")
                    .hint("leave out `--no-sandbox`; `--allow-write PATH` widens the sandbox"))
            }
            Self::Unavailable if settings.is_required => {
                let message = "the sandbox is `required`, but this kernel has no usable Landlock";
                Err(Error::failed(message)
                    .hint("run this on Linux 5.19 or later, with `landlock` in the `lsm=` list"))
            }
            Self::Off | Self::Unavailable | Self::Landlock { .. } => Ok(enforcement),
        }
    }

    /// Says in whole sentences what is confined, and what is not.
    pub fn describe(self) -> String {
        let abi = match self {
            Self::Off => return "Off, as `--no-sandbox` was given.".to_owned(),
            Self::Unavailable => {
                return "None, as this kernel has no usable Landlock. Agents and commands can read \
                        and write all that you can."
                    .to_owned();
            }
            Self::Landlock { abi } => abi,
        };
        let mut confined = vec!["writing", "reading credentials"];
        let mut unconfined = vec!["the network"];
        let features =
            [(TRUNCATION_ABI, "emptying files"), (SIGNAL_ABI, "signals"), (SOCKET_ABI, "sockets")];
        for (first_abi, feature) in features {
            if abi < first_abi {
                unconfined.push(feature);
            } else if first_abi != TRUNCATION_ABI {
                confined.push(feature);
            }
        }
        format!(
            "Landlock ABI {abi}. Confined: {}. Not confined: {}.",
            confined.join(", "),
            unconfined.join(", ")
        )
    }
}
