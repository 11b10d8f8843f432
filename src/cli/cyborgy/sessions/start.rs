//! Sending prompts: `sessions start`, `sessions send` and `cybo spawn`.

use clap::Args;
use serde_json::json;

use super::follow::{self, FollowUntil};
use super::{RETRY_TIMEOUT, SessionIdArgs, show};
use crate::agent::Engine;
use crate::backend::{AppContext, BackendClient};
use crate::cli::ui::{OutputFormat, Ui};
use crate::cli::{Exit, engine_parser, stdin};
use crate::error::{Error, Result};
use crate::model::cybo::ModelChoice;
use crate::model::name::Name;
use crate::model::session::{ApprovalPolicy, TurnTask};
use crate::model::text;
use crate::model::worker::FolderArg;
use crate::ops::cybos::{self, FindCybo};
use crate::ops::sessions::{ReadEvents, SendTurn, StartSession, TurnOverrides};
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
    setup: Setup,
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
    setup: Setup,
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

#[derive(Debug, Args)]
struct Setup {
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
    /// Stream the turn, and exit with its outcome
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn start(
    StartArgs { words, agent, setup }: StartArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let wish = setup.turn.wish(agent, site)?;
    setup.begin(wish, None, Some(prompt(&words, ui)?), site, ui).await
}

pub async fn spawn(
    SpawnArgs { slug, words, agent, setup }: SpawnArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    if words.is_empty() && setup.turn.wait {
        return Err(Error::usage("there is no turn to wait for")
            .hint("give a prompt, or leave out `--wait`"));
    }
    let cybo = site
        .call(FindCybo { slug: slug.clone() })
        .await?
        .ok_or_else(|| cybos::not_found_error(&slug))?;
    let engine = agent.map_or_else(|| Engine::for_cybo(Some(&cybo)), Ok)?;
    let mut wish = setup.turn.wish(engine, site)?;
    wish.model = wish.model.or_else(|| Some(crate::cli::cybo_model_or_default(&cybo, engine, ui)));
    let prompt = (!words.is_empty()).then(|| prompt(&words, ui)).transpose()?;
    setup.begin(wish, Some(slug), prompt, site, ui).await
}

pub async fn send(
    SendArgs { session: which, words, agent, turn: args }: SendArgs,
    site: &AppContext,
    ui: &Ui,
) -> Result<Exit> {
    let prompt = prompt(&words, ui)?;
    let masked_prompt = masked(&prompt, site);
    let task = TurnTask::Prompt(prompt);
    let client = &site.client()?;
    let session = which.fetch_session(client).await?;
    let engine = agent.or(session.settings.agent.parse().ok()).unwrap_or(Engine::Mock);
    let wish = TurnOverrides {
        agent: agent.map(|agent| agent.name().to_owned()),
        ..args.wish(engine, site)?
    };
    let turn = client
        .call_with_retry(
            SendTurn {
                session: session.id.clone(),
                id: sys::new_id()?,
                task,
                masked_prompt,
                overrides: wish,
            },
            RETRY_TIMEOUT,
        )
        .await?;
    if session.held_turns > 0 {
        let held = text::plural(session.held_turns as usize, "held prompt");
        ui.warn(format!(
            "this releases {held}, to run first; `cyborgy sessions stop {}` cancels all",
            session.id
        ));
    }
    if args.wait {
        // The user has to see what the released prompts do, too.
        let until =
            if session.held_turns > 0 { FollowUntil::Idle } else { FollowUntil::Turn(turn) };
        return follow::follow(&session.id, session.event_count, until, args.format, client, ui)
            .await;
    }
    ui.status(format!(
        "Sent turn {turn}. Follow it with `cyborgy sessions attach {}`.",
        session.id
    ));
    warn_if_stranded(&session.id, client, ui).await;
    ui.json_if_requested(args.format, &json!({"id": session.id, "turn": turn}))
        .map(|()| Exit::SUCCESS)
}

impl Setup {
    async fn begin(
        self,
        wish: TurnOverrides,
        cybo: Option<Name>,
        prompt: Option<String>,
        site: &AppContext,
        ui: &Ui,
    ) -> Result<Exit> {
        let client = &site.client()?;
        let start = StartSession {
            id: sys::new_id()?,
            masked_prompt: prompt.as_deref().and_then(|prompt| masked(prompt, site)),
            prompt,
            overrides: wish,
            role: self.role.or(client.caller.role.clone()),
            cybo,
            has_worktree: self.worktree,
            approve: self.approve,
            fallbacks: self.fallback.iter().map(|engine| engine.name().to_owned()).collect(),
            context_limit: self.context_limit,
        };
        let session = client.call_with_retry(start, RETRY_TIMEOUT).await?;
        let (id, plan) = (&session.id, &session.settings);
        let inside = if plan.has_worktree { "a worktree of " } else { "" };
        ui.status(format!(
            "Session {id}: {} on `{}`, in {inside}{}",
            plan.agent,
            show::worker_label(&session),
            plan.folder
        ));
        if self.turn.wait {
            return follow::follow(id, 0, FollowUntil::Turn(1), self.turn.format, client, ui).await;
        }
        ui.status(match session.turn_count {
            0 => format!("Give it a task with `cyborgy sessions send {id} PROMPT`."),
            _ => format!("Follow it with `cyborgy sessions attach {id}`."),
        });
        ui.show(self.turn.format, &session, |_| ui.line(id)).map(|()| Exit::SUCCESS)
    }
}

impl TurnArgs {
    fn wish(&self, engine: Engine, site: &AppContext) -> Result<TurnOverrides> {
        let device = caller::device_id(&site.dirs)?;
        let cwd = fs::path_to_str(site.env.cwd()?)?.to_owned();
        let at = Some((device.clone(), cwd.clone()));
        let model: Option<ModelChoice> =
            self.model.as_deref().map(|model| engine.parse_model(model));
        Ok(TurnOverrides {
            agent: Some(engine.name().to_owned()),
            model,
            worker: self.worker.clone(),
            folder: self.dir.clone().map(|path| FolderArg { path, device_and_cwd: at }),
            device: Some(device),
            cwd: Some(cwd),
            repository: site.repository_workspace_id(site.env.cwd()?)?,
        })
    }
}

/// Returns the prompt as it is to be recorded, if it holds a secret.
fn masked(prompt: &str, site: &AppContext) -> Option<String> {
    Some(site.env.secrets().masked(prompt)).filter(|masked| masked != prompt)
}

fn prompt(words: &[String], ui: &Ui) -> Result<String> {
    if words == ["-"] { stdin::read_prompt(ui) } else { Ok(words.join(" ")) }
}

/// The turn is stored by now, so a failure here is none of the command's.
async fn warn_if_stranded(session: &str, client: &BackendClient<'_>, ui: &Ui) {
    let read = ReadEvents { session: session.to_owned(), after: u64::MAX, ..ReadEvents::default() };
    if let Some(warning) =
        client.call(read).await.ok().as_ref().and_then(follow::worker_offline_warning)
    {
        ui.warn(warning);
    }
}
