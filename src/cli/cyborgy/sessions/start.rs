//! Implements the commands that send a prompt: `sessions start`, `sessions send` and `cybo spawn`.
//!
//! A cybo is a saved persona. An engine is what runs a session: an agent CLI or the mock.

use clap::Args;
use serde_json::json;

use super::follow::{self, FollowUntil};
use super::{RETRY_TIMEOUT, SessionIdArgs, show};
use crate::agent::Engine;
use crate::cli::budget::BudgetArgs;
use crate::cli::sandbox::SandboxArgs;
use crate::cli::ui::{OutputFormat, Ui};
use crate::cli::{Exit, cybo_model_or_default, engine_parser, stdin};
use crate::client::{AppContext, BackendClient};
use crate::cybo::describe_difference;
use crate::error::{Error, Result};
use crate::model::ids::SessionId;
use crate::model::name::Name;
use crate::model::session::ApprovalPolicy;
use crate::model::session::Session;
use crate::model::text;
use crate::model::worker::FolderArg;
use crate::ops::cybos::{self, FindCybo};
use crate::ops::sessions::{
    AdoptedConversation, ReadEvents, SendTurn, StartSession, TurnOverrides,
};
use crate::project::Project;
use crate::sys::{self, caller, fs};

#[derive(Debug, Args)]
pub struct StartArgs {
    /// What the agent is to do; `-` reads it from stdin
    #[arg(value_name = "PROMPT", required = true)]
    words: Vec<String>,
    /// The agent to run
    #[arg(long, value_parser = engine_parser())]
    agent: Engine,
    #[command(flatten)]
    setup: NewSessionArgs,
}

#[derive(Debug, Args)]
pub struct SpawnArgs {
    /// The stored cybo's slug
    slug: Name,
    /// What it is to do; `-` reads it from stdin; with none, the session waits for `sessions send`
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,
    /// The agent to run it on [default: the cybo's engine]
    #[arg(long, value_parser = engine_parser())]
    agent: Option<Engine>,
    #[command(flatten)]
    setup: NewSessionArgs,
}

#[derive(Debug, Args)]
pub struct SendArgs {
    #[command(flatten)]
    session: SessionIdArgs,
    /// What the agent is to do next; `-` reads it from stdin
    #[arg(value_name = "PROMPT", required = true)]
    words: Vec<String>,
    /// Carry the conversation over to this agent
    #[arg(long, value_parser = engine_parser())]
    agent: Option<Engine>,
    #[command(flatten)]
    turn: TurnArgs,
}

/// What a new session begins with.
#[derive(Default)]
pub(super) struct FirstTurn {
    pub prompt: Option<String>,
    pub cybo: Option<Name>,
    pub adopted: Option<AdoptedConversation>,
}

// These options are shared by the commands that create a session.
#[derive(Debug, Args)]
pub(super) struct NewSessionArgs {
    #[command(flatten)]
    turn: TurnArgs,
    /// Use this role in place of the workspace's
    #[arg(long)]
    role: Option<Name>,
    /// Work in a Git worktree and on a branch of the session's own
    #[arg(long)]
    worktree: bool,
    /// Wait for you before the agent uses a tool that can change something, or allow all
    #[arg(long, value_name = "POLICY", default_value = "ask")]
    approve: ApprovalPolicy,
    /// An agent to take over at a usage limit; repeat it for more
    #[arg(long, value_name = "AGENT", value_parser = engine_parser())]
    fallback: Vec<Engine>,
    /// Start a fresh conversation past this many tokens [default: 80% of the agent's window]
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u64).range(1..))]
    context_limit: Option<u64>,
}

// These options are shared by every command that sends a prompt.
#[derive(Debug, Args)]
struct TurnArgs {
    /// The worker to run on, by its name or id
    #[arg(long)]
    worker: Option<String>,
    /// The model, as `PROVIDER/MODEL` or by the agent's own id
    #[arg(long)]
    model: Option<String>,
    /// The folder on the worker's machine; by default the current one, or a remote worker's root
    #[arg(long)]
    dir: Option<String>,
    #[command(flatten)]
    budget: BudgetArgs,
    #[command(flatten)]
    sandbox: SandboxArgs,
    /// Stream the turn, and exit with its outcome
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: OutputFormat,
}

/// Runs `cyborgy sessions start`, which creates a session and queues its first turn.
pub async fn start(args: StartArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let StartArgs { words, agent, setup } = args;
    let overrides = setup.turn.to_overrides(agent, app)?;
    let prompt = read_prompt(&words, ui)?;
    let first_turn = FirstTurn { prompt: Some(prompt), ..FirstTurn::default() };
    let session = setup.create_session(overrides, first_turn, app).await?;
    setup.report_start(&session, app, ui).await
}

