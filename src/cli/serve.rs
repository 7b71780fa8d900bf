//! `samebits serve`.

use std::net::TcpListener;
use std::process::ExitCode;

use anyhow::{Context, Result};
use samebits::model::Control;
use samebits::openai::{Server, ServerOptions};

use super::options::{DeviceArgs, EngineArgs, ModelArgs, count, note_unapplied};
use super::output::{self, Status};

pub const KEY_VARIABLE: &str = "SAMEBITS_API_KEY";

/// Serve the OpenAI API, with answers that never depend on load
#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send. Other users of this machine can see a flag, but not the variable
    #[arg(long, value_name = "KEY", env = KEY_VARIABLE, hide_env_values = true)]
    api_key: Option<String>,
    /// A name that the Host header may have, beside localhost and IP addresses; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The largest request body, in MiB
    #[arg(long, value_name = "MIB", default_value_t = ServerOptions::default().max_body >> 20, value_parser = count(1024))]
    max_body: usize,
    /// The most choices that may be running or waiting; further requests get a 503
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().max_queue)]
    max_queue: usize,
    /// Use conventional kernels, whose results depend on the batch, to see what an audit catches
    #[arg(long)]
    control: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { host, port, api_key, allow_host, max_body, max_queue, control, .. } = args;
    // Before the model loads, so that a port in use is reported at once.
    let listener = TcpListener::bind((&*host, port)).with_context(|| format!("can't listen on {host} port {port}"))?;
    let checkpoint = args.model.checkpoint()?;
    let mut engine = args.engine.engine(&checkpoint, &args.device)?;
    engine.model_mut().set_control(if control { Control::All } else { Control::Off });
    let device = engine.model().device();
    let running = format!("{} on {}, {} numerics", checkpoint.name(), device.name(), device.numerics());

    let (is_open, speculation) = (api_key.is_none(), !args.engine.no_speculation);
    let options =
        ServerOptions { api_key, allowed_hosts: allow_host, max_body: max_body << 20, max_queue, speculation };
    let server = Server::new(engine, listener, options)?;
    output::note(format_args!("{running}; system_fingerprint {}", server.fingerprint()));
    note_unapplied(&checkpoint);
    if control {
        output::note("this is the control: its answers depend on load");
    }
    let address = server.address();
    if is_open && !address.ip().is_loopback() {
        output::note(format_args!("anyone who can reach this address can use the server; {KEY_VARIABLE} sets a key"));
    }
    server.run(async {
        let first = signal();
        output::note(format_args!("listening on http://{address}/v1"));
        first.await;
        let second = signal();
        output::note("finishing the requests in flight; a second signal stops at once");
        tokio::spawn(async {
            second.await;
            std::process::exit(Status::Interrupted as i32)
        });
    })?;
    Ok(ExitCode::SUCCESS)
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
