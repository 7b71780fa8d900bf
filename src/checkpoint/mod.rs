//! A model's files, from a folder, a GGUF, the Hugging Face Hub or a seed.

mod adapter;
mod config;
pub(crate) mod description;
mod families;
mod fields;
mod files;
mod for_trainer;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod matching;
mod overrides;
mod random;
mod replacement;
pub(crate) mod rope;
mod source;
mod tensors;

use std::sync::Arc;

pub use config::Config;
pub(crate) use fields::Fields;
pub(crate) use gguf::Gguf;
pub use random::RANDOM_MODELS;
pub(crate) use random::byte_alphabet;
pub use replacement::{HostTensor, StoredTensor};
pub(crate) use tensors::Tensors;

use self::adapter::ADAPTER_CONFIG;
use self::description::Description;
use self::files::{Adaptation, Files};
use self::source::Source;
use crate::numerics::digest::Digest;
use crate::{Error, Numerics, Result};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
/// Every file that a tokenizer reads, besides config.json.
const TOKENIZER_FILES: [&str; 6] =
    [TOKENIZER, TOKENIZER_SETTINGS, SPECIAL_TOKENS_MAP, ADDED_TOKENS, TEMPLATE, TOOL_USE_TEMPLATE];

/// The model that commands use unless told otherwise.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// The commit of [`DEFAULT_MODEL`] that is used unless another is asked for, so that its digests stay the same.
pub const DEFAULT_REVISION: &str = "12fd25f77366fa6b3b4b768ec3050bf629380bac";

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The file's name in the model.
    pub file: &'a str,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// A listener to downloads.
pub type OnDownload = Arc<dyn Fn(Download) + Send + Sync>;

/// How to open a model from the hub.
#[derive(Clone, Default)]
pub struct OpenOptions {
    /// A branch, tag or commit; by default `main`, or [`DEFAULT_REVISION`] for the default model.
    pub revision: Option<String>,
    /// Told how each download is going.
    pub on_download: Option<OnDownload>,
}

/// A model's files. Opening one reads only its configuration; the rest is fetched when it is needed. Clones share it.
///
/// ```
/// let checkpoint = samebits::checkpoint::Checkpoint::open("random:qwen3-0.6b")?;
/// assert_eq!(checkpoint.config().layers, 28);
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    files: Arc<Files>,
    /// The model that an adapter lies beside, without it.
    unadapted: Option<Arc<Files>>,
    ignores_overrides: bool,
    replaced: Option<Replaced>,
}

/// All that is kept of weights that have taken the place of the files'.
#[derive(Clone)]
struct Replaced {
    digest: Digest,
    /// Where they were saved.
    folder: Option<String>,
}

