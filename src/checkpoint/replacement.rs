//! Weights that take the place of a checkpoint's: which tensors they are, and how they are saved.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;

use safetensors::tensor::TensorView;

use super::description::{Description, Layout};
use super::tensors::{Entry, NumberType, SINGLE, Tensors};
use super::{CONFIG, Checkpoint, GENERATION_CONFIG, Replaced, TOKENIZER_FILES, matching};
use crate::numerics::digest::Digest;
use crate::ops::Elements;
use crate::ops::array::Dtype;
use crate::replace::create_folder;
use crate::{Error, Result};

/// One of the tensors that [`Engine::load_weights`](crate::engine::Engine::load_weights) wants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredTensor {
    /// Its name in a checkpoint, without any module that wraps the text model.
    pub name: String,
    /// Its shape there.
    pub shape: Vec<usize>,
    /// Its type there.
    pub dtype: Dtype,
}

/// New numbers for a [`StoredTensor`].
#[derive(Clone, Copy, Debug)]
pub struct HostTensor<'a> {
    /// The stored tensor's name.
    pub name: &'a str,
    /// Its shape.
    pub shape: &'a [usize],
    /// The numbers in its type, row by row.
    pub elements: Elements<'a>,
}

impl Checkpoint {
    /// The tensors that transformers would save of this model, in the types of its files. A tied matrix is there once,
    /// and experts in MXFP4 are there as bf16. A GGUF is refused.
    pub fn stored_tensors(&self) -> Result<Vec<StoredTensor>> {
        let (description, tensors) = self.as_saved()?;
        let stored = |(name, shape): (String, _)| {
            let dtype = match tensors.entry(&name).dtype {
                NumberType::Plain(safetensors::Dtype::BF16) => Dtype::Bf16,
                NumberType::Plain(safetensors::Dtype::F16) => Dtype::F16,
                _ => Dtype::F32,
            };
            StoredTensor { name, shape, dtype }
        };
        Ok(description.tensors().into_iter().map(stored).collect())
    }

    /// The model with its [stored tensors](Self::stored_tensors). Their numbers are the files', even after a replacement.
    pub(crate) fn as_saved(&self) -> Result<(Description, Tensors<'static>)> {
        if self.gguf().is_some() || self.is_quantised() {
            return Err(Error::Request(format!(
                "{} is a GGUF or has a GGUF's blocks, whose weights can't be replaced; load the model's safetensors",
                self.name()
            )));
        }
        self.check_overrides()?;
        let (settled, tensors) = self.files.weights()?;
        as_saved(self.description(), settled, tensors)
    }

    /// Checks that `given` are exactly the stored tensors, and returns them with their description.
    pub(crate) fn match_weights<'a>(&self, given: &[HostTensor<'a>]) -> Result<(Description, Tensors<'a>)> {
        let (description, stored) = self.as_saved()?;
        let misfit = |name: &str, problem: &str| Error::Shape {
            op: "load_weights",
            problem: format!("the weight {name:?} {problem}"),
        };
        let mut entries = BTreeMap::new();
        for &HostTensor { name, shape, elements } in given {
            let (dtype, wanted) = stored.type_and_shape(name).ok_or_else(|| misfit(name, "is not in the model"))?;
            let entry = Entry::lent(shape, elements).ok_or_else(|| misfit(name, "is not of floats"))?;
            let problem = if shape != wanted {
                format!("has the shape {shape:?}, but the model's has {wanted:?}")
            } else if entry.dtype != dtype {
                format!("has the type {}, but the model's has {dtype}", entry.dtype)
            } else if elements.len() != shape.iter().product::<usize>() {
                format!("has {} numbers for the shape {shape:?}", elements.len())
            } else if entries.insert(name.to_owned(), entry).is_some() {
                "is given twice".into()
            } else {
                continue;
            };
            return Err(misfit(name, &problem));
        }
        match stored.stored_names().find(|&name| !entries.contains_key(name)) {
            Some(name) => Err(misfit(name, "is missing")),
            None => Ok((description, Tensors::new(entries))),
        }
    }

    /// The checkpoint of a model whose weights now have this hash, and may have been saved in `folder`.
    pub(crate) fn with_replaced_weights(&self, digest: Digest, folder: Option<&str>) -> Self {
        Self { replaced: Some(Replaced { digest, folder: folder.map(String::from) }), ..self.clone() }
    }

    /// Makes `folder` a model with these tensors and copies of the other files, if `check` accepts that model.
    pub(crate) fn save(&self, folder: &str, tensors: &Tensors, check: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let saved = create_folder(Path::new(folder), |draft| {
            for file in [CONFIG, GENERATION_CONFIG].into_iter().chain(TOKENIZER_FILES) {
                if let Some(bytes) = self.files.source_of(file).bytes_if_known(file)? {
                    let path = draft.join(file);
                    path.parent().map(fs::create_dir_all).transpose()?;
                    fs::write(&path, bytes)?;
                    File::open(path)?.sync_all()?;
                }
            }
            let path = draft.join(SINGLE);
            write_tensors(tensors, &path)?;
            // The library makes its file private.
            fs::set_permissions(&path, fs::metadata(draft.join(CONFIG))?.permissions())?;
            File::open(path)?.sync_all()?;
            Ok(check(&Self::open(&draft.to_string_lossy())?)?)
        });
        saved.map_err(|error| Error::Model(format!("can't save the model in {folder}: {error}")))
    }
}

/// The tensors that transformers would save after loading `tensors`, and their description. `configured` is the model as
/// config.json has it, and `settled` as `tensors` do.
pub(super) fn as_saved(
    configured: &Description,
    settled: &Description,
    tensors: &Tensors<'static>,
) -> Result<(Description, Tensors<'static>)> {
    let entry = |(name, _): (String, _)| (name.clone(), tensors.entry(&name).clone());
    let mut entries: BTreeMap<_, _> = settled.tensors().into_iter().map(entry).collect();
    let mut take = |name: String| entries.remove(&name).expect("the description names it");
    let mut changed = vec![(configured.embedding.parts[0].weight(), take(settled.embedding.parts[0].weight()))];
    for matrix in settled.clone().matrices_mut().filter(|matrix| matrix.layout == Layout::Mxfp4Experts) {
        let part = &matrix.parts[0];
        changed.push((part.module.clone(), Entry::expanded(take(matrix.weight_of(part)), take(part.scales()))));
    }
    entries.extend(changed);
    let saved = Tensors::new(entries);
    Ok((matching::settle(Description { tied: settled.tied, ..configured.clone() }, &saved)?, saved))
}

fn write_tensors(tensors: &Tensors, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let views = tensors.stored_names().map(|name| tensors.view(name)).collect::<Result<Vec<_>>>()?;
    let mut listed = Vec::new();
    for (name, view) in tensors.stored_names().zip(&views) {
        let Entry { dtype: NumberType::Plain(dtype), shape, .. } = tensors.entry(name) else {
            unreachable!("new weights are floats")
        };
        listed.push((name, TensorView::new(*dtype, shape.clone(), view.bytes())?));
    }
    Ok(safetensors::serialize_to_file(listed, Some(HashMap::from([("format".into(), "pt".into())])), path)?)
}
