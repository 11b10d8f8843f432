//! The worker's life: it registers, follows its orders, and starts a thread for each turn.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::link::{self, Brief, Duty, Fence, Report};
use super::offers::{self, Stock};
use super::shift::{self, Crew};
use super::{Launcher, Settings};
use crate::backend::{Backoff, Client, Site};
use crate::error::{Error, Kind, Result};
use crate::ops::workers::{
    self, AwaitOrders, Badge, Lineage, News, Order, RegisterWorker, SignOff, Successor,
};
use crate::sys::process::ProcessId;
use crate::sys::{self, env};

/// How long the store has for our last words.
pub const FAREWELL: Duration = Duration::from_secs(3);

/// Serves until it is told otherwise, and answers whether it was fenced. No agent is left when it returns.
pub async fn serve(
    site: &Site,
    settings: Settings,
    brief: Brief,
    report: impl Fn(&Report) -> Result<()>,
) -> Result<bool> {
    let duty = link::obey()?;
    let successor = tokio::select! {
        biased;
        never = pulse(&report) => match never {},
        successor = work(site, settings, brief, &duty, &report) => successor?,
    };
    let Some(Successor { name: active_worker, generation }) = successor else { return Ok(false) };
    let (process, runtime) =
        (ProcessId::current()?, site.env.executable()?.to_string_lossy().into_owned());
    let fence = Fence { process, runtime, fenced_at: Timestamp::now(), active_worker, generation };
    if let Err(error) = Launcher::of(site).and_then(|launcher| fence.write(&launcher.fence())) {
        tracing::warn!("the fence will not outlive the manager: {}", error.message);
    }
    Ok(true)
}

async fn pulse(report: impl Fn(&Report) -> Result<()>) -> Infallible {
    loop {
        let _ = report(&Report::Alive);
        tokio::time::sleep(link::PULSE).await;
    }
}

async fn work(
    site: &Site,
    settings: Settings,
    brief: Brief,
    duty: &watch::Sender<Duty>,
    report: impl Fn(&Report) -> Result<()>,
) -> Result<Option<Successor>> {
    let mut told = duty.subscribe();
    // Whoever has started us may have been an agent. Each session has its own of these.
    let mut site = site.in_folder(settings.place.root.as_ref(), None);
    [env::ROLE, env::AGENT, env::SESSION, env::STALE, env::DATABASE_URL]
        .iter()
        .for_each(|name| site.env.unset(name));
    // Our token stays with the backend: no agent, probe or Git hook is given it.
    site.env.hide(env::TOKEN, site.env.text(env::TOKEN));
    site.env.unset(env::TOKEN);
    // Only an agent whose MCP server opens the store itself needs the key to its credentials.
    if site.backend.remote().is_some() {
        site.env.unset(env::SECRET_KEY);
    }
    let client = site.client()?;
    let registration = RegisterWorker {
        place: settings.place.clone(),
        facts: offers::installed(&site, &brief.release),
        instance: sys::new_id()?,
        lease_seconds: settings.lease.as_secs(),
        lineage: Some(Lineage { manager: brief.manager, generation: brief.after }),
    };
    let badge = tokio::select! {
        registered = register(&client, &registration) => match registered? {
            Ok(badge) => watch::Sender::new(badge),
            Err(successor) => return Ok(Some(successor)),
        },
        _ = told.wait_for(|duty| *duty > Duty::Serve) => return Ok(None),
    };
    report(&Report::Registered { generation: badge.borrow().generation })?;

    let (orders, stock) = (watch::Sender::new(Vec::new()), Arc::new(Stock::of(&site)));
    tokio::spawn(stock.clone().keep_current(registration.facts.clone(), badge.subscribe()));
    let crew = Arc::new(Crew {
        caller: client.caller.clone(),
        site: site.clone(),
        settings,
        stock,
        badge: badge.subscribe(),
        orders: orders.subscribe(),
        duty: duty.subscribe(),
    });
    let mut turns = JoinSet::new();
    let fence = tokio::select! {
        fence = follow_orders(&client, &registration, &badge, &orders) => fence.map(Some),
        // It does not sign off, so that sessions can still be started, for its successor.
        () = dispatch(&crew, &mut turns) => return Ok(None),
        _ = told.wait_for(|duty| *duty == Duty::Stop) => Ok(None),
    };

    duty.send_replace(Duty::Stop);
    let sign_off = SignOff { worker: badge.borrow().clone() };
    let _ = tokio::join!(timeout(FAREWELL, client.call(sign_off)), turns.join_all());
    fence
}

