//! CUDA graphs for runs of ops that recur.
//!
//! A run is issued plainly the first time, which loads its kernels and grows its working memory. The second time it is
//! captured, and from then on it is one launch.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::batch::BatchLayout;
use super::driver::{Context, Handle};
use super::stream::Stream;
use crate::Result;
use crate::numerics::Order;
use crate::ops::Repeated;

/// Past this many keys the graphs are dropped, which bounds their memory.
const MOST_KEYS: usize = 1024;

/// Everything that a run's launches depend on: the caller's key, and what the caller doesn't know to matter.
type Key = (u64, Order, Vec<BatchLayout>);

#[derive(Default)]
pub struct Graphs {
    /// `None` for a run that has been issued but not captured.
    known: HashMap<Key, Option<Graph>>,
    frees: u64,
    /// The batches that were loaded together last: a step has one for each of its page tables.
    latest_batches: Vec<BatchLayout>,
    /// Whether an op has used one of them, so that the next to be loaded belongs to another step.
    batches_are_used: bool,
    current: Option<OpenRun>,
}

struct OpenRun {
    key: Key,
    capturing: bool,
    /// Whether the key covers all that the run used.
    reusable: bool,
}

impl Graphs {
    pub fn batch_loaded(&mut self, layout: BatchLayout) {
        if std::mem::take(&mut self.batches_are_used) {
            self.latest_batches.clear();
        }
        self.latest_batches.push(layout);
    }

    pub fn batch_used(&mut self, layout: BatchLayout) {
        self.batches_are_used = true;
        if let Some(run) = &mut self.current {
            run.reusable &= run.key.2.contains(&layout);
        }
    }

    pub fn begin(&mut self, key: u64, order: Order, stream: &mut Stream) -> Result<Repeated> {
        self.drop_stale(&stream.context);
        self.batches_are_used = true;
        let key = (key, order, self.latest_batches.clone());
        let capturing = match self.known.get(&key) {
            Some(Some(graph)) => return graph.launch(stream).map(|()| Repeated::Replayed),
            Some(None) => true,
            None => false,
        };
        if capturing {
            // Any stricter mode would make other threads' allocations fail meanwhile.
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the stream is alive.
            stream.context.call(|| unsafe { result::stream::begin_capture(stream.raw.0, mode) })?;
        }
        self.current = Some(OpenRun { key, capturing, reusable: true });
        Ok(if capturing { Repeated::Record } else { Repeated::Issue })
    }

    pub fn end(&mut self, complete: bool, stream: &mut Stream) -> Result<()> {
        let Some(OpenRun { key, capturing, reusable }) = self.current.take() else { return Ok(()) };
        let graph = capturing.then(|| Graph::end_capture(stream)).transpose()?;
        if complete && let Some(graph) = &graph {
            graph.launch(stream)?;
        }
        self.drop_stale(&stream.context);
        if complete && reusable {
            self.known.insert(key, graph);
        }
        Ok(())
    }

    fn drop_stale(&mut self, context: &Context) {
        if self.frees != context.frees() || self.known.len() > MOST_KEYS {
            self.frees = context.frees();
            self.known.clear();
        }
    }
}

struct Graph {
    raw: Handle<sys::CUgraphExec>,
    context: Arc<Context>,
}

impl Graph {
    fn end_capture(stream: &Stream) -> Result<Self> {
        // SAFETY: the stream is being captured, and an executable graph doesn't need the graph that it was made from.
        let raw = stream.context.call(|| unsafe {
            let captured = result::stream::end_capture(stream.raw.0)?;
            let executable = result::graph::instantiate(captured, sys::CUgraphInstantiate_flags_enum(0));
            result::graph::destroy(captured).and(executable)
        })?;
        Ok(Self { raw: Handle(raw), context: stream.context.clone() })
    }

    fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: no buffer has been freed since the capture.
        Ok(self.context.call(|| unsafe { result::graph::launch(self.raw.0, stream.raw.0) })?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours. The driver lets a launch that is under way finish.
        self.context.clean_up(|| unsafe { result::graph::exec_destroy(self.raw.0) });
    }
}
