//! The command lines of every entry point. Only this module prints.

mod checks;
mod console;
mod cybervisor;
mod cybo;
mod cyborgy;
mod logging;
mod manuals;
mod mcp;
mod stdin;
mod terminal_input;
mod ui;

use std::ffi::OsString;
use std::path::Path;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, Command, FromArgMatches};
use tokio::runtime::Builder;

pub use self::ui::Ui;
use crate::agent::Engine;
use crate::backend::AppContext;
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::profile::Profile;
use crate::release;
use crate::sys::env::Env;
use crate::sys::{guard, init};

/// How the process ends.
pub enum Exit {
    Code(u8),
    /// It becomes this command.
    Exec(Box<std::process::Command>),
}

impl Exit {
    const SUCCESS: Self = Self::Code(0);
    const INTERRUPTED: Self = Self::Code(130);
}

#[derive(Debug, Clone, Copy)]
enum Program {
    Cyborgy,
    Mcp,
    Cybo,
    Cybervisor,
}

const ENTRY_POINTS: [(Program, Profile); 6] = [
    (Program::Cyborgy, Profile::Prod),
    (Program::Mcp, Profile::Prod),
    (Program::Cyborgy, Profile::Dev),
    (Program::Mcp, Profile::Dev),
    (Program::Cybo, Profile::Prod),
    (Program::Cybervisor, Profile::Prod),
];

impl Program {
    fn name(self, profile: Profile) -> &'static str {
        match self {
            Self::Cyborgy => profile.program(),
            Self::Mcp => profile.mcp_program(),
            Self::Cybo => "cybo",
            Self::Cybervisor => "cybervisor",
        }
    }

    fn command(self, profile: Profile) -> Command {
        let command = match self {
            Self::Cyborgy => cyborgy::command(),
            Self::Mcp => mcp::command(),
            Self::Cybo => cybo::command(),
            Self::Cybervisor => cybervisor::command(),
        };
        command
            .name(self.name(profile))
            .bin_name(self.name(profile))
            .version(env!("CARGO_PKG_VERSION"))
    }
}

/// The grammar of each entry point on the default profile, for the generated reference.
pub fn entry_points() -> [Command; 4] {
    [Program::Cyborgy, Program::Mcp, Program::Cybo, Program::Cybervisor]
        .map(|program| program.command(Profile::Prod))
}

/// Runs the entry point that `args[0]` names. Any name that is not ours means `cyborgy`.
pub fn run(env: Env, mut args: Vec<OsString>, ui: &Ui) -> Result<Exit> {
    if let [name, command @ ..] = args.as_slice()
        && name == guard::ARGV0
    {
        return guard::run(command).map(Exit::Code);
    }
    if init::is_pid_1() {
        return init::supervise(&args).map(Exit::Code);
    }
    release::enforce_pin(&env)?;
    let named = |arg: &OsString| {
        let name = Path::new(arg).file_name()?;
        ENTRY_POINTS.into_iter().find(|(program, profile)| name == program.name(*profile))
    };
    // A `run-as` that names no entry point is left for clap to explain.
    if args.get(1).is_some_and(|arg| arg == "run-as") && args.get(2).and_then(named).is_some() {
        args.drain(..2);
    }
    let (program, profile) = args.first().and_then(named).unwrap_or(ENTRY_POINTS[0]);
    let ui = &ui.for_profile(profile);

    let agent_args = match program {
        Program::Cyborgy => cyborgy::split_off_agent_args(&mut args),
        Program::Mcp | Program::Cybervisor => Vec::new(),
        Program::Cybo => {
            cybo::preprocess_args(&mut args);
            Vec::new()
        }
    };
    let matches = match program.command(profile).try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(usage) => return Ok(ui.print_clap_error(&usage)),
    };
    let is_server = matches.subcommand_name() == Some("serve");
    logging::init(&env, matches.subcommand_name());
    let site = AppContext::new(env, profile, matches.try_get_one("role").ok().flatten().cloned())?;

    let mut runtime =
        if is_server { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let runtime = runtime.enable_all().build();
    let runtime = runtime.map_err(|error| Error::failed(format!("cannot start: {error}")))?;
    let outcome = runtime.block_on(async {
        let outcome = match program {
            Program::Cyborgy => cyborgy::run(&matches, agent_args, &site, ui).await,
            Program::Cybo => cybo::run(parse_matches(&matches)?, &site, ui).await,
            Program::Cybervisor => cybervisor::run(parse_matches(&matches)?, &site, ui).await,
            Program::Mcp => mcp::run(parse_matches(&matches)?, &site).await.map(|()| Exit::SUCCESS),
        };
        // Closing only tidies up, and would wait for a write that another process holds up.
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), site.backend.close()).await;
        outcome
    });
    // A thread may still be waiting on stdin.
    runtime.shutdown_background();
    // Dropped, a store that was left open would be closed by its thread while the process ends.
    std::mem::forget(site);
    outcome.map_err(|error| ui.rewrite_hint_commands(error))
}

fn parse_matches<T: FromArgMatches>(matches: &ArgMatches) -> Result<T> {
    T::from_arg_matches(matches).map_err(|error| Error::usage(error.to_string()))
}

fn engine_parser() -> impl TypedValueParser<Value = Engine> {
    PossibleValuesParser::new(Engine::names()).try_map(|name| name.parse::<Engine>())
}

/// The cybo's own model, if the engine can run it.
fn cybo_model_or_default(cybo: &Cybo, engine: Engine, ui: &Ui) -> ModelChoice {
    if engine.supports_model(&cybo.model) {
        return cybo.model.clone();
    }
    ui.status(format!(
        "{} cannot run {}, so it uses its own default model.",
        engine.name(),
        cybo.model.label()
    ));
    ModelChoice::default()
}
