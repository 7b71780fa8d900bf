//! What tokenizer_config.json, and the two files that it has replaced, add to tokenizer.json: special tokens, which
//! have names such as `eos_token`, and further tokens that are never split.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::class::Class;
use super::vocabulary::Vocabulary;
use crate::checkpoint::{
    ADDED_TOKENS, Checkpoint, Fields, SPECIAL_TOKENS_MAP, TOKENIZER, TOKENIZER_SETTINGS as SETTINGS,
};
use crate::{Error, Result};

/// The names of the special tokens that any model may have, in the order in which missing ones get their ids.
pub(crate) const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Reads tokenizer_config.json, which a model need not have.
pub(crate) fn read_settings(checkpoint: &Checkpoint) -> Result<Fields> {
    Fields::parse(SETTINGS, checkpoint.optional_text(SETTINGS)?.as_deref().unwrap_or("{}"))
}

/// A token that is found in a text before the text is split.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct AddedToken {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    /// Whether it is looked for after the normaliser has run. Unless stated, it is if it isn't special.
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

impl AddedToken {
    fn new(content: &str, special: bool) -> Self {
        Self { content: content.into(), special, ..Self::default() }.completed()
    }

    fn completed(self) -> Self {
        Self { normalized: self.normalized.or(Some(!self.special)), ..self }
    }

    /// A special token, written as its text or as an object.
    fn special(value: &Value) -> Option<Self> {
        match value {
            Value::String(content) => Some(Self::new(content, true)),
            _ => Some(Self { special: true, ..Self::deserialize(value).ok()? }.completed()),
        }
    }
}

/// The special and the added tokens of a checkpoint.
pub(super) struct Tokens {
    /// The special tokens that have names: the standard ones, and then the model's own.
    named: Vec<(String, AddedToken)>,
    /// The special tokens that have none.
    unnamed: Vec<AddedToken>,
    /// The tokens that the files list with their ids, in that order.
    listed: Vec<AddedToken>,
}

impl Tokens {
    pub fn read(checkpoint: &Checkpoint, settings: &Fields, file: &Value, class: Class) -> Result<Self> {
        let mut special = SpecialTokens::default();
        if let Some(token) = file["padding"].get("pad_token") {
            special.by_name.insert("pad_token".into(), token.clone());
        }
        special.by_name.extend(class.default_tokens().iter().map(|&(name, token)| (name.into(), token.into())));
        special.read(settings)?;

        let mut by_id: BTreeMap<u32, AddedToken> = BTreeMap::new();
        if let Some(decoder) = settings.get("added_tokens_decoder")? {
            by_id = decoder;
        } else {
            // transformers reads the older files only when tokenizer_config.json doesn't list the added tokens.
            special.read(&older_file(checkpoint, SPECIAL_TOKENS_MAP)?)?;
            let contents: HashSet<_> = special.all().map(|token| token.content).collect();
            let ids = older_file(checkpoint, ADDED_TOKENS)?;
            for content in ids.keys() {
                by_id.insert(ids.or(content, 0)?, AddedToken::new(content, contents.contains(content)));
            }
            by_id.extend(added_tokens_of(file)?);
        }
        let listed = by_id.into_values().map(AddedToken::completed).collect();
        Ok(Self { named: special.named(), unnamed: special.unnamed, listed })
    }

