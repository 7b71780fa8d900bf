//! A model's tokenizer and chat template, put together from its files.

use std::sync::{Arc, OnceLock};

use serde_json::json;

use super::chat::{ChatFormat, ChatTemplates};
use super::class::{self, Class};
use super::config::{self, Tokens};
use super::constraint::{Recent, Trie};
use super::lexicon::Lexicon;
use super::vocabulary::{self, Infilling, Vocabulary};
use super::{Chat, Prompt, gguf};
use crate::checkpoint::{self, Checkpoint, TOKENIZER};
use crate::numerics::digest::Digest;
use crate::{Error, Result};

/// Turns prompts into token ids, and ids into text. Clones share it.
///
/// ```
/// use samebits::text::{Chat, Prompt, Tokenizer};
///
/// let tokenizer = Tokenizer::load(&samebits::checkpoint::Checkpoint::open("random:tiny")?)?;
/// assert_eq!(tokenizer.encode("Hi")?, [72, 105]);
/// let ids = tokenizer.encode_prompt(&Prompt::Chat(Chat::user("Hi")))?;
/// assert_eq!(tokenizer.decode(&ids), "user\nHi\nassistant\n");
/// # Ok::<(), samebits::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(pub(super) Arc<Parts>, Arc<LazyTrie>, Option<Arc<Recent>>);

/// Built for the first constraint.
type LazyTrie = OnceLock<Result<Arc<Trie>>>;

/// All that a [`Tokenizer`] goes by. Older receipts are verified with one that is made of other parts.
pub(crate) struct Parts {
    pub vocabulary: Box<dyn Lexicon>,
    pub digest: Digest,
    pub chat_format: Option<Box<dyn ChatFormat>>,
    /// The text of `bos_token`.
    pub start_token: Option<String>,
    pub end_tokens: Vec<u32>,
    /// Whether a stop string can match a special token.
    pub stops_see_special_tokens: bool,
}

