//! `samebits serve`.

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use samebits::model::Control;
use samebits::openai::{Server, ServerOptions};

use super::options::{DeviceArgs, EngineArgs, ModelArgs, count};
use super::output::{self, Status};
use super::sampling::note_unapplied;

pub const KEY_VARIABLE: &str = "SAMEBITS_API_KEY";
/// How long a server that is stopping waits for standard error to take a line.
const NOTE_TIME: Duration = Duration::from_secs(1);

/// Serve the OpenAI API, with answers that never depend on load
#[derive(clap::Args)]
pub struct Args {
    /// The model, as --model takes it
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    name: Option<String>,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// A key that clients may send; may be repeated. The variable takes several with spaces between them, and other
    /// users of this machine can't see it, as they can a flag
    #[arg(long, value_name = "KEY", env = KEY_VARIABLE, hide_env_values = true)]
    api_key: Vec<String>,
    /// A name that the Host header may have, beside localhost and IP addresses; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The origin of a web front end that may use the server, like `http://localhost:3000`; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Append every answer's receipt to this file, for `samebits verify`
    #[arg(long, value_name = "FILE")]
    receipts: Option<PathBuf>,
    /// The largest request body, in MiB
    #[arg(long, value_name = "MIB", default_value_t = ServerOptions::default().max_body >> 20, value_parser = count(1024))]
    max_body: usize,
    /// A key's requests get a 503 while this many of its choices are running or waiting
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().max_queue)]
    max_queue: usize,
    /// The memory for all requests' bodies, queued work and unsent replies, in MiB
    #[arg(long, value_name = "MIB", default_value_t = ServerOptions::default().request_memory >> 20, value_parser = count(1 << 20))]
    request_memory: usize,
    /// How long a client may be idle, take over a request, or read nothing of its reply
    #[arg(long, value_name = "SECONDS", default_value_t = ServerOptions::default().client_timeout.as_secs() as usize, value_parser = count(86_400))]
    client_timeout: usize,
    /// Vary the order of sums with the batch on purpose, to see what an audit catches
    #[arg(long)]
    control: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args) -> Result<Status> {
    args.model.model = args.name.take().unwrap_or(args.model.model);
    let Args { host, port, api_key, allow_host, max_body, max_queue, request_memory, client_timeout, control, .. } =
        args;
    // Before the model loads, so that a port in use is reported at once.
    let listener = TcpListener::bind((&*host, port)).with_context(|| format!("can't listen on {host} port {port}"))?;
    ensure!(api_key.iter().all(|key| !key.trim().is_empty()), "the API key must not be empty");
    fit_malloc_to_address_space();
    let checkpoint = args.model.checkpoint()?;
    let mut engine = args.engine.engine(&checkpoint, &args.device)?;
    engine.model_mut().set_control(if control { Control::All } else { Control::Off });
    let (devices, numerics) = (engine.model().device_names(), engine.model().device().numerics());
    let running = format!("{} on {devices}, {numerics} numerics", checkpoint.name());

    let keys = api_key.iter().flat_map(|keys| keys.split_ascii_whitespace()).count();
    let options = ServerOptions {
        api_key: (keys > 0).then(|| api_key.join(" ")),
        allowed_hosts: allow_host,
        allowed_origins: args.allow_origin,
        receipts: args.receipts,
        max_body: max_body << 20,
        max_queue,
        request_memory: request_memory << 20,
        client_timeout: Duration::from_secs(client_timeout as u64),
        speculation: !args.engine.no_speculation,
    };
    let server = Server::new(engine, listener, options)?;
    output::note(format_args!("{running}; system_fingerprint {}", server.fingerprint()));
    note_unapplied(&checkpoint);
    if control {
        output::note("this is the control: its answers depend on load");
    }
    let address = server.address();
    if keys > 1 {
        output::note(format_args!("{keys} API keys, each with its own queue, prefix cache and metrics"));
    }
    if keys == 0 && !address.ip().is_loopback() {
        output::note(format_args!("anyone who can reach this address can use the server; {KEY_VARIABLE} sets a key"));
    }
    let served = server.run(async {
        let first = signal();
        output::note(format_args!("listening on http://{address}/v1"));
        first.await;
        let second = signal();
        note_or_give_up("finishing the requests in flight; a second signal stops at once".into());
        tokio::spawn(async {
            second.await;
            std::process::exit(Status::Interrupted as i32)
        });
    });
    let Err(error) = served else { return Ok(Status::Success) };
    note_or_give_up(format!("error: {}", output::one_line(error)));
    Ok(Status::Error)
}

/// glibc gives each thread an arena of its own, which reserves 64 MiB of address space and keeps what is freed in it
/// from the other threads. Under a tight `ulimit -v` that would leave no room for the budget, so there they share one.
fn fit_malloc_to_address_space() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "the standard library has no way to do it")]
    {
        use std::ffi::c_int;
        const M_ARENA_MAX: c_int = -8;
        const TIGHT: u64 = 8 << 30;
        // SAFETY: this is mallopt's signature in glibc's malloc.h. It takes any two numbers.
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        let limits = std::fs::read_to_string("/proc/self/limits").unwrap_or_default();
        let cap = limits.lines().find_map(|line| line.strip_prefix("Max address space")?.split_whitespace().next());
        if cap.and_then(|bytes| bytes.parse::<u64>().ok()).is_some_and(|bytes| bytes <= TIGHT) {
            mallopt(M_ARENA_MAX, 1);
        }
    }
}

/// The log of refusals may have filled a pipe that nobody reads, which must not keep the server from stopping.
fn note_or_give_up(text: String) {
    let (written, wait) = mpsc::channel::<()>();
    _ = std::thread::Builder::new().spawn(move || {
        output::note(text);
        drop(written);
    });
    _ = wait.recv_timeout(NOTE_TIME);
}

/// The next SIGINT or SIGTERM after this call. One that can't be caught keeps its usual effect.
#[cfg(unix)]
fn signal() -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};
    let [interrupt, terminate] = [SignalKind::interrupt(), SignalKind::terminate()].map(signal);
    async {
        let (Ok(mut interrupt), Ok(mut terminate)) = (interrupt, terminate) else {
            return std::future::pending().await;
        };
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(not(unix))]
async fn signal() {
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending().await
    }
}
