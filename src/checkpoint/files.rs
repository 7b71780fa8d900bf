//! What is read of a model's files: its configs at once, and its weights when they are first needed.

use std::sync::{Arc, OnceLock};

use super::adapter::Adapter;
use super::description::Description;
use super::families::Family;
use super::gguf::{Configs, Gguf};
use super::source::Source;
use super::{
    CONFIG, Config, Fields, GENERATION_CONFIG, OpenOptions, TOKENIZER_FILES, Tensors, digest_of, matching, random,
};
use crate::numerics::digest::Digest;
use crate::ops::BlockType;
use crate::{Error, Result};

pub(super) struct Files {
    pub name: String,
    /// Where the configs and the weights are, which for an adapter is its base.
    pub source: Arc<Source>,
    pub adaptation: Adaptation,
    pub gguf: Option<Gguf>,
    /// The quantised tensors of a random model.
    pub random_blocks: Vec<(String, BlockType)>,
    pub config: Config,
    pub family: &'static Family,
    /// As config.json gives it, before the tensors have been seen.
    pub description: Description,
    pub fields: Fields,
    pub config_digest: Digest,
    pub generation: Fields,
    pub end_tokens: Vec<u32>,
    weights: OnceLock<Result<(Description, Tensors<'static>)>>,
    pub weights_digest: OnceLock<Result<Digest>>,
}

/// Whether a model has an adapter, and what becomes of it.
pub(super) enum Adaptation {
    None,
    Applied(Box<Adapter>),
    /// There is one that isn't applied, and this is why.
    Refused(Error),
    /// Why it couldn't be looked for.
    Unknown(Error),
}

impl Files {
    /// `gguf` is the model's file, if it is one.
    pub fn open(name: &str, source: Arc<Source>, gguf: Option<&str>, adaptation: Adaptation) -> Result<Self> {
        let mut gguf = gguf.map(|file| Gguf::open(&source, file)).transpose()?;
        let Configs { fields, digest: config_digest, generation } = match &gguf {
            Some(gguf) => gguf.configs(&source)?,
            None => read_configs(&source)?,
        };
        let family = Family::of(&fields)?;
        let mut description = family.read(&fields)?;
        if let Some(gguf) = &mut gguf {
            gguf.lay_out(&mut description)?;
        }
        let random_blocks = match (&*source, random::tag(name)) {
            (Source::Random(_), Some(tag)) => random::blocks::quantise(&mut description, tag)?,
            _ => Vec::new(),
        };
        let mut end_tokens = None;
        for config in [&generation, &fields].into_iter().chain(&fields.object("text_config")?) {
            end_tokens = end_tokens.or(config.token_ids("eos_token_id")?);
        }
        Ok(Self {
            name: name.into(),
            source,
            adaptation,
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
        })
    }

    /// The base of the adapter in `source`, whose config has this text, under the adapter's name.
    pub fn of_adapter(name: &str, source: &Arc<Source>, config: &str, options: &OpenOptions) -> Result<Self> {
        let adapter = Adapter::open(source, config)?;
        let (base, source) = adapter.base(name, options)?;
        let files = Self::open(&base, source, None, Adaptation::Applied(adapter.into()))?;
        if !files.random_blocks.is_empty() {
            return Err(Error::Model(format!("{base} is quantised, so no adapter can be applied to it")));
        }
        Ok(Self { name: name.into(), ..files })
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        if let Adaptation::Applied(adapter) = &self.adaptation { Some(adapter) } else { None }
    }

    /// Where a file other than the weights comes from.
    pub fn source_of(&self, file: &str) -> &Source {
        let adapter = self.adapter().filter(|adapter| adapter.has_tokenizer && TOKENIZER_FILES.contains(&file));
        adapter.map_or(&self.source, |adapter| &adapter.source)
    }

    /// The description as the tensors settle it, and the tensors. The first call fetches and checks them.
    pub fn weights(&self) -> Result<(&Description, &Tensors<'static>)> {
        let (description, tensors) = self.weights.get_or_init(|| self.open_weights()).as_ref().map_err(Clone::clone)?;
        Ok((description, tensors))
    }

    fn open_weights(&self) -> Result<(Description, Tensors<'static>)> {
        let mut description = self.description.clone();
        let tensors = match (&self.gguf, &*self.source) {
            (Some(gguf), source) => {
                return gguf.weights(source, &mut description).map(|tensors| (description, tensors));
            }
            (None, Source::Random(_)) => Tensors::random(&description, &self.random_blocks),
            (None, source) => Tensors::open(source, &description)?,
        };
        let settled = matching::settle(description, &tensors)?;
        match self.adapter() {
            Some(adapter) => adapter.apply(&self.description, &settled, &tensors),
            None => Ok((settled, tensors)),
        }
    }
}

fn read_configs(source: &Source) -> Result<Configs> {
    let text = source.text(CONFIG)?.ok_or_else(|| source.lacks(CONFIG))?;
    let fields = Fields::parse(CONFIG, &text)?;
    // Without a generation_config.json, transformers takes the settings for generation from config.json.
    let generation = match source.text(GENERATION_CONFIG)? {
        Some(text) => Fields::parse(GENERATION_CONFIG, &text)?,
        None => fields.clone(),
    };
    Ok(Configs { fields, digest: digest_of(&text), generation })
}
