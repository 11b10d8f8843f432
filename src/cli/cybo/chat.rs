//! Implements chatting with a cybo (a saved persona), either for a single prompt or interactively.
//!
//! The chat runs on an engine, which is an agent CLI or the mock.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use signal_hook::consts::SIGTERM;

use super::{CyboSelection, LITERAL_MARKER};
use crate::agent::{ApprovalPolicy, DriverOptions, Engine, ThinkingLevel};
use crate::cli::console::Console;
use crate::cli::sandbox::SandboxArgs;
use crate::cli::ui::OutputFormat;
use crate::cli::{Exit, Ui, cybo_model_or_default, stdin};
use crate::client::AppContext;
use crate::cybo::CyboFolder;
use crate::error::{Error, Result};
use crate::launch::LaunchMode;
use crate::model::event::TurnOutcome;
use crate::model::name::Name;
use crate::model::text;
use crate::sandbox::{Enforcement, Sandbox};
use crate::session::{AgentConfig, Runner, TurnReport};
use crate::sys::fs;

#[derive(Debug, Default, PartialEq, Args)]
pub struct ChatArgs {
    /// What to ask, with piped stdin as its context; with neither, chat until `/exit`
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,
    /// Use this model, as `PROVIDER/MODEL` or by the engine's own id
    #[arg(long)]
    model: Option<String>,
    /// How much the model thinks
    #[arg(long, value_name = "LEVEL")]
    thinking: Option<ThinkingLevel>,
    /// Ask before the agent uses a tool that can change something, or allow all
    #[arg(long, value_name = "POLICY", default_value = "ask")]
    approve: ApprovalPolicy,
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Continue this cybo's last conversation in this folder
    #[arg(short = 'c', long = "continue", group = "history")]
    continues: bool,
    /// Continue the conversation with this id
    #[arg(long, value_name = "ID", group = "history")]
    session: Option<String>,
    /// Keep no record of the conversation
    #[arg(long, group = "history")]
    no_session: bool,
    #[command(flatten)]
    format: OutputFormat,
}

impl ChatArgs {
    /// Removes a leading `@slug` from the prompt and returns the slug. The slug ends up in the
    /// prompt because clap parses it as the first word.
    pub fn take_slug(&mut self) -> Result<Option<Name>> {
        let Some(slug) = self.words.first().and_then(|word| word.strip_prefix('@')) else {
            return Ok(None);
        };
        let parsed = slug.parse();
        self.words.remove(0);
        parsed.map(Some)
    }

    /// Builds the prompt from the arguments and from piped stdin. Returns `None` if there are no
    /// words and stdin is a terminal, which means that the chat is interactive.
    fn read_prompt(&self, ui: &Ui) -> Result<Option<String>> {
        let is_terminal = io::stdin().is_terminal();
        if is_terminal && self.words.is_empty() {
            return Ok(None);
        }
        // Remove the markers that kept clap from parsing prompt text as an option or a slug.
        let typed = self.words.join(" ").replace(LITERAL_MARKER, "");
        let piped = if is_terminal { String::new() } else { stdin::read_prompt(ui)? };
        let has_typed_text = !typed.trim().is_empty();
        let has_piped_text = !piped.trim().is_empty();

        let prompt = if has_typed_text && has_piped_text {
            format!("{typed}\n\n<stdin>\n{}\n</stdin>", piped.trim_end())
        } else if has_typed_text {
            typed
        } else if has_piped_text {
            piped
        } else {
            return Err(Error::usage("there is no prompt")
                .hint("give one as an argument or on stdin, or run `cybo` on a terminal"));
        };
        Ok(Some(prompt))
    }

    /// Returns the sandbox if nobody approves the agent's tool calls, and warns if it has no effect.
    fn open_sandbox(&self, engine: Engine, app: &AppContext, ui: &Ui) -> Result<Option<Sandbox>> {
        let settings = self.sandbox.to_settings()?;
        if self.approve == ApprovalPolicy::Ask {
            settings.ensure_unset()?;
            return Ok(None);
        }
        if engine == Engine::Mock {
            return Ok(None);
        }
        let sandbox = Sandbox::for_session(app, &settings, app.env.cwd()?)?;
        if let Some(sandbox) = &sandbox
            && sandbox.enforcement() == Enforcement::Unavailable
        {
            ui.warn(format!("Sandbox: {}", sandbox.describe()));
        }
        Ok(sandbox)
    }

