//! A stock service that never oversells, however many instances of it run.

mod store;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use clap::Parser;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use crate::store::{Order, Refusal, Store};

/// A sale that hangs loses its lock after this long. Its token then keeps it from doing harm.
const MAX_HOLD: Duration = Duration::from_secs(30);

/// Sells one item for each `POST /products/ID/orders`
#[derive(Parser)]
struct Options {
    /// Where to listen; port 0 picks a free one
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Where the stock is: mysql://USER:PASSWORD@HOST/DATABASE
    #[arg(long, env = "SHOP_DATABASE", hide_env_values = true)]
    database: String,
    /// Where the locks are: any turnlock URL, the same for all instances
    #[arg(long, env = "TURNLOCK_URL", hide_env_values = true, required_unless_present = "mutex")]
    locks: Option<String>,
    /// Use a mutex in this process instead: a baseline, and correct for one instance only
    #[arg(long)]
    mutex: bool,
    /// How long a request waits for its lock before it gets 503
    #[arg(long, default_value = "5s")]
    patience: humantime::Duration,
}

enum Locks {
    Turnlock { client: turnlock::Client, patience: Duration },
    Mutexes(Vec<Mutex<()>>),
}

struct Shop {
    locks: Locks,
    store: Store,
}

impl Shop {
    async fn sell(&self, product: u32) -> Result<Order, Refusal> {
        match &self.locks {
            Locks::Turnlock { client, patience } => {
                let request = client.lock(format!("stock/{product}")).timeout(*patience).max_hold(MAX_HOLD);
                let guard = request.await.map_err(Refusal::NoLock)?;
                let stock = self.store.stamp_and_read(product, guard.token()).await?;
                self.store.deduct_fenced(product, stock, guard.token()).await
            }
            Locks::Mutexes(mutexes) => {
                let _guard = mutexes[product as usize % mutexes.len()].lock().await;
                let stock = self.store.read(product).await?;
                self.store.deduct(product, stock).await
            }
        }
    }
}

async fn order(State(shop): State<Arc<Shop>>, Path(product): Path<u32>) -> Response {
    // In a task of its own, so that a customer who hangs up does not cancel a query halfway.
    let refusal = match tokio::spawn(async move { shop.sell(product).await }).await {
        Ok(Ok(order)) => return (StatusCode::CREATED, Json(order)).into_response(),
        Ok(Err(refusal)) => refusal,
        Err(_) => return StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    };
    let (status, error) = match refusal {
        Refusal::NoSuchProduct => (StatusCode::NOT_FOUND, "no such product"),
        Refusal::SoldOut => (StatusCode::CONFLICT, "sold out"),
        Refusal::NoLock(cause) => {
            eprintln!("product {product}: {cause}");
            (StatusCode::SERVICE_UNAVAILABLE, "the lock is unavailable; try again")
        }
        Refusal::StaleToken => {
            eprintln!("product {product}: refused a stale token");
            (StatusCode::SERVICE_UNAVAILABLE, "the lock was lost; try again")
        }
        Refusal::Database(cause) => {
            eprintln!("product {product}: {cause}");
            (StatusCode::INTERNAL_SERVER_ERROR, "the database failed")
        }
    };
    (status, Json(json!({ "error": error }))).into_response()
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let store = Store::open(&options.database).await.context("cannot open the --database")?;
    let locks = match options.locks.filter(|_| !options.mutex) {
        Some(url) => Locks::Turnlock { client: turnlock::connect(url).await?, patience: *options.patience },
        None => Locks::Mutexes((0..1024).map(|_| Mutex::new(())).collect()),
    };
    let app =
        Router::new().route("/products/{id}/orders", post(order)).with_state(Arc::new(Shop { locks, store }));

    // Returning from `main` frees this instance's locks at once. Dying of a signal would take a lease.
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let listener =
        TcpListener::bind(options.listen).await.context("cannot listen at the --listen address")?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}
