//! The worker's life: it registers, follows its orders, and starts a thread for each turn.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Settings;
use super::offers::{self, Stock};
use super::turn::{self, Crew};
use crate::backend::{Backoff, Client, Site};
use crate::error::{Error, Kind, Result};
use crate::ops::workers::{self, AwaitOrders, Badge, News, Order, RegisterWorker, SignOff};
use crate::sys::{self, env, signals};

/// How long the store has for our last words.
pub const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Stopped,
    /// By this registration of the same identity.
    Fenced {
        name: String,
        generation: u64,
    },
}

/// Serves until a signal or a fence. No agent is left when it returns.
pub async fn serve(
    site: &Site,
    settings: Settings,
    on_registered: impl FnOnce(u64) -> Result<()>,
) -> Result<Ending> {
    let stop = watch::Sender::new(false);
    let (signalled, mut stopping) = (stop.clone(), stop.subscribe());
    signals::catch(&[SIGHUP, SIGINT, SIGTERM], move |_| _ = signalled.send(true))?;

    // Whoever has started us may have been an agent. Each session has its own of these.
    let mut site = site.in_folder(settings.place.root.as_ref(), None);
    [env::ROLE, env::AGENT, env::SESSION, env::STALE, env::DATABASE_URL]
        .iter()
        .for_each(|name| site.env.unset(name));
    let client = site.client()?;
    let registration = RegisterWorker {
        place: settings.place.clone(),
        facts: offers::installed(&site),
        instance: sys::new_id()?,
        lease_seconds: settings.lease.as_secs(),
    };
    let badge = tokio::select! {
        badge = register(&client, &registration) => watch::Sender::new(badge?),
        _ = stopping.changed() => return Ok(Ending::Stopped),
    };
    on_registered(badge.borrow().generation)?;

    let (orders, stock) = (watch::Sender::new(Vec::new()), Arc::new(Stock::of(&site)));
    tokio::spawn(stock.clone().keep_current(badge.subscribe()));
    let crew = Arc::new(Crew {
        caller: client.caller.clone(),
        site: site.clone(),
        settings,
        stock,
        badge: badge.subscribe(),
        orders: orders.subscribe(),
        stopping: stop.subscribe(),
    });
    let mut turns = JoinSet::new();
    let ending = tokio::select! {
        fence = follow_orders(&client, &registration, &badge, &orders) => fence,
        never = dispatch(&crew, &mut turns) => match never {},
        _ = stopping.changed() => Ok(Ending::Stopped),
    };

    stop.send_replace(true);
    let sign_off = SignOff { worker: badge.borrow().clone() };
    let _ = tokio::join!(timeout(FAREWELL, client.call(sign_off)), turns.join_all());
    ending
}

async fn register(client: &Client<'_>, registration: &RegisterWorker) -> Result<Badge> {
    let mut backoff = Backoff::default();
    loop {
        match client.call(registration.clone()).await {
            Err(error) if error.kind == Kind::Unavailable => wait_out(&error, &mut backoff).await,
            registered => {
                return registered.inspect(|badge| {
                    tracing::info!(
                        "registered as `{}`, generation {}",
                        registration.place.name,
                        badge.generation
                    );
                });
            }
        }
    }
}

/// Only a fence ends this. A refused token does not, as a new login takes effect at once.
async fn follow_orders(
    client: &Client<'_>,
    registration: &RegisterWorker,
    badge: &watch::Sender<Badge>,
    orders: &watch::Sender<Vec<Order>>,
) -> Result<Ending> {
    let mut backoff = Backoff::default();
    loop {
        // After a failure, an answer is wanted at once.
        let known =
            if backoff.has_failed() { String::new() } else { workers::digest(&orders.borrow())? };
        let worker = badge.borrow().clone();
        let heard = match client.call(AwaitOrders { worker, known }).await {
            Ok(News::Orders(latest)) => Ok(_ = orders.send(latest)),
            Ok(News::Fenced { name, generation }) => {
                return Ok(Ending::Fenced { name, generation });
            }
            Ok(News::Unknown) => {
                register(client, registration).await.map(|new| _ = badge.send(new))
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
async fn dispatch(crew: &Arc<Crew>, turns: &mut JoinSet<String>) -> std::convert::Infallible {
    let (mut orders, mut busy, mut tried) = (crew.orders.clone(), BTreeSet::new(), BTreeSet::new());
    loop {
        for Order { session, turn, .. } in
            orders.borrow_and_update().iter().filter(|order| !order.is_claimed)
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
                    runtime.block_on(turn::run(&crew, &session, turn));
                    session
                });
            }
        }
        tokio::select! {
            // Orders that have not caught up with a turn still show it as waiting.
            _ = orders.changed() => tried.clear(),
            Some(Ok(session)) = turns.join_next() => {
                busy.remove(&session);
                crew.stock.has_worked.notify_one();
            }
        }
    }
}