/// Runs `cyborgy cybo spawn`, which creates a session in which the agent acts as a stored cybo.
pub async fn spawn(args: SpawnArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let SpawnArgs { slug, words, agent, setup } = args;
    let Some(cybo) = app.call(FindCybo { slug: slug.clone() }).await? else {
        return Err(cybos::not_found_error(&slug));
    };
    if let Some(warning) = describe_difference(&cybo, app) {
        ui.warn(warning);
    }
    let engine = match agent {
        Some(engine) => engine,
        None => Engine::for_cybo(Some(&cybo))?,
    };
    let mut overrides = setup.turn.to_overrides(engine, app)?;
    if overrides.model.is_none() {
        overrides.model = Some(cybo_model_or_default(&cybo, engine, ui));
    }
    let prompt = if words.is_empty() { None } else { Some(read_prompt(&words, ui)?) };
    let first_turn = FirstTurn { prompt, cybo: Some(slug), adopted: None };
    let session = setup.create_session(overrides, first_turn, app).await?;
    setup.report_start(&session, app, ui).await
}

/// Runs `cyborgy sessions send`, which queues another turn in an existing session.
pub async fn send(args: SendArgs, app: &AppContext, ui: &Ui) -> Result<Exit> {
    let prompt = read_prompt(&args.words, ui)?;
    let masked_prompt = masked_copy_if_secret(&prompt, app);
    let client = &app.client()?;
    let session = args.session.fetch_session(client).await?;
    let id = &session.id;
    if app.role.is_some() && app.role != session.settings.role {
        return Err(Error::usage("`--role` cannot change the role of an existing session")
            .hint("start a new session with that role, or use `cyborgy roles assign`"));
    }

    // The engine is needed only to interpret `--model`. The session keeps its agent unless
    // `--agent` was given. The mock stands in for an agent that this release does not know.
    let session_engine = session.settings.agent.parse().unwrap_or(Engine::Mock);
    let engine = args.agent.unwrap_or(session_engine);
    let mut overrides = args.turn.to_overrides(engine, app)?;
    overrides.agent = args.agent.map(|agent| agent.name().to_owned());
    engine.check_budget(overrides.budget.or(session.settings.budget))?;

    let request = SendTurn {
        session: id.clone(),
        id: sys::new_id()?.parse()?,
        prompt,
        masked_prompt,
        overrides,
    };
    let turn = client.call_with_retry(request, RETRY_TIMEOUT).await?;
    let has_released_prompts = session.held_turns > 0;
    if has_released_prompts {
        let held_prompts = text::plural(session.held_turns as usize, "held prompt");
        ui.warn(format!(
            "this releases {held_prompts}, to run first; `cyborgy sessions stop {id}` cancels all"
        ));
    }

    let format = args.turn.format;
    if args.turn.wait {
        // The user also needs to see what the released prompts do.
        let until = if has_released_prompts { FollowUntil::Idle } else { FollowUntil::Turn(turn) };
        return follow::follow(id, session.event_count, until, format, client, ui).await;
    }
    ui.status(format!("Sent turn {turn}. Follow it with `cyborgy sessions attach {id}`."));
    warn_if_worker_offline(id, client, ui).await;
    ui.json_if_requested(format, &json!({"id": id, "turn": turn}))?;
    Ok(Exit::SUCCESS)
}

impl NewSessionArgs {
    pub(super) fn to_overrides(&self, engine: Engine, app: &AppContext) -> Result<TurnOverrides> {
        self.turn.to_overrides(engine, app)
    }

    /// Returns whether `--dir` was given.
    pub(super) fn has_folder(&self) -> bool {
        self.turn.dir.is_some()
    }

    /// Returns whether the agent is to work anywhere but in the current folder.
    pub(super) fn moves_work(&self) -> bool {
        self.has_folder() || self.worktree
    }

