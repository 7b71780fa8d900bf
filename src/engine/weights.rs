//! Giving an engine new weights, as a trainer does after each update.

use std::path::Path;

use super::Engine;
use crate::checkpoint::{Checkpoint, HostTensor};
use crate::text::Tokenizer;
use crate::{Error, Result};

impl Engine {
    /// Replaces the weights in place, and forgets every cached prefix. The engine must be idle.
    ///
    /// `tensors` must be exactly [`Checkpoint::stored_tensors`], in any order, or else nothing changes. No copy of them
    /// is kept. Receipts then have the hash of a checkpoint of these tensors. `save` makes that checkpoint, in a folder
    /// that is new or empty.
    ///
    /// If a device fails partway, every step fails until another call succeeds.
    ///
    /// ```
    /// use samebits::checkpoint::{Checkpoint, HostTensor};
    /// use samebits::{bf16, engine::Engine, ops::Elements};
    ///
    /// let checkpoint = Checkpoint::open("random:tiny")?;
    /// let mut engine = Engine::load(&checkpoint, samebits::Device::cpu()?)?;
    /// let (stored, ones) = (checkpoint.stored_tensors()?, vec![bf16::ONE; checkpoint.parameters()]);
    /// let tensors = stored.iter().map(|tensor| {
    ///     let elements = Elements::Bf16(&ones[..tensor.shape.iter().product()]);
    ///     HostTensor { name: &tensor.name, shape: &tensor.shape, elements }
    /// });
    /// engine.load_weights(&tensors.collect::<Vec<_>>(), None)?;
    /// assert_ne!(engine.model().checkpoint().weights_digest()?, checkpoint.weights_digest()?);
    /// # Ok::<(), samebits::Error>(())
    /// ```
    pub fn load_weights(&mut self, tensors: &[HostTensor], save: Option<&Path>) -> Result<()> {
        self.check_idle()?;
        let (description, tensors) = self.model.checkpoint().match_weights(tensors)?;
        let no_name = || Error::Parameter { name: "save", problem: "must be a path in UTF-8".into() };
        let folder = save.map(|path| path.to_str().ok_or_else(no_name)).transpose()?;
        if let Some(folder) = folder {
            self.model.checkpoint().save(folder, &tensors, |saved| self.check_saved(saved))?;
        }
        self.clear_prefix_cache();
        self.model_mut().replace_weights(&description, &tensors, folder)?;
        self.weight_updates += 1;
        Ok(())
    }

    /// Refuses a folder that wouldn't verify this engine's receipts.
    fn check_saved(&self, saved: &Checkpoint) -> Result<()> {
        saved.refuse_overrides()?;
        let identify = |checkpoint: &Checkpoint, tokenizer: &Tokenizer| {
            (
                checkpoint.config_digest(),
                tokenizer.digest(),
                tokenizer.template_digest(),
                tokenizer.end_tokens().to_vec(),
            )
        };
        if identify(saved, &Tokenizer::load(saved)?) != identify(self.model.checkpoint(), &self.tokenizer) {
            return Err(Error::Model("its config, tokenizer or chat template has changed since it was loaded".into()));
        }
        Ok(())
    }
}
