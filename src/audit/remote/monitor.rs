//! Waiting for a server from blocking code, with progress and a way to stop.

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};

use crate::audit::progress::Progress;
use crate::{Error, Result};

/// A server is given up on when it has failed this many times in a row, retries and all.
pub(crate) const MOST_FAILURES: usize = 5;
/// How often the caller is asked whether to go on.
const POLL: Duration = Duration::from_millis(100);

/// Runs a job on a runtime of its own.
pub(crate) fn block_on<T>(job: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| Error::Request(format!("can't start the client: {error}")))?;
    let result = runtime.block_on(job);
    // A name lookup can't be cancelled, and isn't worth waiting for.
    runtime.shutdown_background();
    result
}

/// Tells the caller of progress while a server is awaited, and learns when to stop.
pub(crate) struct ProgressMonitor<'a> {
    callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
    pub progress: Progress,
    pub is_interrupted: bool,
}

impl<'a> ProgressMonitor<'a> {
    pub fn new(callback: &'a mut dyn FnMut(Progress) -> ControlFlow<()>, total: usize) -> Self {
        Self { callback, progress: Progress { done: 0, total }, is_interrupted: false }
    }

    /// The items that arrive until the end or an interruption. Those that `is_run` count as progress.
    pub async fn gather<T>(&mut self, items: impl Stream<Item = T>, is_run: impl Fn(&T) -> bool) -> Vec<T> {
        let (mut items, mut gathered) = (pin!(items), Vec::new());
        while !self.is_interrupted {
            match tokio::time::timeout(POLL, items.next()).await {
                Ok(None) => break,
                Ok(Some(item)) => {
                    self.progress.done += usize::from(is_run(&item));
                    gathered.push(item);
                }
                Err(_) => {}
            }
            self.is_interrupted = (self.callback)(self.progress).is_break();
        }
        gathered
    }

    /// The result of `job`, unless there is an interruption.
    pub async fn wait<T>(&mut self, job: impl Future<Output = T>) -> Option<T> {
        self.gather(stream::once(job), |_| false).await.pop()
    }

    /// The result of a job without which there is nothing to report.
    pub async fn wait_for_first<T>(&mut self, job: impl Future<Output = Result<T>>) -> Result<T> {
        self.wait(job).await.ok_or_else(|| Error::Request("interrupted before the server's first answer".into()))?
    }
}
