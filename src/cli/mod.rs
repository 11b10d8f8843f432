//! Parses the command line of every entry point, and runs the command that it names.
//!
//! This is the only module that prints.

mod budget;
mod checks;
mod console;
mod cybervisor;
mod cybo;
mod cyborgy;
mod help;
mod logging;
mod manuals;
mod mcp;
mod sandbox;
mod stdin;
mod terminal_input;
mod ui;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, Command, FromArgMatches};
use tokio::runtime::{Builder, Runtime};

pub use self::ui::Ui;
use crate::agent::Engine;
use crate::client::{AppContext, Backend};
use crate::error::{Error, Result};
use crate::model::cybo::{Cybo, ModelChoice};
use crate::model::profile::Profile;
use crate::release;
use crate::sys::env::Env;
use crate::sys::{guard, init};
use crate::worker::Launcher;

/// The longest time to wait for the backend to close when a command ends.
const BACKEND_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The way in which the process ends.
pub enum Exit {
    /// The process exits with this status.
    Code(u8),
    /// The process is replaced by this command.
    Exec(Box<std::process::Command>),
}

impl Exit {
    const SUCCESS: Self = Self::Code(0);
    /// The status that a shell reports for a command that was ended by Ctrl-C: 128 + SIGINT.
    const INTERRUPTED: Self = Self::Code(130);
}

/// One of the programs that this binary can act as.
#[derive(Debug, Clone, Copy)]
enum Program {
    Cyborgy,
    Mcp,
    Cybo,
    Cybervisor,
}

/// The program and profile of each name that this binary can be run under. The first is the
/// default.
const ENTRY_POINTS: [(Program, Profile); 6] = [
    (Program::Cyborgy, Profile::Prod),
    (Program::Mcp, Profile::Prod),
    (Program::Cyborgy, Profile::Dev),
    (Program::Mcp, Profile::Dev),
    (Program::Cybo, Profile::Prod),
    (Program::Cybervisor, Profile::Prod),
];

impl Program {
    /// Returns the name of the program's executable in `profile`.
    fn name(self, profile: Profile) -> &'static str {
        match self {
            Self::Cyborgy => profile.program(),
            Self::Mcp => profile.mcp_program(),
            Self::Cybo => "cybo",
            Self::Cybervisor => "cybervisor",
        }
    }

    /// Builds the clap definition of the program's command line.
    fn command(self, profile: Profile) -> Command {
        let command = match self {
            Self::Cyborgy => help::with_grouped_commands(cyborgy::command()),
            Self::Mcp => mcp::command(),
            Self::Cybo => cybo::command(),
            Self::Cybervisor => cybervisor::command(),
        };
        help::with_examples(command, self.name(Profile::Prod))
            .name(self.name(profile))
            .bin_name(self.name(profile))
            .version(env!("CARGO_PKG_VERSION"))
    }
}

/// Returns the clap definition of each program in the default profile. The command reference and
/// the manual pages are generated from these.
pub fn entry_points() -> [Command; 4] {
    [Program::Cyborgy, Program::Mcp, Program::Cybo, Program::Cybervisor]
        .map(|program| program.command(Profile::Prod))
}

/// Runs the entry point that `args[0]` names. Any name that is not recognized means `cyborgy`.
pub fn run(env: Env, mut args: Vec<OsString>, ui: &Ui) -> Result<Exit> {
    // A guard (a process that ends its child when its own parent dies) and a container's first
    // process only supervise a child, so neither has a command line to parse.
    if let [name, command @ ..] = args.as_slice()
        && name == guard::ARGV0
    {
        return guard::run(command).map(Exit::Code);
    }
    if init::is_pid_1() {
        return init::supervise(&args).map(Exit::Code);
    }
    release::enforce_pin(&env)?;
    strip_run_as(&mut args);
    let (program, profile) = args.first().and_then(find_entry_point).unwrap_or(ENTRY_POINTS[0]);
    let ui = &ui.for_profile(profile);

    let mut agent_args = Vec::new();
    match program {
        Program::Cyborgy => agent_args = cyborgy::split_off_agent_args(&mut args),
        Program::Cybo => cybo::preprocess_args(&mut args),
        Program::Mcp | Program::Cybervisor => {}
    }
    let matches = match program.command(profile).try_get_matches_from(args) {
        Ok(matches) => matches,
        Err(error) => return Ok(ui.print_clap_error(&error)),
    };
    let is_server = matches.subcommand_name() == Some("serve");
    logging::init(&env, matches.subcommand_name());
    // Not every program has a `--role` option, so a failure to look it up is ignored.
    let role = matches.try_get_one("role").ok().flatten().cloned();
    let mut app = AppContext::new(env, profile, role)?;
    // The `worker` commands make this check themselves, as some of them have to replace the worker.
    if matches.subcommand_name() != Some("worker")
        && let Err(error) = Launcher::check_worker_can_use_store(&app)
    {
        app = app.with_backend(Backend::Misconfigured(error));
    }

    let runtime = build_runtime(is_server)?;
    let result = runtime.block_on(async {
        let result = match program {
            Program::Cyborgy => cyborgy::run(&matches, agent_args, &app, ui).await,
            Program::Cybo => cybo::run(parse_matches(&matches)?, &app, ui).await,
            Program::Cybervisor => cybervisor::run(parse_matches(&matches)?, &app, ui).await,
            Program::Mcp => mcp::run(parse_matches(&matches)?, &app).await,
        };
        // Closing the backend is only cleanup. Without a timeout, it would wait for any write that
        // another process is blocking.
        let _ = tokio::time::timeout(BACKEND_CLOSE_TIMEOUT, app.backend.close()).await;
        result
    });
    // Do not wait for the runtime's threads, because one may still be blocked on stdin.
    runtime.shutdown_background();
    // The store may still be open. Dropping `app` would make the database's thread close the store
    // while the process is exiting.
    std::mem::forget(app);
    result.map_err(|error| ui.rewrite_hint_commands(error))
}

/// Returns the entry point whose name is the file name of `path`.
fn find_entry_point(path: impl AsRef<Path>) -> Option<(Program, Profile)> {
    let name = path.as_ref().file_name()?;
    ENTRY_POINTS.into_iter().find(|(program, profile)| name == program.name(*profile))
}

/// Turns `PROGRAM run-as NAME ARGS…` into `NAME ARGS…`. If `NAME` is not an entry point, the
/// arguments are left as they are, so that clap reports the mistake.
fn strip_run_as(args: &mut Vec<OsString>) {
    if let [_, subcommand, name, ..] = args.as_slice()
        && subcommand == "run-as"
        && find_entry_point(name).is_some()
    {
        args.drain(..2);
    }
}

/// Builds the async runtime. It is multi-threaded only for the server.
fn build_runtime(is_server: bool) -> Result<Runtime> {
    let mut builder =
        if is_server { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder
        .enable_all()
        .build()
        .map_err(|error| Error::failed(format!("cannot start: {error}")).with_source(error))
}

/// Converts clap's matches to a typed command or set of arguments.
fn parse_matches<T: FromArgMatches>(matches: &ArgMatches) -> Result<T> {
    T::from_arg_matches(matches).map_err(|error| Error::usage(error.to_string()))
}

/// Returns a clap value parser that accepts the name of any engine (an agent CLI or the mock).
fn engine_parser() -> impl TypedValueParser<Value = Engine> {
    PossibleValuesParser::new(Engine::names()).try_map(|name| name.parse::<Engine>())
}

/// Returns the model of `cybo` (a saved persona) if `engine` can run that model. Otherwise tells
/// the user, and returns the choice that selects the engine's default model.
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