    /// The text of the special token with this name.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|named| named.0 == name).map(|named| named.1.content.as_str())
    }

    /// The id of the special token with this name.
    pub fn id(&self, name: &str, vocabulary: &Vocabulary) -> Option<u32> {
        vocabulary.inner.token_to_id(self.get(name)?)
    }

    /// The text of each special token by its name, sorted. A chat template gets them as variables.
    pub fn by_name(&self) -> BTreeMap<String, String> {
        self.named.iter().map(|(name, token)| (name.clone(), token.content.clone())).collect()
    }

    /// Appends to the added tokens of `file` those that it lacks or has with other flags, and returns what it appended.
    ///
    /// As in transformers, a stated id only orders them. A token keeps the id that the vocabulary has for its text, and
    /// otherwise gets the next one.
    pub fn add_to(&self, file: &mut Value, class: Class) -> Result<Vec<AddedToken>> {
        let in_file = added_tokens_of(file)?;
        let in_file: BTreeMap<&str, &AddedToken> = in_file.iter().map(|(_, token)| (&*token.content, token)).collect();
        let named: HashSet<&str> = self.named.iter().map(|(_, token)| &*token.content).collect();
        let is_new = |token: &&AddedToken| in_file.get(&*token.content) != Some(token);
        let mut added: Vec<AddedToken> = self.listed.iter().filter(is_new).cloned().collect();
        for token in &mut added {
            let was_special = in_file.get(&*token.content).is_some_and(|earlier| earlier.special);
            token.special |= was_special || named.contains(&*token.content);
        }

        let mut known: HashSet<&str> = in_file.into_keys().chain(self.listed.iter().map(|t| &*t.content)).collect();
        let special = || self.named.iter().map(|named| &named.1).chain(&self.unnamed);
        added.extend(special().filter(|token| known.insert(&token.content)).cloned());
        if class == Class::Qwen2 {
            // This class adds its special tokens once more, without their flags.
            added.extend(special().map(|token| AddedToken::new(&token.content, true)));
        }

        let mut entries = file["added_tokens"].as_array().cloned().unwrap_or_default();
        for token in &added {
            let mut entry = json!(token);
            entry["id"] = 0.into();
            entries.push(entry);
        }
        file["added_tokens"] = entries.into();
        Ok(added)
    }
}

/// The special tokens, while one file after another overrides them.
#[derive(Default)]
struct SpecialTokens {
    /// Null takes a name's default away.
    by_name: Map<String, Value>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    fn read(&mut self, fields: &Fields) -> Result<()> {
        for (name, token) in &mut self.by_name {
            if fields.mentions(name) && fields.value(name).is_none() {
                *token = Value::Null;
            }
        }
        for name in fields.keys().filter(|name| name.ends_with("_token")) {
            // A setting such as `add_bos_token` is no token.
            match fields.value(name).filter(|token| AddedToken::special(token).is_some()) {
                Some(token) => _ = self.by_name.insert(name.into(), token.clone()),
                None if STANDARD_NAMES.contains(&name) => return Err(fields.error(format_args!("{name} is no token"))),
                None => {}
            }
        }
        if let Some(Value::Object(own)) = fields.value("extra_special_tokens") {
            self.by_name.extend(own.clone());
        }
        let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| fields.value(key)?.as_array());
        if let Some(list) = lists.into_iter().flatten().find(|list| !list.is_empty()) {
            self.unnamed.extend(list.iter().filter_map(AddedToken::special));
        }
        Ok(())
    }

    fn named(&self) -> Vec<(String, AddedToken)> {
        let own = self.by_name.keys().map(String::as_str).filter(|name| !STANDARD_NAMES.contains(name));
        let token = |name: &str| Some((name.to_owned(), AddedToken::special(self.by_name.get(name)?)?));
        STANDARD_NAMES.into_iter().chain(own).filter_map(token).collect()
    }

    fn all(&self) -> impl Iterator<Item = AddedToken> {
        self.named().into_iter().map(|named| named.1).chain(self.unnamed.clone())
    }
}

fn older_file(checkpoint: &Checkpoint, file: &'static str) -> Result<Fields> {
    Fields::parse(file, checkpoint.text_if_known(file)?.as_deref().unwrap_or("{}"))
}

/// The added tokens of tokenizer.json, with their ids.
fn added_tokens_of(file: &Value) -> Result<Vec<(u32, AddedToken)>> {
    let read = |entry: &Value| Ok((u32::deserialize(&entry["id"])?, AddedToken::deserialize(entry)?.completed()));
    let tokens: serde_json::Result<_> = file["added_tokens"].as_array().into_iter().flatten().map(read).collect();
    tokens.map_err(|error| Error::Model(format!("{TOKENIZER} has a damaged added token: {error}")))
}