    pub(super) async fn create_session(
        &self,
        overrides: TurnOverrides,
        first_turn: FirstTurn,
        app: &AppContext,
    ) -> Result<Session> {
        let FirstTurn { prompt, cybo, adopted } = first_turn;
        if prompt.is_none() && self.turn.wait {
            return Err(Error::usage("there is no turn to wait for")
                .hint("give a prompt, or leave out `--wait`"));
        }
        for fallback in &self.fallback {
            fallback.check_budget(overrides.budget)?;
        }
        let client = &app.client()?;
        let role = self.role.clone().or(client.caller.role.clone());
        let folder = app.env.cwd()?.join(self.turn.dir.clone().unwrap_or_default());
        let is_in_project_file =
            |name| Project::find(app, &folder).is_ok_and(|project| project.has_role(name));
        let request = StartSession {
            is_project_role: role.as_ref().is_some_and(is_in_project_file),
            id: sys::new_id()?.parse()?,
            masked_prompt: prompt.as_deref().and_then(|prompt| masked_copy_if_secret(prompt, app)),
            prompt,
            overrides,
            role,
            adopted,
            cybo,
            has_worktree: self.worktree,
            approve: self.approve,
            fallbacks: self.fallback.iter().map(|engine| engine.name().to_owned()).collect(),
            context_limit: self.context_limit,
            parent: app.env.var_string(sys::env::SESSION).and_then(|id| id.parse().ok()),
        };
        client.call_with_retry(request, RETRY_TIMEOUT).await
    }

    /// Says where a new session runs. With `--wait`, follows its turn, and otherwise prints its id.
    pub(super) async fn report_start(
        &self,
        session: &Session,
        app: &AppContext,
        ui: &Ui,
    ) -> Result<Exit> {
        let client = &app.client()?;
        let id = &session.id;
        let settings = &session.settings;
        let worker = show::worker_label(session);
        let worktree_prefix = if settings.has_worktree { "a worktree of " } else { "" };
        ui.status(format!(
            "Session {id}: {} on `{worker}`, in {worktree_prefix}{}",
            settings.agent, settings.folder
        ));
        if self.turn.wait {
            // The new prompt is the last event. Only an adopted conversation comes before it.
            let after_event = if session.turn_count > 1 { session.event_count - 1 } else { 0 };
            let turn = FollowUntil::Turn(session.turn_count);
            return follow::follow(id, after_event, turn, self.turn.format, client, ui).await;
        }
        if session.current_turn.is_none() {
            ui.status(format!("Give it a task with `cyborgy sessions send {id} PROMPT`."));
        } else {
            ui.status(format!("Follow it with `cyborgy sessions attach {id}`."));
        }
        ui.show(self.turn.format, session, |_| ui.line(id))?;
        Ok(Exit::SUCCESS)
    }
}

impl TurnArgs {
    /// Returns the overrides that these options ask for. They include the user's device, folder and
    /// repository, from which the defaults for the worker and the folder are chosen.
    fn to_overrides(&self, engine: Engine, app: &AppContext) -> Result<TurnOverrides> {
        let budget = self.budget.to_budget();
        engine.check_budget(budget)?;
        let device = caller::device_id(&app.dirs)?;
        let cwd = fs::path_to_str(app.env.cwd()?)?.to_owned();
        let device_and_cwd = Some((device.clone(), cwd.clone()));
        Ok(TurnOverrides {
            agent: Some(engine.name().to_owned()),
            model: self.model.as_deref().map(|model| engine.parse_model(model)),
            worker: self.worker.clone(),
            folder: self.dir.clone().map(|path| FolderArg { path, device_and_cwd }),
            budget,
            sandbox: self.sandbox.to_settings()?,
            device: Some(device),
            cwd: Some(cwd),
            repository: app.repository_workspace_id(app.env.cwd()?)?,
        })
    }
}

/// Returns a copy of the prompt with its secrets masked, which is recorded in place of the
/// original. Returns `None` if the prompt holds no secret.
fn masked_copy_if_secret(prompt: &str, app: &AppContext) -> Option<String> {
    let redacted = app.env.secrets().masked(prompt);
    if redacted == prompt { None } else { Some(redacted) }
}

/// Returns the prompt that the command line's words make up. A lone `-` reads it from stdin.
pub(super) fn read_prompt(words: &[String], ui: &Ui) -> Result<String> {
    if words == ["-"] { stdin::read_prompt(ui) } else { Ok(words.join(" ")) }
}

/// Warns if the session's worker is not running. The turn is already stored at this point, so a
/// failure of the check must not fail the command.
async fn warn_if_worker_offline(session_id: &SessionId, client: &BackendClient<'_>, ui: &Ui) {
    // A page that starts after the last event has only the state of the session and its worker.
    let request = ReadEvents { after: u64::MAX, ..ReadEvents::new(session_id.clone()) };
    if let Ok(response) = client.call(request).await
        && let Ok(state) = response.into_page(None)
        && let Some(warning) = follow::worker_offline_warning(&state)
    {
        ui.warn(warning);
    }
}
