//! Timing by the GPU's own events, from a cold cache.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{result, sys};

use super::Cuda;
use super::driver::{Buffer, Context, Handle};
use super::stream::Stream;
use super::view::View;
use crate::Result;
use crate::ops::Reduction;

pub struct Timer {
    /// A row several times the size of L2, then room for its sum.
    eviction: Buffer,
    row: View,
    start: Event,
    stop: Event,
}

impl Timer {
    fn new(context: &Arc<Context>, stream: &mut Stream) -> Result<Self> {
        let cache_bytes = context.gpu.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?;
        let row = View::plain(1, 2 * cache_bytes);
        let eviction = Buffer::new(context, row.bytes() + View::plain(1, 1).bytes(), "timing the GPU")?;
        stream.fill(eviction.address, 0, eviction.bytes)?;
        Ok(Self { row: row.at(eviction.address), eviction, start: Event::new(context)?, stop: Event::new(context)? })
    }
}

impl Cuda {
    /// L2 is evicted by reading, since lines that were written would be written back during the timed work. That also
    /// keeps the GPU busy while the host issues the work, so the events enclose no waiting.
    pub(super) fn start_clock(&mut self) -> Result<()> {
        let timer = self.timer.take().map_or_else(|| Timer::new(&self.context, &mut self.stream), Ok)?;
        let sum = View::plain(1, 1).at(timer.eviction.address.offset(timer.row.bytes()));
        self.reduce_rows(timer.row, Reduction::Sum, sum)?;
        self.timer.insert(timer).start.record(&self.stream)
    }

    pub(super) fn stop_clock(&mut self) -> Result<Option<Duration>> {
        let Some(Timer { start, stop, .. }) = &self.timer else { return Ok(None) };
        stop.record(&self.stream)?;
        self.stream.synchronize()?;
        // SAFETY: both events are ours, and have happened.
        let milliseconds = self.context.call(|| unsafe { result::event::elapsed(start.raw.0, stop.raw.0) })?;
        Ok(Some(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0)))
    }
}

pub struct Event {
    pub raw: Handle<sys::CUevent>,
    context: Arc<Context>,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let raw = Handle(context.call(|| result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT))?);
        Ok(Self { raw, context: context.clone() })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        Ok(self.context.call(|| unsafe { result::event::record(self.raw.0, stream.raw.0) })?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        self.context.clean_up(|| unsafe { result::event::destroy(self.raw.0) });
    }
}