/// What a later login or the server's return can cure is no fault of this runtime, so it waits.
async fn register(
    client: &Client<'_>,
    registration: &RegisterWorker,
) -> Result<Result<Badge, Successor>> {
    let mut backoff = Backoff::default();
    loop {
        match client.call(registration.clone()).await {
            Err(error)
                if matches!(
                    error.kind,
                    Kind::Unavailable | Kind::Unauthenticated | Kind::Forbidden
                ) =>
            {
                wait_out(&error, &mut backoff).await
            }
            Ok(Ok(badge)) => {
                tracing::info!(
                    "registered as `{}`, generation {}",
                    registration.place.name,
                    badge.generation
                );
                return Ok(Ok(badge));
            }
            refused => return refused,
        }
    }
}

/// Only a fence ends this. A refused token does not, as a new login takes effect at once.
async fn follow_orders(
    client: &Client<'_>,
    registration: &RegisterWorker,
    badge: &watch::Sender<Badge>,
    orders: &watch::Sender<Vec<Order>>,
) -> Result<Successor> {
    let mut backoff = Backoff::default();
    loop {
        // After a failure, an answer is wanted at once.
        let known =
            if backoff.has_failed() { String::new() } else { workers::digest(&orders.borrow())? };
        let worker = badge.borrow().clone();
        let heard = match client.call(AwaitOrders { worker, known }).await {
            Ok(News::Orders(latest)) => Ok(_ = orders.send(latest)),
            Ok(News::Fenced(successor)) => return Ok(successor),
            Ok(News::Unknown) => {
                // The store has gone back in time, so no registration in it is newer than ours.
                let lineage = registration
                    .lineage
                    .clone()
                    .map(|lineage| Lineage { generation: None, ..lineage });
                register(client, &RegisterWorker { lineage, ..registration.clone() })
                    .await
                    .map(|new| new.into_iter().for_each(|new| _ = badge.send(new)))
            }
            Err(error) => Err(error),
        };
        match heard {
            Ok(()) if std::mem::take(&mut backoff).has_failed() => {
                tracing::info!("the store is back")
            }
            Ok(()) => {}
            Err(error) => wait_out(&error, &mut backoff).await,
        }
    }
}

async fn wait_out(error: &Error, backoff: &mut Backoff) {
    if !backoff.has_failed() {
        tracing::warn!("{}; trying again until it works", error.message);
    }
    backoff.pause().await;
}

/// Starts each turn that waits, as soon as there is room and its session's last agent is gone.
///
/// It returns when it is to drain and no turn runs. New turns are held back for that, but only for
/// the length of a lease: one that waits for its user all night must not keep the others waiting.
async fn dispatch(crew: &Arc<Crew>, turns: &mut JoinSet<String>) {
    let (mut orders, mut busy, mut tried) = (crew.orders.clone(), BTreeSet::new(), BTreeSet::new());
    let (mut duty, mut held_until) = (crew.duty.clone(), None);
    while held_until.is_none() || !busy.is_empty() {
        let hold = held_until.filter(|until| Instant::now() < *until);
        for Order { session, turn, .. } in
            orders.borrow_and_update().iter().filter(|order| hold.is_none() && !order.is_claimed)
        {
            if busy.len() < crew.settings.max_turns
                && !busy.contains(session)
                && tried.insert((session.clone(), *turn))
            {
                busy.insert(session.clone());
                // A thread of its own: ending an agent blocks, and its guard dies with the thread that started it.
                let (crew, session, turn, runtime) =
                    (crew.clone(), session.clone(), *turn, Handle::current());
                turns.spawn_blocking(move || {
                    runtime.block_on(shift::run(&crew, &session, turn));
                    session
                });
            }
        }
        tokio::select! {
            // Orders that have not caught up with a turn still show it as waiting.
            _ = orders.changed() => tried.clear(),
            _ = duty.wait_for(|duty| *duty == Duty::Drain), if held_until.is_none() => {
                held_until = Some(Instant::now() + crew.settings.lease);
            }
            () = sleep_until(hold.unwrap_or_else(Instant::now)), if hold.is_some() => {}
            Some(Ok(session)) = turns.join_next() => {
                busy.remove(&session);
                crew.stock.has_worked.notify_one();
            }
        }
    }
}
