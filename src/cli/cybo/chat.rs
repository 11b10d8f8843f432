//! `cybo PROMPT`, and the interactive mode.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use signal_hook::consts::SIGTERM;

use super::{CyboSelection, LITERAL_MARKER};
use crate::agent::{ApprovalPolicy, Conversation, DriverOptions, Engine, ThinkingLevel};
use crate::backend::AppContext;
use crate::cli::console::{Console, TurnReport};
use crate::cli::ui::OutputFormat;
use crate::cli::{Exit, Ui, cybo_model_or_default, stdin};
use crate::cybo::CyboFolder;
use crate::error::{Error, Result};
use crate::launch;
use crate::model::event::TurnOutcome;
use crate::model::name::Name;
use crate::model::text;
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
    /// An `@slug` is parsed as the first word of the prompt.
    pub fn take_slug(&mut self) -> Result<Option<Name>> {
        let Some(slug) = self.words.first().and_then(|word| word.strip_prefix('@')).map(str::parse)
        else {
            return Ok(None);
        };
        self.words.remove(0);
        slug.map(Some)
    }

    /// `None` asks for the interactive mode.
    fn prompt(&self, ui: &Ui) -> Result<Option<String>> {
        let words = self.words.join(" ").replace(LITERAL_MARKER, "");
        if io::stdin().is_terminal() && self.words.is_empty() {
            return Ok(None);
        }
        let piped = if io::stdin().is_terminal() { String::new() } else { stdin::read_prompt(ui)? };
        match (words.trim().is_empty(), piped.trim().is_empty()) {
            (true, true) => Err(Error::usage("there is no prompt")
                .hint("give one as an argument or on stdin, or run `cybo` on a terminal")),
            (false, true) => Ok(Some(words)),
            (true, false) => Ok(Some(piped)),
            (false, false) => {
                Ok(Some(format!("{words}\n\n<stdin>\n{}\n</stdin>", piped.trim_end())))
            }
        }
    }
}

pub async fn run(args: ChatArgs, choice: &CyboSelection<'_>, ui: &Ui) -> Result<Exit> {
    let (site, cybo) = (choice.site, choice.load_cybo()?);
    let engine = choice.resolve_engine(Some(&cybo))?;
    let folder = site.env.cwd()?.to_owned();
    let last = LastConversation::of(site, &cybo, engine, &folder);
    let resumed = match &args.session {
        Some(id) => last.read().ok().filter(|(last, _)| last == id).or(Some((id.clone(), 0.0))),
        None => args.continues.then(|| last.read()).transpose()?,
    };
    let (resume, spent_usd) = resumed.unzip();
    let options = DriverOptions {
        resume_id: resume,
        spent_usd: spent_usd.unwrap_or(0.0),
        ephemeral: args.no_session,
        model: args.model.as_ref().map_or_else(
            || cybo_model_or_default(&cybo.cybo, engine, ui),
            |model| engine.parse_model(model),
        ),
        thinking: args.thinking,
        approval: args.approve,
        working_dir: folder,
        ..DriverOptions::default()
    };
    let prompt = args.prompt(ui)?;

    let mut chat = Chat {
        choice,
        cybo: &cybo,
        engine,
        options,
        last,
        console: Console::open(ui, args.format)?,
        conversation: None,
        id: None,
    };
    let exit = match prompt {
        Some(prompt) => chat.once(prompt).await,
        None => chat.interactively(ui).await,
    };
    if let Some(conversation) = chat.conversation {
        conversation.close().await;
    }
    exit
}

struct Chat<'a> {
    choice: &'a CyboSelection<'a>,
    cybo: &'a CyboFolder,
    engine: Engine,
    options: DriverOptions,
    last: LastConversation,
    console: Console<'a>,
    conversation: Option<Conversation>,
    /// The running conversation's id, which an agent may give only once.
    id: Option<String>,
}

