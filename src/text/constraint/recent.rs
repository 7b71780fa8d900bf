//! The constraints that were compiled last. A job often has one schema, or one list of tools, on each of its lines, and
//! compiling that takes far longer than reading it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::MAX_BYTES;
use super::grammar::Compiled;

/// The most that are kept. Together they are also no larger than the largest constraint.
const MAX_KEPT: usize = 16;

/// Each form's text, and what it became. The latest to be used is first.
type Kept = VecDeque<(String, Arc<Compiled>)>;

#[derive(Default)]
pub(in crate::text) struct Recent(Mutex<Kept>);

impl Recent {
    pub(super) fn find(&self, text: &str) -> Option<Arc<Compiled>> {
        let mut kept = self.kept();
        let place = kept.iter().position(|(other, _)| other == text)?;
        kept.make_contiguous()[..=place].rotate_right(1);
        Some(Arc::clone(&kept[0].1))
    }

    pub(super) fn add(&self, text: &str, compiled: &Arc<Compiled>) {
        let mut kept = self.kept();
        kept.push_front((text.into(), Arc::clone(compiled)));
        while kept.len() > MAX_KEPT || kept.iter().map(|(text, _)| text.len()).sum::<usize>() > MAX_BYTES {
            kept.pop_back();
        }
    }

    fn kept(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