    /// Returns the id and the cost so far, in US dollars, of the conversation that `--session` or
    /// `--continue` asks for. Returns `None` if neither option was given.
    fn conversation_to_resume(&self, file: &LastConversationFile) -> Result<Option<(String, f64)>> {
        if let Some(id) = &self.session {
            // The cost is known only for the last conversation.
            let spent_usd = match file.read() {
                Ok((last_id, spent_usd)) if last_id == *id => spent_usd,
                _ => 0.0,
            };
            return Ok(Some((id.clone(), spent_usd)));
        }
        if self.continues {
            return Ok(Some(file.read()?));
        }
        Ok(None)
    }
}

/// Sends one prompt to the selected cybo, or chats with it interactively if there is no prompt.
pub async fn run(args: ChatArgs, selection: &CyboSelection<'_>, ui: &Ui) -> Result<Exit> {
    let app = selection.app;
    let cybo_folder = selection.load_cybo()?;
    let engine = selection.resolve_engine(Some(&cybo_folder))?;
    let working_dir = app.env.cwd()?.to_owned();
    let last_conversation = LastConversationFile::new(app, &cybo_folder, engine, &working_dir);
    let (resume_id, spent_usd) = args.conversation_to_resume(&last_conversation)?.unzip();
    let model = match &args.model {
        Some(model) => engine.parse_model(model),
        None => cybo_model_or_default(&cybo_folder.cybo, engine, ui),
    };
    let options = DriverOptions {
        resume_id,
        spent_usd: spent_usd.unwrap_or(0.0),
        ephemeral: args.no_session,
        model,
        thinking: args.thinking,
        approval: args.approve,
        working_dir,
        ..DriverOptions::default()
    };
    let sandbox = args.open_sandbox(engine, app, ui)?;
    let prompt = args.read_prompt(ui)?;

    let console = Console::open(ui, args.format)?;
    let mode = if console.is_attended() { LaunchMode::Interactive } else { LaunchMode::UNATTENDED };
    let persona = cybo_folder.cybo.prompt();
    let config = AgentConfig { engine, persona, options, mode, sandbox: sandbox.clone() };
    let mut chat = Chat {
        cybo_folder: &cybo_folder,
        engine,
        runner: Runner::new(app, config),
        last_conversation: (!args.no_session).then_some(last_conversation),
        console,
    };
    let result = match prompt {
        Some(prompt) => chat.run_single_prompt(prompt).await,
        None => chat.run_interactive(ui).await,
    };
    chat.runner.close().await;
    for notice in sandbox.iter().flat_map(Sandbox::take_notices) {
        ui.warn(notice);
    }
    result.map_err(|error| selection.suggest_installed_agent(error))
}

/// The state of a chat with one cybo.
struct Chat<'a> {
    cybo_folder: &'a CyboFolder,
    engine: Engine,
    runner: Runner,
    /// The file in which the conversation's id is saved for `--continue`, or `None` with
    /// `--no-session`.
    last_conversation: Option<LastConversationFile>,
    console: Console<'a>,
}