impl Checkpoint {
    /// Opens a folder, a GGUF, a model of the hub as `OWNER/REPO`, one of its GGUFs as `OWNER/REPO:TAG`, or one of [`RANDOM_MODELS`].
    /// A LoRA adapter opens as its base with the adapter merged in.
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, &OpenOptions::default())
    }

    /// [`open`](Self::open), with a revision or a listener.
    pub fn open_with(name: &str, options: &OpenOptions) -> Result<Self> {
        let (source, file) = Source::open(name, options)?;
        let source = Arc::new(source);
        let own = |adaptation| Files::open(name, Arc::clone(&source), file.as_deref(), adaptation);
        // Receipts of version 1 need the model's own files even beside an adapter that is broken, so its error waits.
        let beside = |refusal| source.path(CONFIG).ok().flatten().and_then(|_| own(Adaptation::Refused(refusal)).ok());
        let adapter = if file.is_some() { Ok(None) } else { source.text_if_known(ADAPTER_CONFIG) };
        let (files, unadapted) = match adapter {
            Ok(None) => (own(Adaptation::None)?, None),
            Err(error) => (own(Adaptation::Unknown(error))?, None),
            Ok(Some(config)) => match Files::of_adapter(name, &source, &config, options) {
                Ok(files) => (files, beside(Error::Model(format!("{name} has an adapter, but was loaded without it")))),
                Err(error) => (beside(error.clone()).ok_or(error)?, None),
            },
        };
        Ok(Self { files: files.into(), unadapted: unadapted.map(Arc::new), ignores_overrides: false, replaced: None })
    }

    /// Fails if transformers would run another model than this, as it does when an adapter can't be applied or is passed
    /// over. Loading a model starts with this check.
    pub fn refuse_overrides(&self) -> Result<()> {
        let Files { source, family, fields, adaptation, gguf: None, .. } = &*self.files else { return Ok(()) };
        match adaptation {
            // New weights replace whatever an adapter would have changed.
            _ if self.replaced.is_some() => {}
            Adaptation::None | Adaptation::Applied(_) => {}
            Adaptation::Refused(error) => return Err(error.clone()),
            // If the weights can't be had either, as offline, they are what the user needs to hear about.
            Adaptation::Unknown(error) => return Err(tensors::weights_file(source).err().unwrap_or(error.clone())),
        }
        overrides::refuse_fields(fields, family, source)
    }

    /// The same files as they were for receipts of version 1: without an adapter that lies beside the weights, and to be
    /// loaded without [that check](Self::refuse_overrides).
    pub fn ignoring_overrides(self) -> Self {
        Self { files: self.unadapted.unwrap_or(self.files), unadapted: None, ignores_overrides: true, ..self }
    }

    /// That check, unless it is to be left out.
    pub(crate) fn check_overrides(&self) -> Result<()> {
        if self.ignores_overrides { Ok(()) } else { self.refuse_overrides() }
    }

    pub(crate) fn ignores_overrides(&self) -> bool {
        self.ignores_overrides
    }

    /// Random weights for any description.
    #[cfg(test)]
    pub(crate) fn random(description: Description) -> Self {
        let mut checkpoint = Self::open("random:tiny").expect("it is built in");
        let files = Arc::get_mut(&mut checkpoint.files).expect("it has no clone");
        (files.config, files.description) = (Config::of(&description), description);
        checkpoint
    }

    /// The name that it was opened by, or the folder that its new weights were saved in.
    pub fn name(&self) -> &str {
        self.saved_in().unwrap_or(&self.files.name)
    }

    /// The commit, for a model from the hub that has that commit's weights. An adapter's is its own, never its base's.
    pub fn revision(&self) -> Option<&str> {
        let is_unchanged = |new: &Replaced| self.files.weights_digest.get() == Some(&Ok(new.digest));
        let source = self.files.adapter().map_or(&self.files.source, |adapter| &adapter.source);
        source.revision().filter(|_| self.saved_in().is_none() && self.replaced.as_ref().is_none_or(is_unchanged))
    }

    fn saved_in(&self) -> Option<&str> {
        self.replaced.as_ref()?.folder.as_deref()
    }

    /// The decoder's sizes.
    pub fn config(&self) -> &Config {
        &self.files.config
    }

    /// The `model_type` of config.json, by which transformers also picks a tokenizer.
    pub fn model_type(&self) -> &str {
        self.files.family.model_type
    }

    /// The end tokens that the configs name. [`Tokenizer::end_tokens`](crate::text::Tokenizer::end_tokens) has all.
    pub fn end_tokens(&self) -> &[u32] {
        &self.files.end_tokens
    }

    /// The profile that it runs in unless another is asked for: `int8` if its weights are quantised, or else `portable`.
    pub fn default_numerics(&self) -> Numerics {
        if self.is_quantised() { Numerics::Int8 } else { Numerics::Portable }
    }

    /// Refuses a profile that it can't run in. Loading a model starts with this check too.
    pub fn check_numerics(&self, numerics: Numerics) -> Result<()> {
        if self.is_quantised() && numerics != Numerics::Int8 {
            let name = self.name();
            return Err(Error::Model(format!(
                "{name} is quantised, so it runs only in int8 numerics, not in {numerics}"
            )));
        }
        Ok(())
    }

    fn is_quantised(&self) -> bool {
        self.gguf().is_some_and(Gguf::is_quantised) || !self.files.random_blocks.is_empty()
    }

    /// The count of parameters that the config implies.
    pub fn parameters(&self) -> usize {
        self.description().parameters()
    }

    /// The hash of config.json, or of a GGUF's metadata for its architecture.
    pub fn config_digest(&self) -> Digest {
        self.files.config_digest
    }

    /// The hash of the weights. The first call reads them all.
    pub fn weights_digest(&self) -> Result<Digest> {
        if let Some(replaced) = &self.replaced {
            return Ok(replaced.digest);
        }
        self.files.weights_digest.get_or_init(|| self.weights().and_then(|(_, tensors)| tensors.digest())).clone()
    }

    /// Makes sure that tokenizer.json is at hand, so that its absence is known before the weights are fetched.
    pub fn fetch_tokenizer(&self) -> Result<()> {
        match self.files.source_of(TOKENIZER) {
            Source::Random(_) => Ok(()),
            _ if self.gguf().is_some() => Ok(()),
            source => source.path(TOKENIZER)?.map(drop).ok_or_else(|| source.lacks(TOKENIZER)),
        }
    }

    pub(crate) fn gguf(&self) -> Option<&Gguf> {
        self.files.gguf.as_ref()
    }

    /// The recommended settings for generation.
    pub(crate) fn generation(&self) -> &Fields {
        &self.files.generation
    }

    /// The model as config.json describes it.
    pub(crate) fn description(&self) -> &Description {
        &self.files.description
    }

    /// The description as the tensors settle it, and the tensors. The first call fetches and checks them.
    pub(crate) fn weights(&self) -> Result<(&Description, &Tensors<'static>)> {
        if self.replaced.is_some() {
            let name = &self.files.name;
            return Err(Error::Model(format!("the weights of {name} were replaced; to load those again, save them")));
        }
        self.files.weights()
    }

    pub(crate) fn optional_text(&self, file: &str) -> Result<Option<String>> {
        // The files beside a GGUF are no part of it.
        if self.gguf().is_some() { Ok(None) } else { self.files.source_of(file).text(file) }
    }

    /// [`optional_text`](Self::optional_text) for a file that a cache may never have been asked for. If the weights are
    /// cached and the hub is out of reach, it counts as absent.
    pub(crate) fn text_if_known(&self, file: &str) -> Result<Option<String>> {
        if self.gguf().is_some() { Ok(None) } else { self.files.source_of(file).text_if_known(file) }
    }

    pub(crate) fn text(&self, file: &str) -> Result<String> {
        self.optional_text(file)?.ok_or_else(|| self.files.source_of(file).lacks(file))
    }
}

pub(crate) fn digest_of(text: &str) -> Digest {
    Digest(blake3::hash(text.as_bytes()).into())
}