impl Chat<'_> {
    async fn once(&mut self, prompt: String) -> Result<Exit> {
        let report = self.turn(prompt).await?;
        match self.console.received_signal {
            Some(_) => Ok(Exit::INTERRUPTED),
            None => self.judge(report).map(|()| Exit::SUCCESS),
        }
    }

    /// The exit code is that of the last turn.
    async fn interactively(&mut self, ui: &Ui) -> Result<Exit> {
        self.conversation = Some(self.start().await?);
        let name = &self.cybo.cybo.name;
        ui.status(format!(
            "{name}, on {}. /clear starts afresh, Ctrl-C stops an answer, and /exit leaves.",
            self.engine.name()
        ));
        let mut exit = Exit::SUCCESS;
        while let Some(line) = self.console.read_line("> ").await {
            match line.trim() {
                "" => {}
                "/exit" | "/quit" => return Ok(exit),
                "/clear" => {
                    (self.conversation, self.options.resume_id, self.options.spent_usd) =
                        (None, None, 0.0)
                }
                _ => {
                    let report = self.turn(line).await?;
                    if self.console.received_signal.take() == Some(SIGTERM) {
                        return Ok(Exit::INTERRUPTED);
                    }
                    let verdict = self.judge(report).inspect_err(|error| ui.error(error));
                    exit = Exit::Code(verdict.map_or_else(|error| error.exit_code(), |()| 0));
                }
            }
        }
        Ok(if self.console.received_signal.is_some() { Exit::INTERRUPTED } else { exit })
    }

    async fn start(&self) -> Result<Conversation> {
        let started = launch::start_conversation(
            self.choice.site,
            self.engine,
            self.cybo.cybo.prompt(),
            &self.options,
        )
        .await;
        started.map_err(|error| self.choice.suggest_installed_agent(error))
    }

    /// An agent that has gone is started again, on the same conversation.
    async fn turn(&mut self, prompt: String) -> Result<TurnReport> {
        let conversation = match self.conversation.take().filter(Conversation::is_open) {
            Some(conversation) => conversation,
            None => self.start().await?,
        };
        let report = self.console.run_turn(self.conversation.insert(conversation), prompt).await?;
        self.options.spent_usd += report.cost_usd;
        self.id = report.conversation_id.clone().or(self.id.take());
        if let Some(id) = self.id.as_ref().filter(|_| report.has_output && !self.options.ephemeral)
        {
            self.last.write(id, self.options.spent_usd)?;
            self.options.resume_id = Some(id.clone());
        }
        Ok(report)
    }

    fn judge(&self, TurnReport { outcome, was_denied, .. }: TurnReport) -> Result<()> {
        let engine = self.engine.name();
        let error = Error::failed(format!("{engine} {outcome}"));
        match outcome {
            TurnOutcome::Completed => Ok(()),
            TurnOutcome::Cancelled | TurnOutcome::Interrupted => Err(error),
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

/// The id of a cybo's last conversation, and its cost so far, which Claude Code counts on from.
/// Agents look for a conversation only in the folder where it began.
struct LastConversation(PathBuf);

impl LastConversation {
    fn of(site: &AppContext, cybo: &CyboFolder, engine: Engine, folder: &Path) -> Self {
        let key = [cybo.path.as_os_str(), engine.name().as_ref(), folder.as_os_str()]
            .map(|part| part.as_encoded_bytes());
        Self(site.dirs.data.join("cybo").join(text::short_digest(key)))
    }

    fn read(&self) -> Result<(String, f64)> {
        let step = "leave out `--continue`";
        let record = fs::read_state_file(&self.0, step)?.ok_or_else(|| {
            Error::not_found("this cybo has had no conversation in this folder, on this engine")
                .hint(step)
        })?;
        serde_json::from_str(&record).map_err(|_| fs::corrupt_file_error(&self.0, step))
    }

    fn write(&self, id: &str, spent_usd: f64) -> Result<()> {
        fs::create_private_dir(&self.0.with_file_name(""))?;
        fs::write_atomic(&self.0, &serde_json::to_vec(&(id, spent_usd))?)
    }
}
