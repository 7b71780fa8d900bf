//! What each API key has to itself, so that no key can crowd out another or learn of its prompts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, Result};
use super::metrics::TenantMetrics;

/// Threads that parse requests and write large replies. One tenant may use all but one.
pub(super) const HELPER_THREADS: usize = 4;
/// Further threads that compile schemas, so that no other work waits for that. One tenant may use all but one.
pub(super) const COMPILER_THREADS: usize = 4;

/// The clients that use one API key, or all the clients of a server that has none.
pub(super) struct Tenant {
    pub index: usize,
    pub metrics: TenantMetrics,
    max_queue: usize,
    /// Its choices that are running or waiting.
    queued: AtomicUsize,
    threads: Arc<Semaphore>,
    compilers: Arc<Semaphore>,
    large_parse: Arc<Semaphore>,
}

impl Tenant {
    pub fn new(index: usize, max_queue: usize) -> Self {
        let (threads, large_parse) = (Semaphore::new(HELPER_THREADS - 1).into(), Semaphore::new(1).into());
        let compilers = Semaphore::new(COMPILER_THREADS - 1).into();
        Self { index, metrics: TenantMetrics::new(), max_queue, queued: 0.into(), threads, compilers, large_parse }
    }

    /// See [`Request::cache_scope`](crate::engine::Request::cache_scope).
    pub fn cache_scope(&self, salt: Option<&str>) -> [u8; 32] {
        blake3::hash(format!("{} {salt:?}", self.index).as_bytes()).into()
    }

    /// One place in the queue.
    pub fn join_queue(self: &Arc<Self>) -> Result<QueuePlaces> {
        let mut places = QueuePlaces { tenant: Arc::clone(self), count: 0 };
        places.grow_to(1).map(|()| places)
    }

    /// Large bodies are parsed one at a time, so that they wait for each other's memory and leave threads for the rest.
    pub async fn turn_for_large_parse(&self) -> OwnedSemaphorePermit {
        acquire(&self.large_parse).await
    }

    /// Runs work that grows with a request's size, which would hold up every stream if the HTTP thread did it.
    pub async fn off_thread<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        run_holding(acquire(&self.threads).await, work).await
    }

    /// Compiles a schema. `all` has a permit for each of the server's [`COMPILER_THREADS`].
    pub async fn on_compiler_thread(
        &self,
        all: &Arc<Semaphore>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        run_holding((acquire(&self.compilers).await, acquire(all).await), work).await
    }
}

async fn run_holding<T: Send + 'static>(
    permit: impl Send + 'static,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::task::spawn_blocking(move || (work(), permit).0);
    done.await.map_err(|_| ApiError::internal("the request could not be processed"))?
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(semaphore).acquire_owned().await.expect("the semaphore is never closed")
}

/// A request's places in its tenant's queue, one for each choice that hasn't ended. They go back when this is dropped.
pub(super) struct QueuePlaces {
    tenant: Arc<Tenant>,
    count: usize,
}

impl QueuePlaces {
    /// One free place admits all of a request's choices. If each needed its own, a request for many would never get in
    /// among small ones, which take the places one by one as they come free.
    pub fn grow_to(&mut self, count: usize) -> Result<()> {
        let Tenant { queued, max_queue, .. } = &*self.tenant;
        let admit =
            |all: usize| Some(all - self.count).filter(|others| others < max_queue).map(|others| others + count);
        queued.fetch_update(Ordering::AcqRel, Ordering::Acquire, admit).map_err(|_| {
            let message = format!("the queue of {max_queue} choices is full; try again");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "queue_full", message)
        })?;
        self.count = count;
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn release_one(&mut self) {
        self.count -= 1;
        self.tenant.queued.fetch_sub(1, Ordering::AcqRel);
    }
}

impl Drop for QueuePlaces {
    fn drop(&mut self) {
        self.tenant.queued.fetch_sub(self.count, Ordering::AcqRel);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_key_and_salt_has_its_own_cache_scope() {
        let scopes =
            |index| [None, Some("None"), Some("a"), Some("b")].map(|salt| Tenant::new(index, 1).cache_scope(salt));
        assert_eq!(scopes(0), scopes(0));
        assert_eq!([scopes(0), scopes(1)].concat().into_iter().collect::<HashSet<_>>().len(), 8);
    }
}
