//! Replacing a model's weights in place.

use super::activations::Activations;
use super::program::Program;
use super::split::Share;
use super::stage::Stage;
use super::{Model, load};
use crate::checkpoint::Tensors;
use crate::checkpoint::description::Description;
use crate::ops::Weights;
use crate::{Error, Result};

/// What a stage needs anew because some matrices change their storage, as experts do from MXFP4 to bf16.
struct Repacked {
    /// In the order of the program's matrices.
    matrices: Vec<Option<Weights>>,
    activations: Activations,
}

impl Model {
    /// Takes the tensors that [`Checkpoint::match_weights`](crate::checkpoint::Checkpoint::match_weights) has checked,
    /// and hashes them meanwhile. `folder` is where they are saved.
    pub(crate) fn replace_weights(
        &mut self,
        description: &Description,
        tensors: &Tensors,
        folder: Option<&str>,
    ) -> Result<()> {
        let description = &description.in_profile(self.device().numerics());
        let program = Program::new(description);
        // New memory is taken first, so that a lack of it changes nothing.
        let repack = |stage: &mut Stage| repack(stage, &program, tensors);
        let repacked = self.stages.iter_mut().map(repack).collect::<Result<Vec<_>>>()?;

        self.has_mixed_weights = true;
        let mut digest = None;
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| digest = Some(tensors.digest()));
            self.stages.iter_mut().zip(repacked).try_for_each(|(stage, repacked)| {
                load::refill(&program, tensors, &mut stage.weights, &mut stage.device)?;
                if let Some(Repacked { matrices, activations }) = repacked {
                    let replaced = stage.weights.matrices.0.iter_mut().zip(matrices).filter(|(_, new)| new.is_some());
                    replaced.for_each(|(old, new)| *old = new);
                    stage.adopt(&program, Share::new(description, &program, stage.share.layers.clone()), activations);
                }
                stage.device.synchronize()
            })
        })?;
        self.checkpoint = self.checkpoint.with_replaced_weights(digest.expect("the scope has ended")?, folder);
        (self.program, self.has_mixed_weights) = (program, false);
        Ok(())
    }
}

/// `None` if all its matrices can be refilled.
fn repack(stage: &mut Stage, program: &Program, tensors: &Tensors) -> Result<Option<Repacked>> {
    let Stage { weights, device, activations, share, .. } = stage;
    let changed: Vec<_> = (program.matrices.iter().zip(&weights.matrices.0))
        .map(|(new, old)| old.as_ref().is_some_and(|old| old.storage() != new.storage).then_some(new))
        .collect();
    let bytes = changed.iter().flatten().map(|matrix| matrix.bytes()).sum();
    if bytes == 0 {
        return Ok(None);
    }
    if bytes > load::free_memory(device)? {
        return Err(Error::OutOfMemory { what: "experts that are no longer in MXFP4", bytes });
    }
    let pack = |matrix: Option<_>| matrix.map(|matrix| load::pack_matrix(matrix, tensors, device)).transpose();
    let matrices = changed.into_iter().map(pack).collect::<Result<_>>()?;
    Ok(Some(Repacked {
        matrices,
        activations: Activations::new(device, program, activations.capacity, share.is_last)?,
    }))
}
