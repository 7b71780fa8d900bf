//! What a trainer asks of a description. It has the model's config and tensors in memory, and no files.

use super::description::Description;
use super::families::Family;
use super::fields::Fields;
use super::{CONFIG, Checkpoint, tensors};
use crate::Result;

impl Description {
    /// The model that the text of a config.json describes.
    pub fn of_config(text: &str) -> Result<Self> {
        let fields = Fields::parse(CONFIG, text)?;
        Family::of(&fields)?.read(&fields)
    }

    /// Its name for one of transformers' tensors; `None` for one that isn't loaded.
    pub fn own_name(&self, name: &str) -> Option<String> {
        tensors::own_name(name, self)
    }
}

impl Checkpoint {
    /// One of transformers' names for a tensor, without the modules that wrap the text model. It is `None` for a tensor
    /// that text doesn't need, such as a vision tower's.
    pub fn own_name(&self, name: &str) -> Option<String> {
        self.description().own_name(name)
    }
}
