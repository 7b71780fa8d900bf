//! An OpenAI-compatible server. One thread runs the engine, and one speaks HTTP.

mod answer;
mod call;
mod error;
mod guard;
mod metrics;
mod routes;
mod worker;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, oneshot};

use self::guard::Guard;
use self::metrics::Metrics;
use self::worker::Order;
use crate::checkpoint::{Checkpoint, digest_of};
use crate::engine::Engine;
use crate::model::Control;
use crate::receipt::{Identity, Settings};
use crate::text::Tokenizer;
use crate::{Error, Result};

const MAX_QUEUE: usize = 1 << 20;
/// Threads that read and tokenize requests. They bound the memory that parsing takes.
const PARSERS: usize = 4;
/// How long a stopping server with nothing left to compute waits for clients that neither send nor read.
const LINGER: Duration = Duration::from_secs(10);

/// Who may use a [`Server`], and how much.
#[derive(Clone)]
pub struct ServerOptions {
    /// The key that every request but `/health` must bear.
    pub api_key: Option<String>,
    /// Names that `Host` may have, beside `localhost` and IP addresses. With none, only a server on a loopback
    /// address checks `Host`.
    pub allowed_hosts: Vec<String>,
    /// The most bytes in a request's body.
    pub max_body: usize,
    /// The most choices that may be running or waiting.
    pub max_queue: usize,
    /// See [`Request::speculation`](crate::engine::Request::speculation).
    pub speculation: bool,
}

impl Default for ServerOptions {
    /// No key, bodies of 4 MiB, and 1,024 choices.
    fn default() -> Self {
        Self { api_key: None, allowed_hosts: Vec::new(), max_body: 4 << 20, max_queue: 1024, speculation: true }
    }
}

/// What the handlers share.
struct Served {
    options: ServerOptions,
    guard: Guard,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    identity: Identity,
    fingerprint: String,
    started: u64,
    /// A permit for each choice that may be running or waiting.
    queue: Arc<Semaphore>,
    metrics: Mutex<Metrics>,
}

/// An engine behind the OpenAI protocol.
///
/// ```
/// use samebits::openai::{Server, ServerOptions};
///
/// let checkpoint = samebits::checkpoint::Checkpoint::open("random:tiny")?;
/// let engine = samebits::engine::Engine::load(&checkpoint, samebits::Device::cpu()?)?;
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let server = Server::new(engine, listener, ServerOptions::default())?;
/// assert!(server.fingerprint().starts_with("fp_"));
/// // It serves until this future ends, which a real one would do on a signal.
/// server.run(async {})?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    engine: Engine,
    listener: TcpListener,
    address: SocketAddr,
    served: Arc<Served>,
}

impl Server {
    /// Checks the options and hashes the model. Connections wait until [`run`](Self::run).
    pub fn new(engine: Engine, listener: TcpListener, options: ServerOptions) -> Result<Self> {
        engine.check_idle()?;
        if !(1..=MAX_QUEUE).contains(&options.max_queue) {
            return Err(Error::Parameter { name: "max_queue", problem: format!("must be from 1 to {MAX_QUEUE}") });
        }
        if options
            .api_key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Error::Parameter {
                name: "the API key",
                problem: "must be printable ASCII, with no spaces, and not empty".into(),
            });
        }
        let (address, identity) = (listener.local_addr().map_err(cant_serve)?, Identity::of(&engine)?);
        let served = Served {
            guard: Guard::new(&options, address.ip()),
            checkpoint: engine.model().checkpoint().clone(),
            tokenizer: engine.tokenizer().clone(),
            fingerprint: fingerprint(&engine, &identity)?,
            identity,
            started: answer::unix_time(),
            queue: Semaphore::new(options.max_queue).into(),
            metrics: Mutex::default(),
            options,
        };
        Ok(Self { engine, listener, address, served: served.into() })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its `system_fingerprint`. Servers with the same one give a request the same bits.
    pub fn fingerprint(&self) -> &str {
        &self.served.fingerprint
    }

    /// Serves until `stop` ends, and then finishes what is in flight. It blocks, and runs `stop` on a Tokio runtime of
    /// its own. If the device fails, the requests in flight get a 500, and that error is returned.
    pub fn run(self, stop: impl Future<Output = ()> + Send) -> Result<()> {
        self.run_until(Box::pin(stop))
    }

    /// Not generic, so that the HTTP server is compiled once and not for each caller.
    fn run_until(self, stop: BoxFuture<()>) -> Result<()> {
        let Self { mut engine, listener, served, .. } = self;
        let (orders, inbox) = mpsc::channel();
        let (engine_alive, engine_gone) = oneshot::channel::<()>();
        let stop = async {
            tokio::select! {
                () = stop => {}
                _ = engine_gone => {}
            }
        };
        std::thread::scope(|scope| {
            let http = std::thread::Builder::new().name("samebits-http".into());
            let http = http.spawn_scoped(scope, || serve(listener, &served, orders, stop)).map_err(cant_serve)?;
            let worked = worker::run(&mut engine, inbox, &served.metrics);
            drop(engine_alive);
            let served = http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            worked.and(served.map_err(cant_serve))
        })
    }
}

/// Beside the model and the numerics, an answer depends on the defaults of its parameters, and on the control.
fn fingerprint(engine: &Engine, identity: &Identity) -> Result<String> {
    let defaults = Settings { seed: Some(0), ..Settings::default() }.resolve(engine.model().checkpoint())?;
    let defaults = serde_json::to_string(&defaults).expect("parameters are plain data");
    let control = match engine.model().control() {
        Control::Off => "",
        _ => "_control",
    };
    Ok(format!("fp_{:.16}{control}", digest_of(&format!("{} {defaults}", identity.fingerprint()))))
}

/// The HTTP thread. It is one thread because the engine wants every core, and a token costs it little.
fn serve(
    listener: TcpListener,
    served: &Arc<Served>,
    orders: mpsc::Sender<Order>,
    stop: impl Future,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(PARSERS).enable_all().build()?;
    runtime.block_on(async {
        listener.set_nonblocking(true)?;
        // Nagle's algorithm would hold a token back until the one before it is acknowledged.
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| _ = socket.set_nodelay(true));
        let (stopping, stopped) = oneshot::channel::<()>();
        let server = axum::serve(listener, routes::router(Arc::clone(served), orders));
        let drain = async {
            stop.await;
            drop(stopping);
            while has_worked_within(LINGER, served).await {}
        };
        tokio::select! {
            biased;
            () = drain => Ok(()),
            result = server.with_graceful_shutdown(async { _ = stopped.await }) => result,
        }
    })
}

async fn has_worked_within(time: Duration, served: &Served) -> bool {
    let before = Metrics::lock(&served.metrics).engine;
    tokio::time::sleep(time).await;
    let after = Metrics::lock(&served.metrics).engine;
    after != before || after.running + after.waiting > 0
}

fn cant_serve(error: io::Error) -> Error {
    Error::Request(format!("can't serve: {error}"))
}