impl Chat<'_> {
    async fn run_single_prompt(&mut self, prompt: String) -> Result<Exit> {
        let report = self.run_turn(prompt).await?;
        if self.console.received_signal.is_some() {
            return Ok(Exit::INTERRUPTED);
        }
        self.check_outcome(report)?;
        Ok(Exit::SUCCESS)
    }

    /// Reads and runs prompts until the user leaves. Returns the exit code of the last turn, unless
    /// a signal ends the chat.
    async fn run_interactive(&mut self, ui: &Ui) -> Result<Exit> {
        self.runner.start_agent().await?;
        let name = &self.cybo_folder.cybo.name;
        ui.status(format!(
            "{name}, on {}. /clear starts afresh, Ctrl-C stops an answer, and /exit leaves.",
            self.engine.name()
        ));
        let mut exit = Exit::SUCCESS;
        while let Some(line) = self.console.read_line("> ").await {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(exit),
                "/clear" => self.runner.clear_conversation().await,
                _ => {
                    let report = self.run_turn(line).await?;
                    // Ctrl-C cancels only the turn, whereas SIGTERM ends the chat.
                    let signal = self.console.received_signal.take();
                    if signal == Some(SIGTERM) {
                        return Ok(Exit::INTERRUPTED);
                    }
                    exit = match self.check_outcome(report) {
                        Ok(()) => Exit::SUCCESS,
                        Err(error) => {
                            ui.error(&error);
                            Exit::Code(error.exit_code())
                        }
                    };
                }
            }
        }
        if self.console.received_signal.is_some() {
            return Ok(Exit::INTERRUPTED);
        }
        Ok(exit)
    }

    /// Runs one turn, and saves the conversation's id and cost for `--continue`.
    async fn run_turn(&mut self, prompt: String) -> Result<TurnReport> {
        let report = self.runner.run_turn(&prompt, &mut self.console).await?;
        if report.has_output
            && let Some(file) = &self.last_conversation
            && let Some((id, spent_usd)) = self.runner.resume_id_and_cost()
        {
            file.write(id, spent_usd)?;
        }
        Ok(report)
    }

    /// Fails unless the turn completed. If the user can do something about the failure, the error
    /// has a hint that says what to do.
    fn check_outcome(&self, report: TurnReport) -> Result<()> {
        let TurnReport { outcome, was_denied, .. } = report;
        let engine = self.engine.name();
        let error = Error::failed(format!("{engine} {outcome}"));
        match outcome {
            TurnOutcome::Completed => Ok(()),
            TurnOutcome::Cancelled
            | TurnOutcome::Interrupted
            | TurnOutcome::OverBudget { .. }
            | TurnOutcome::Paused { .. }
            | TurnOutcome::Unresolved { .. }
            | TurnOutcome::Unknown(_) => Err(error),
            TurnOutcome::Failed { .. } if outcome.has_hint() => Err(error),
            TurnOutcome::Failed { .. } if was_denied => {
                Err(error.hint("allow the tool when asked, or use `--approve all`"))
            }
            TurnOutcome::Failed { .. } => {
                Err(error.hint("run `cybo doctor` to check the agent and the model"))
            }
            TurnOutcome::UsageLimited { .. } => {
                Err(error.hint("try later, or with another `--model` or `--engine`"))
            }
            TurnOutcome::NotSignedIn { .. } => {
                Err(error.hint(format!("run `{engine}` to sign in, or set its API key")))
            }
        }
    }
}

/// The file that holds the id of a cybo's last conversation and that conversation's cost so far.
///
/// The cost is saved because Claude Code continues counting from it when a conversation is resumed.
/// Each combination of cybo, engine and working directory has its own file, because agents look for
/// a conversation only in the directory where it began.
struct LastConversationFile {
    path: PathBuf,
}

impl LastConversationFile {
    fn new(app: &AppContext, cybo_folder: &CyboFolder, engine: Engine, working_dir: &Path) -> Self {
        let key = [cybo_folder.path.as_os_str(), engine.name().as_ref(), working_dir.as_os_str()];
        let file_name = text::short_digest(key.map(|part| part.as_encoded_bytes()));
        Self { path: app.dirs.data.join("cybo").join(file_name) }
    }

    /// Returns the conversation's id and its cost in US dollars.
    fn read(&self) -> Result<(String, f64)> {
        let hint = "leave out `--continue`";
        let Some(json) = fs::read_state_file(&self.path, hint)? else {
            let message = "this cybo has had no conversation in this folder, on this engine";
            return Err(Error::not_found(message).hint(hint));
        };
        serde_json::from_str(&json).map_err(|_| fs::corrupt_file_error(&self.path, hint))
    }

    fn write(&self, id: &str, spent_usd: f64) -> Result<()> {
        let parent_dir = self.path.with_file_name("");
        fs::create_private_dir(&parent_dir)?;
        fs::write_atomic(&self.path, &serde_json::to_vec(&(id, spent_usd))?)
    }
}
