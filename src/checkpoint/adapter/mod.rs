//! A LoRA adapter as PEFT saves it, which is merged into its base's tensors as they are read.

mod config;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use self::config::LoraConfig;
use super::description::{Description, Layout};
use super::replacement::as_saved;
use super::source::Source;
use super::tensors::{Entry, Lora, Tensors, own_name, read_header};
use super::{CONFIG, OpenOptions, TOKENIZER, TOKENIZER_SETTINGS, matching};
use crate::{Error, Result};

pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

/// How the names of LoRA's tensors end: A and then B, of a linear layer and then of an embedding.
const FACTORS: [&str; 4] = [".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B"];

pub(super) struct Adapter {
    pub source: Arc<Source>,
    /// Whether its tokenizer's files are used in place of the base's.
    pub has_tokenizer: bool,
    config: LoraConfig,
}

/// An adapter's tensors, by the names that modules have in transformers.
#[derive(Default)]
struct Changes {
    /// Whole tensors, with their names.
    replacements: Vec<(String, Entry<'static>)>,
    /// For each module, its tensors in the order of [`FACTORS`].
    factors: BTreeMap<String, [Option<Entry<'static>>; 4]>,
}

impl Adapter {
    pub fn open(source: &Arc<Source>, config: &str) -> Result<Self> {
        let config = LoraConfig::parse(config)?;
        let has_tokenizer = source.path(TOKENIZER_SETTINGS)?.is_some() || source.path(TOKENIZER)?.is_some();
        Ok(Self { source: Arc::clone(source), has_tokenizer, config })
    }

    /// The name and the files of the model that it changes. As in transformers, a folder with a config.json is its own
    /// base, and a repository of the hub never is.
    pub fn base(&self, name: &str, options: &OpenOptions) -> Result<(String, Arc<Source>)> {
        if matches!(*self.source, Source::Folder(_)) && self.source.has_locally(CONFIG) {
            return Ok((name.into(), Arc::clone(&self.source)));
        }
        let fields = &self.config.fields;
        let base: String = fields.or("base_model_name_or_path", String::new())?;
        if base.is_empty() {
            return Err(fields.error("base_model_name_or_path is missing"));
        }
        let refuse = |problem: &str| fields.error(format_args!("base_model_name_or_path = {base:?} {problem}"));
        // A folder's name is private, and means something else on the hub.
        let path = Path::new(&base);
        if !path.exists() && path.parent().is_some_and(Path::is_dir) {
            return Err(refuse("names a folder that isn't here"));
        }
        // transformers ignores a folder's revision.
        let revision = fields.get("revision")?.filter(|_| !path.exists());
        let (source, gguf) = Source::open(&base, &OpenOptions { revision, ..options.clone() })
            .map_err(|error| refuse(&format!("can't be opened: {error}")))?;
        if gguf.is_some() {
            return Err(refuse("is a GGUF, to which no adapter can be applied"));
        }
        if base != name && source.has_adapter()? {
            return Err(refuse("has an adapter of its own; merge that into it first"));
        }
        Ok((base, source.into()))
    }

    /// The merged model, as transformers would save it. The arguments are those of [`as_saved`].
    pub fn apply(
        &self,
        configured: &Description,
        settled: &Description,
        tensors: &Tensors<'static>,
    ) -> Result<(Description, Tensors<'static>)> {
        let Changes { replacements, factors } = self.read_changes()?;
        let (mut base, tensors) = as_saved(configured, settled, tensors)?;
        let (mut entries, is_tied) = (tensors.into_entries(), base.tied);
        // Either name of a tied matrix may change alone, so each gets a tensor until the two can be compared.
        let pair = [&base.embedding, &base.output].map(|matrix| matrix.parts[0].weight());
        if is_tied {
            entries.insert(pair[1].clone(), entries[&pair[0]].clone());
            base.tied = false;
        }
        let keeps_tie = is_tied && self.config.keeps_tie;

        for (stored, new) in replacements {
            let Some(name) = own_name(&stored, &base) else { continue };
            let old = entries.get(&name).ok_or_else(|| misfit(&stored, "is not in the base model"))?;
            if new.shape != old.shape {
                return Err(misfit(
                    &stored,
                    &format!("has the shape {:?}, but the base's has {:?}", new.shape, old.shape),
                ));
            }
            let (new, is_copy) = (new.rounded_like(old), self.config.saves(stored.trim_end_matches(".weight")));
            if is_tied && pair.contains(&name) && (keeps_tie || !is_copy) {
                let shared =
                    pair.iter().filter(|name| keeps_tie || !self.config.saves(name.trim_end_matches(".weight")));
                entries.extend(shared.map(|name| (name.clone(), new.clone())));
            }
            entries.insert(name, new);
        }

        let mut is_transposed = HashMap::new();
        for matrix in base.matrices_mut().filter(|matrix| matrix.layout == Layout::Modules) {
            is_transposed.extend(matrix.parts.iter().map(|part| (part.weight(), matrix.transposed)));
        }
        let has_lora = |name: &String| name.strip_suffix(".weight").is_some_and(|module| factors.contains_key(module));
        let head_follows = keeps_tie && !has_lora(&pair[1]);
        for (module, factors) in factors {
            let Some(name) = own_name(&format!("{module}.weight"), &base) else { continue };
            let &transposed =
                is_transposed.get(&name).ok_or_else(|| misfit(&module, "is no matrix of the base model"))?;
            // To keep a tie, PEFT takes the head off its targets and adapts it all the same.
            if !(keeps_tie && name == pair[1]) {
                self.config.check_target(&module)?;
            }
            let old = entries.remove(&name).expect("the description names it");
            let lora = self.lora(&module, factors, transposed, &old.shape)?;
            entries.insert(name, old.merged(lora));
        }
        if head_follows {
            entries.remove(&pair[1]);
        }

        let merged = Tensors::new(entries);
        let settled = matching::settle(Description { tied: is_tied, ..configured.clone() }, &merged)?;
        as_saved(configured, &settled, &merged)
    }

    fn read_changes(&self) -> Result<Changes> {
        let path = self.source.path(WEIGHTS)?.ok_or_else(|| self.source.lacks(WEIGHTS))?;
        let (tensors, mut changes) = (BTreeMap::from_iter(read_header(&path)?), Changes::default());
        if tensors.is_empty() {
            return Err(Error::Model(format!("{} has no tensors", path.display())));
        }
        for (stored, entry) in tensors {
            let name = stored.strip_prefix("base_model.model.").unwrap_or(&stored);
            if !entry.dtype.is_float() {
                return Err(misfit(
                    name,
                    &format!("has the type {}; only bf16, f16 and f32 are supported", entry.dtype),
                ));
            }
            if let Some((place, module)) =
                (0..).zip(FACTORS).find_map(|(place, end)| Some((place, name.strip_suffix(end)?)))
            {
                changes.factors.entry(module.into()).or_default()[place] = Some(entry);
            } else if !name.contains(".original_module.") {
                // That one is what a trained copy has replaced.
                changes.replacements.push((name.replace(".base_layer.", ".").replace(".modules_to_save.", "."), entry));
            }
        }
        Ok(changes)
    }

    /// The change to a matrix of this stored shape.
    fn lora(
        &self,
        module: &str,
        factors: [Option<Entry<'static>>; 4],
        transposed: bool,
        shape: &[usize],
    ) -> Result<Lora> {
        let (a, b, transposed) = match factors {
            [Some(a), Some(b), None, None] => (a, b, transposed),
            // An embedding has a row for each input.
            [None, None, Some(a), Some(b)] => (a, b, true),
            _ => return Err(misfit(module, "needs one A and one B")),
        };
        let (outputs, inputs) = if transposed { (shape[1], shape[0]) } else { (shape[0], shape[1]) };
        let rank = a.shape.first().map_or(1, |&rank| rank.max(1));
        if a.shape != [rank, inputs] || b.shape != [outputs, rank] {
            let problem =
                format!("has A of {:?} and B of {:?}, which don't fit the base's {shape:?}", a.shape, b.shape);
            return Err(misfit(module, &problem));
        }
        Ok(Lora { scale: self.config.scale(module, rank)?, a, b, transposed })
    }
}

fn misfit(name: &str, problem: &str) -> Error {
    Error::Model(format!("{WEIGHTS}: {name:?} {problem}"))
}
