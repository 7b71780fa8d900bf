//! A model's files, from a folder, a GGUF, the Hugging Face Hub or a seed.

mod config;
pub(crate) mod description;
mod families;
mod fields;
mod for_trainer;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod matching;
mod overrides;
mod random;
pub(crate) mod rope;
mod source;
mod tensors;

use std::sync::{Arc, OnceLock};

pub use config::Config;
pub(crate) use fields::Fields;
pub(crate) use gguf::Gguf;
pub use random::RANDOM_MODELS;
pub(crate) use random::byte_alphabet;
pub(crate) use tensors::Tensors;

use self::description::Description;
use self::families::Family;
use self::gguf::Configs;
use self::source::Source;
use crate::numerics::digest::Digest;
use crate::ops::BlockType;
use crate::{Error, Numerics, Result};

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";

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
    ignores_overrides: bool,
}

struct Files {
    name: String,
    source: Source,
    gguf: Option<Gguf>,
    /// The quantised tensors of a random model.
    random_blocks: Vec<(String, BlockType)>,
    config: Config,
    family: &'static Family,
    /// As config.json gives it, before the tensors have been seen.
    description: Description,
    fields: Fields,
    config_digest: Digest,
    generation: Fields,
    end_tokens: Vec<u32>,
    weights: OnceLock<Result<(Description, Tensors)>>,
    weights_digest: OnceLock<Result<Digest>>,
}

impl Checkpoint {
    /// Opens a folder, a GGUF, a model of the hub as `OWNER/REPO`, one of its GGUFs as `OWNER/REPO:TAG`, or one of [`RANDOM_MODELS`].
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, &OpenOptions::default())
    }

    /// [`open`](Self::open), with a revision or a listener.
    pub fn open_with(name: &str, options: &OpenOptions) -> Result<Self> {
        let (source, file) = Source::open(name, options)?;
        let mut gguf = file.map(|file| Gguf::open(&source, &file)).transpose()?;
        let Configs { fields, digest: config_digest, generation } = match &gguf {
            Some(gguf) => gguf.configs(&source)?,
            None => read_configs(name, &source)?,
        };
        let family = Family::of(&fields)?;
        let mut description = family.read(&fields)?;
        if let Some(gguf) = &mut gguf {
            gguf.lay_out(&mut description)?;
        }
        let random_blocks = match (&source, random::tag(name)) {
            (Source::Random(_), Some(tag)) => random::blocks::quantise(&mut description, tag)?,
            _ => Vec::new(),
        };
        let mut end_tokens = None;
        for config in [&generation, &fields].into_iter().chain(&fields.object("text_config")?) {
            end_tokens = end_tokens.or(config.token_ids("eos_token_id")?);
        }
        let files = Files {
            name: name.into(),
            source,
            gguf,
            random_blocks,
            config: Config::of(&description),
            family,
            description,
            fields,
            config_digest,
            generation,
            end_tokens: end_tokens.unwrap_or_default(),
            weights: OnceLock::new(),
            weights_digest: OnceLock::new(),
        };
        Ok(Self { files: Arc::new(files), ignores_overrides: false })
    }

    /// Fails if transformers would run something other than the model in config.json and its weights, as it does when
    /// an adapter lies beside them. Loading a model starts with this check.
    pub fn refuse_overrides(&self) -> Result<()> {
        let Files { name, source, family, fields, gguf: None, .. } = &*self.files else { return Ok(()) };
        overrides::refuse_adapter(name, source)?;
        overrides::refuse_fields(fields, family, source)
    }

    /// The same files, to be loaded without [that check](Self::refuse_overrides), as they were for receipts of version 1.
    pub fn ignoring_overrides(self) -> Self {
        Self { ignores_overrides: true, ..self }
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

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.files.name
    }

    /// The commit, for a model from the hub.
    pub fn revision(&self) -> Option<&str> {
        self.files.source.revision()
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
        self.files.weights_digest.get_or_init(|| self.weights().and_then(|(_, tensors)| tensors.digest())).clone()
    }

    /// Makes sure that tokenizer.json is at hand, so that its absence is known before the weights are fetched.
    pub fn fetch_tokenizer(&self) -> Result<()> {
        match &self.files.source {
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
    pub(crate) fn weights(&self) -> Result<(&Description, &Tensors)> {
        let open = || {
            if let Some(gguf) = self.gguf() {
                let mut description = self.description().clone();
                return gguf.weights(&self.files.source, &mut description).map(|tensors| (description, tensors));
            }
            let tensors = match &self.files.source {
                Source::Random(_) => Tensors::random(self.description(), &self.files.random_blocks),
                source => Tensors::open(source, self.description())?,
            };
            Ok((matching::settle(self.description().clone(), &tensors)?, tensors))
        };
        let (description, tensors) = self.files.weights.get_or_init(open).as_ref().map_err(Clone::clone)?;
        Ok((description, tensors))
    }

    pub(crate) fn optional_text(&self, file: &str) -> Result<Option<String>> {
        // The files beside a GGUF are no part of it.
        if self.gguf().is_some() { Ok(None) } else { self.files.source.text(file) }
    }

    /// [`optional_text`](Self::optional_text) for a file that a cache may never have been asked for. If the weights are
    /// cached and the hub is out of reach, it counts as absent.
    #[allow(dead_code)]
    pub(crate) fn text_if_known(&self, file: &str) -> Result<Option<String>> {
        if self.gguf().is_some() { Ok(None) } else { self.files.source.text_if_known(file) }
    }

    pub(crate) fn text(&self, file: &str) -> Result<String> {
        self.optional_text(file)?.ok_or_else(|| self.files.source.lacks(file))
    }
}

fn read_configs(name: &str, source: &Source) -> Result<Configs> {
    let Some(text) = source.text(CONFIG)? else {
        // An adapter is usually saved alone.
        overrides::refuse_adapter(name, source)?;
        return Err(source.lacks(CONFIG));
    };
    let fields = Fields::parse(CONFIG, &text)?;
    // Without a generation_config.json, transformers takes the settings for generation from config.json.
    let generation = match source.text(GENERATION_CONFIG)? {
        Some(text) => Fields::parse(GENERATION_CONFIG, &text)?,
        None => fields.clone(),
    };
    Ok(Configs { fields, digest: digest_of(&text), generation })
}

pub(crate) fn digest_of(text: &str) -> Digest {
    Digest(blake3::hash(text.as_bytes()).into())
}
