//! Tokens and prompts as they are spelt, with their special tokens.

use serde_json::{Map, Value};

use super::{Chat, Prompt, Tokenizer};
use crate::Result;

impl Tokenizer {
    /// The text of these tokens, special or not. Bytes that aren't UTF-8 become U+FFFD.
    pub fn spell(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id)).collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A prompt as a server's `echo` repeats it. A conversation is never repeated.
    pub fn echo(&self, prompt: &Prompt) -> Option<String> {
        match prompt {
            Prompt::Text(text) => Some(text.clone()),
            Prompt::TokenIds(ids) => Some(self.spell(ids)),
            Prompt::Chat(_) => None,
        }
    }

    /// The ids of text alone, with no start token that it doesn't spell out.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.ids(text, false)
    }

    /// The text that [`encode_bare`](Self::encode_bare) made these ids of, so without the space that a SentencePiece
    /// model puts before the first word.
    pub fn decode_bare(&self, ids: &[u32]) -> String {
        let added_space = |&first: &u32| self.output_bytes(first).len() > self.0.vocabulary.opening_bytes(first).len();
        let text = self.spell(ids);
        text.strip_prefix(' ').filter(|_| ids.first().is_some_and(added_space)).unwrap_or(&text).into()
    }

    /// The special tokens by name, such as `eos_token`, and the default `chat_template` if there is one.
    pub fn settings(&self) -> Map<String, Value> {
        let token = |(name, text): (&String, &String)| (name.clone(), text.as_str().into());
        let named = self.0.chat_format.iter().filter_map(|format| format.special_tokens()).flatten();
        let mut settings: Map<_, _> = named.map(token).collect();
        settings.entry("bos_token").or_insert_with(|| self.0.start_token.clone().into());
        settings.entry("eos_token").or_insert_with(|| self.end_tokens().first().map(|&id| self.spell(&[id])).into());
        settings.insert("chat_template".into(), self.template_source(&Chat::new(Vec::new())).into());
        settings
    }

    /// The one token that is spelt so.
    pub(crate) fn token_id(&self, spelling: &str) -> Option<u32> {
        self.encode_bare(spelling).ok()?.into_iter().find(|&id| self.token_bytes(id) == spelling.as_bytes())
    }

    /// The source of the template that a conversation gets.
    pub(crate) fn template_source(&self, chat: &Chat) -> Option<&str> {
        self.0.chat_format.as_ref()?.source(chat)
    }
}
