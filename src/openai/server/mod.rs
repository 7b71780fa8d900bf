//! An OpenAI-compatible server. One thread runs the engine, and one speaks HTTP.
//!
//! A request comes through `connections`, `guard` and `upload` to `routes`. `completions` has `call` parse it and the
//! `worker` compute it, and `reply` or `responses` writes the answer. All that it holds on the way is charged to the
//! `budget`.

mod budget;
mod call;
mod choice;
mod completions;
mod connections;
mod cors;
mod error;
mod fairness;
mod footprint;
mod guard;
mod log;
mod metrics;
mod output;
mod prompts;
mod receipts;
mod reply;
mod responses;
mod routes;
mod tenant;
mod tokens;
mod upload;
mod wire;
mod worker;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::BoxFuture;
use socket2::SockRef;
use tokio::sync::{Semaphore, oneshot};

use self::budget::Budget;
use self::guard::Guard;
use self::log::Log;
use self::metrics::CacheMetrics;
use self::receipts::ReceiptFile;
use self::routes::App;
use self::tenant::{COMPILER_THREADS, HELPER_THREADS, Tenant};
use crate::checkpoint::{Checkpoint, digest_of};
use crate::engine::Engine;
use crate::model::Control;
use crate::receipt::{Identity, Settings};
use crate::text::Tokenizer;
use crate::{Error, Result};

const MAX_QUEUE: usize = 1 << 20;
const MAX_CLIENT_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
/// Connections that the system holds until they are accepted. Past that, a client waits a second to try again.
const BACKLOG: i32 = 1024;

/// Who may use a [`Server`], and how much.
#[derive(Clone)]
pub struct ServerOptions {
    /// The key that every request but `/health` must bear, or several keys with white space between them. Each key has
    /// its own queue, prefix cache and metrics, and an equal share of the batch.
    pub api_key: Option<String>,
    /// Names that `Host` may have, beside `localhost` and IP addresses. With none, only a server on a loopback
    /// address checks `Host`.
    pub allowed_hosts: Vec<String>,
    /// The origins, such as `http://localhost:3000`, whose web pages may use the server.
    pub allowed_origins: Vec<String>,
    /// A file that each answer's receipt is appended to, before the answer ends.
    pub receipts: Option<PathBuf>,
    /// The most bytes in a request's body.
    pub max_body: usize,
    /// A key's requests are refused while this many of its choices are running or waiting.
    pub max_queue: usize,
    /// The most bytes that all requests may hold together: their bodies, parsing, queued work and unsent replies.
    pub request_memory: usize,
    /// How long a client may take to send its headers, to send its body, or to read any of its reply. A connection
    /// that is idle for this long is closed.
    pub client_timeout: Duration,
    /// See [`Request::speculation`](crate::engine::Request::speculation).
    pub speculation: bool,
}

impl Default for ServerOptions {
    /// No key, bodies of 4 MiB, 1,024 choices, 192 MiB for requests, and 60 s for clients.
    fn default() -> Self {
        Self {
            api_key: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            receipts: None,
            max_body: 4 << 20,
            max_queue: 1024,
            request_memory: 192 << 20,
            client_timeout: Duration::from_secs(60),
            speculation: true,
        }
    }
}

impl ServerOptions {
    fn validate(&self) -> Result<()> {
        let (name, problem) = if !(1..=MAX_QUEUE).contains(&self.max_queue) {
            ("max_queue", format!("must be from 1 to {MAX_QUEUE}"))
        } else if self.request_memory < 1 << 20 {
            ("request_memory", "must be at least 1 MiB".into())
        } else if self.client_timeout.is_zero() || self.client_timeout > MAX_CLIENT_TIMEOUT {
            ("client_timeout", "must be more than 0, and at most a day".into())
        } else {
            return Ok(());
        };
        Err(Error::Parameter { name, problem })
    }
}