impl Tokenizer {
    /// Reads the checkpoint's tokenizer and chat templates. It needs none of the weights.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        if let Some(file) = checkpoint.gguf() {
            return gguf::parts(file, checkpoint).map(Self::from_parts);
        }
        match Self::of_all_files(checkpoint) {
            // Older receipts bring their own tokenizer, so a file that they never read must not keep their model from
            // loading. No later receipt has this one's digest.
            Err(_) if checkpoint.ignores_overrides() => Self::of_tokenizer_json(checkpoint),
            loaded => loaded,
        }
    }

    /// Refuses a GGUF whose kind of tokenizer isn't supported. It is quick, so it can come before loading the weights.
    pub fn check(checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.gguf().map_or(Ok(()), |file| gguf::word_rule(file).map(drop))
    }

    fn of_tokenizer_json(checkpoint: &Checkpoint) -> Result<Self> {
        let text = checkpoint.text(TOKENIZER)?;
        Ok(Self::from_parts(Parts {
            vocabulary: Box::new(Vocabulary::new(vocabulary::parse(&text)?, checkpoint)?),
            digest: checkpoint::digest_of(&text),
            chat_format: None,
            start_token: None,
            end_tokens: checkpoint.end_tokens().to_vec(),
            stops_see_special_tokens: true,
        }))
    }

    fn of_all_files(checkpoint: &Checkpoint) -> Result<Self> {
        let settings = config::read_settings(checkpoint)?;
        let text = checkpoint.text(TOKENIZER)?;
        let mut file = vocabulary::parse(&text)?;
        let class = Class::choose(checkpoint, &settings, &file)?;
        let tokens = Tokens::read(checkpoint, &settings, &file, class)?;
        class.rebuild(&mut file, &settings, |name| tokens.get(name))?;
        let fixes_mistral_regex = class::fix_mistral_regex(checkpoint, &settings, &mut file)?;
        let added_tokens = tokens.add_to(&mut file, class)?;

        let splits_special_tokens = settings.or("split_special_tokens", false)?;
        let changes = json!({
            "class": class.name(),
            "add_prefix_space": settings.get::<bool>("add_prefix_space")?,
            "legacy": settings.get::<bool>("legacy")?,
            "split_special_tokens": splits_special_tokens,
            "fix_mistral_regex": fixes_mistral_regex,
            "special_tokens": tokens.by_name(),
            "added_tokens": added_tokens,
        });
        let digest = checkpoint::digest_of(&format!("{text}\0{changes}"));
        drop(text);
        let mut vocabulary = Vocabulary::new(file, checkpoint)?;
        vocabulary.splits_special_tokens = splits_special_tokens;
        if class == Class::CodeLlama {
            vocabulary.infilling = infilling(&tokens, &vocabulary);
        }

        let mut end_tokens = checkpoint.end_tokens().to_vec();
        // A class's default may be a token that the model lacks.
        let own_end = tokens.id("eos_token", &vocabulary).filter(|&id| (id as usize) < checkpoint.config().vocabulary);
        end_tokens.extend(own_end.filter(|id| !checkpoint.end_tokens().contains(id)));
        let templates = ChatTemplates::load(checkpoint, &settings, tokens.by_name(), &vocabulary)?;
        Ok(Self::from_parts(Parts {
            vocabulary: Box::new(vocabulary),
            digest,
            chat_format: templates.map(|templates| Box::new(templates) as _),
            start_token: tokens.get("bos_token").map(String::from),
            end_tokens,
            stops_see_special_tokens: true,
        }))
    }

    pub(crate) fn from_parts(parts: Parts) -> Self {
        Self(Arc::new(parts), Arc::default(), Some(Arc::default()))
    }

    /// The ids of raw text, after the model's start token if it uses one and the text doesn't begin with it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.ids(text, !self.has_start(text))
    }

    fn has_start(&self, text: &str) -> bool {
        self.0.start_token.as_ref().is_some_and(|start| text.starts_with(start))
    }

    /// Where each token of [`encode`](Self::encode) starts in `text`, counted in characters.
    ///
    /// The tokens of one character share its offset, and a start token that isn't in the text has 0.
    pub fn offsets(&self, text: &str) -> Result<Vec<usize>> {
        self.0.vocabulary.offsets(text, !self.has_start(text))
    }

    /// The ids of a prompt in any form.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match prompt {
            // A start token alone would make a prompt of it.
            Prompt::Text(text) if text.is_empty() => Err(Error::Request("the prompt is empty".into())),
            Prompt::Text(text) => self.encode(text),
            Prompt::Chat(chat) => self.0.vocabulary.chat_ids(&self.render(chat)?),
            Prompt::TokenIds(ids) => Ok(ids.clone()),
        }
    }

    /// Whether the model takes conversations.
    pub fn has_chat_template(&self) -> bool {
        self.0.chat_format.is_some()
    }

    /// A conversation as the chat template writes it, up to where the model goes on.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let missing = || Error::Request("this model has no chat template; give it raw text or token ids".into());
        let format = self.0.chat_format.as_ref().ok_or_else(missing)?;
        if chat.messages.is_empty() {
            return Err(Error::Request("the prompt is empty: there are no messages".into()));
        }
        format.render(chat)
    }

    /// The text that these tokens add to an output. Special tokens add none, and bytes that aren't UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.output_bytes(id)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes of one token, special or not. An id that only pads the model's vocabulary has none.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.0.vocabulary.token_bytes(id)
    }

    /// The bytes that one token adds to an output. A special token adds none.
    pub fn output_bytes(&self, id: u32) -> Vec<u8> {
        self.0.vocabulary.output_bytes(id)
    }

    pub(super) fn trie(&self) -> Result<&Arc<Trie>> {
        self.1.get_or_init(|| Trie::new(&*self.0.vocabulary).map(Arc::new)).as_ref().map_err(Error::clone)
    }

    pub(super) fn recent_constraints(&self) -> Option<&Recent> {
        self.2.as_deref()
    }

    /// A clone that compiles each constraint anew, so that the time taken tells no client what another has sent.
    #[cfg(feature = "openai")]
    pub(crate) fn without_recent_constraints(&self) -> Self {
        Self(Arc::clone(&self.0), Arc::clone(&self.1), None)
    }

    /// The tokens that end an output: those of the model's configs, and then the tokenizer's own `eos_token`.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    /// The hash of tokenizer.json, and of all that the other files and the tokenizer's class change in it.
    pub fn digest(&self) -> Digest {
        self.0.digest
    }

    /// The hash of the chat templates and of the special tokens that they are given.
    pub fn template_digest(&self) -> Option<Digest> {
        self.0.chat_format.as_ref().map(|format| format.digest())
    }
}

fn infilling(tokens: &Tokens, vocabulary: &Vocabulary) -> Option<Infilling> {
    let id = |name| tokens.id(name, vocabulary);
    let markers = [id("prefix_token")?, id("suffix_token")?, id("middle_token")?];
    Some(Infilling { gap: tokens.get("fill_token").filter(|gap| !gap.is_empty())?.into(), markers })
}