/// What the server's threads share.
struct Shared {
    options: ServerOptions,
    guard: Guard,
    tenants: Vec<Arc<Tenant>>,
    budget: Arc<Budget>,
    compilers: Arc<Semaphore>,
    receipts: Option<ReceiptFile>,
    log: Log,
    cache_metrics: CacheMetrics,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    identity: Identity,
    fingerprint: String,
    /// The settings of generation_config.json that can't be applied.
    unapplied_settings: Vec<&'static str>,
    started: u64,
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
    shared: Arc<Shared>,
}

impl Server {
    /// Checks the options and hashes the model. Connections wait until [`run`](Self::run).
    pub fn new(engine: Engine, listener: TcpListener, options: ServerOptions) -> Result<Self> {
        engine.check_idle()?;
        options.validate()?;
        let address = listener.local_addr().map_err(cant_serve)?;
        let (guard, identity) = (Guard::new(&options, address.ip())?, Identity::of(&engine)?);
        let (checkpoint, cache_metrics) = (engine.model().checkpoint().clone(), CacheMetrics::default());
        if guard.tenants() > 1 {
            cache_metrics.partition();
        }
        let shared = Shared {
            tenants: (0..guard.tenants()).map(|index| Tenant::new(index, options.max_queue).into()).collect(),
            guard,
            budget: Budget::new(options.request_memory).into(),
            compilers: Semaphore::new(COMPILER_THREADS).into(),
            receipts: options.receipts.as_deref().map(ReceiptFile::open).transpose()?,
            log: Log::start().map_err(cant_serve)?,
            cache_metrics,
            tokenizer: engine.tokenizer().without_recent_constraints(),
            fingerprint: fingerprint(&engine, &identity)?,
            identity,
            unapplied_settings: Settings::unsupported(&checkpoint),
            checkpoint,
            started: reply::unix_time(),
            options,
        };
        Ok(Self { engine, listener, address, shared: shared.into() })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its `system_fingerprint`. Servers with the same one give a request the same bits.
    pub fn fingerprint(&self) -> &str {
        &self.shared.fingerprint
    }

    /// Serves until `stop` ends, and then finishes what is in flight. It blocks, and runs `stop` on a Tokio runtime of
    /// its own. Refusals are logged to standard error.
    ///
    /// If the device fails, the requests in flight get a 500, and that error is returned. It is also an error if a
    /// reply in flight has to be cut off, because its client doesn't read it.
    pub fn run(self, stop: impl Future<Output = ()> + Send) -> Result<()> {
        self.run_until(Box::pin(stop))
    }

    /// Not generic, so that the HTTP server is compiled once and not for each caller.
    fn run_until(self, stop: BoxFuture<()>) -> Result<()> {
        let Self { mut engine, listener, shared, .. } = self;
        let (submissions, inbox) = mpsc::channel();
        let app = App { shared: Arc::clone(&shared), engine: submissions };
        let (engine_alive, engine_gone) = oneshot::channel::<()>();
        let stop = async {
            tokio::select! {
                () = stop => {}
                _ = engine_gone => {}
            }
        };
        std::thread::scope(|scope| {
            let http = std::thread::Builder::new().name("samebits-http".into());
            let http = http.spawn_scoped(scope, || serve(listener, app, stop)).map_err(cant_serve)?;
            let worked = worker::run(&mut engine, inbox, &shared);
            drop(engine_alive);
            let served = http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            shared.log.flush();
            match worked.and(served.map_err(cant_serve))? {
                0 => Ok(()),
                count => Err(Error::Request(format!("stopped with {count} of the replies in flight cut off, unread"))),
            }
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
/// Returns how many replies were cut off after `stop`.
fn serve(listener: TcpListener, app: App, stop: impl Future) -> io::Result<usize> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.max_blocking_threads(HELPER_THREADS + COMPILER_THREADS).enable_all().build()?.block_on(async {
        SockRef::from(&listener).listen(BACKLOG)?;
        listener.set_nonblocking(true)?;
        let (listener, shared) = (tokio::net::TcpListener::from_std(listener)?, Arc::clone(&app.shared));
        Ok(connections::serve(listener, routes::router(app), &shared, stop).await)
    })
}

fn cant_serve(error: io::Error) -> Error {
    Error::Request(format!("can't serve: {error}"))
}
