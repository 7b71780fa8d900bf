//! transformers' tokenizer classes. Each takes only the vocabulary, the merges and the post-processor from
//! tokenizer.json, and has its own way to normalise, split and decode.

use serde_json::{Value, json};

use crate::Result;
use crate::checkpoint::{Checkpoint, Fields};

const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const MISTRAL_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    /// tokenizer.json as it is.
    Generic,
    CodeLlama,
    Cohere,
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    Qwen2,
    Qwen3_5,
}

const NAMES: [(Class, &str); 8] = [
    (Class::CodeLlama, "CodeLlamaTokenizer"),
    (Class::Cohere, "CohereTokenizer"),
    (Class::Gemma, "GemmaTokenizer"),
    (Class::Gpt2, "GPT2Tokenizer"),
    (Class::GptNeoX, "GPTNeoXTokenizer"),
    (Class::Llama, "LlamaTokenizer"),
    (Class::Qwen2, "Qwen2Tokenizer"),
    (Class::Qwen3_5, "Qwen3_5Tokenizer"),
];

impl Class {
    /// The class that `AutoTokenizer` chooses, when it isn't allowed to run a model's own code.
    pub(super) fn choose(checkpoint: &Checkpoint, settings: &Fields, file: &Value) -> Result<Self> {
        let declared: Option<String> = match settings.get("tokenizer_class")? {
            Some(name) => Some(name),
            None => model_config(checkpoint)?.get("tokenizer_class")?,
        };
        let declared = declared.as_deref().map(Self::named);
        let has_own_code = settings.value("auto_map").is_some();
        let is_byte_level =
            ["pre_tokenizer", "decoder"].iter().any(|part| file[part].to_string().contains("ByteLevel"));
        let (usual, overrules) = Self::of_model_type(checkpoint.model_type());
        Ok(match declared {
            // Every class here is for a BPE vocabulary.
            _ if !file["model"]["vocab"].is_object() => Self::Generic,
            Some(declared) if has_own_code => declared,
            Some(_) if overrules => usual,
            Some(Self::Llama) if is_byte_level => Self::Generic,
            Some(declared) => declared,
            None => usual,
        })
    }

    /// The usual class of a model type, and whether it overrules the one that a checkpoint declares.
    fn of_model_type(model_type: &str) -> (Self, bool) {
        match model_type {
            "gemma" | "gemma2" | "gemma3" | "gemma3_text" => (Self::Gemma, false),
            "gpt2" => (Self::Gpt2, false),
            "granite" | "granitemoehybrid" | "olmo2" | "olmo3" | "phi3" => (Self::Generic, true),
            "ministral" | "ministral3" | "mistral" | "mistral3" | "mixtral" => (Self::Generic, true),
            "qwen2" => (Self::Qwen2, true),
            "qwen2_moe" | "qwen3" | "qwen3_moe" | "qwen3_next" => (Self::Qwen2, false),
            "qwen3_5" | "qwen3_5_moe" | "qwen3_5_moe_text" => (Self::Qwen3_5, true),
            "qwen3_5_text" => (Self::Qwen3_5, false),
            _ => (Self::Generic, false),
        }
    }

    /// The class of this name, with or without `Fast` at its end.
    pub fn named(name: &str) -> Self {
        NAMES.iter().find(|known| known.1 == name.trim_end_matches("Fast")).map_or(Self::Generic, |known| known.0)
    }

    pub(super) fn name(self) -> &'static str {
        NAMES.iter().find(|known| known.0 == self).map_or("TokenizersBackend", |known| known.1)
    }

    /// The special tokens that the class has unless the files name others.
    pub(super) fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Generic => &[],
            Self::CodeLlama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("prefix_token", "▁<PRE>"),
                ("middle_token", "▁<MID>"),
                ("suffix_token", "▁<SUF>"),
                ("eot_token", "▁<EOT>"),
                ("fill_token", "<FILL_ME>"),
            ],
            Self::Cohere => &[
                ("bos_token", "<BOS_TOKEN>"),
                ("eos_token", "<|END_OF_TURN_TOKEN|>"),
                ("unk_token", "<UNK>"),
                ("sep_token", "<SEP>"),
                ("pad_token", "<PAD>"),
                ("cls_token", "<CLS>"),
                ("mask_token", "<MASK_TOKEN>"),
            ],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::GptNeoX => {
                &[("bos_token", END), ("eos_token", END), ("unk_token", END), ("pad_token", "<|padding|>")]
            }
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        }
    }

    /// The pre-tokenizer that the class puts in place of the file's.
    pub fn pre_tokenizer(self, settings: &Fields) -> Result<Value> {
        let prefix = self.adds_prefix_space(settings)?;
        let bytes = |splits_words: bool| byte_level(prefix, splits_words);
        let sequence = |first: Value, second: Value| json!({"type": "Sequence", "pretokenizers": [first, second]});
        Ok(match self {
            Self::Generic | Self::Gemma => Value::Null,
            Self::Gpt2 | Self::GptNeoX => bytes(true),
            Self::Cohere => sequence(json!({"type": "Digits", "individual_digits": true}), bytes(true)),
            Self::Qwen2 => sequence(split(QWEN2_WORDS), bytes(false)),
            Self::Qwen3_5 => sequence(split(QWEN3_5_WORDS), bytes(false)),
            Self::Llama | Self::CodeLlama => {
                let scheme = match (prefix, self == Self::Llama && settings.or("legacy", false)?) {
                    (false, _) => "never",
                    (true, false) => "first",
                    (true, true) => "always",
                };
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false})
            }
        })
    }

    fn adds_prefix_space(self, settings: &Fields) -> Result<bool> {
        settings.or("add_prefix_space", matches!(self, Self::Llama | Self::CodeLlama))
    }

    /// Replaces the parts of tokenizer.json that the class has its own of. `token` gives a special token by its name.
    pub(super) fn rebuild<'a>(
        self,
        file: &mut Value,
        settings: &Fields,
        token: impl Fn(&str) -> Option<&'a str>,
    ) -> Result<()> {
        if self == Self::Generic {
            return Ok(());
        }
        let is_sentencepiece = matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma);
        // These would be refused if the vocabulary lacked their tokens.
        let has = |token: &str| file["model"]["vocab"].get(token).is_some();
        let unknown = token("unk_token").filter(|&token| matches!(self, Self::CodeLlama | Self::Gemma) && has(token));
        let has_bytes = file["model"]["byte_fallback"] == true || (0..256).all(|byte| has(&format!("<0x{byte:02X}>")));
        let mut model = json!({
            "type": "BPE", "byte_fallback": is_sentencepiece && has_bytes, "fuse_unk": true, "unk_token": unknown,
        });
        (model["vocab"], model["merges"]) = (file["model"]["vocab"].take(), file["model"]["merges"].take());
        file["model"] = model;
        file["added_tokens"] = json!([]);
        file["pre_tokenizer"] = self.pre_tokenizer(settings)?;
        file["normalizer"] = match self {
            Self::Gemma => replace(" ", "▁"),
            Self::Cohere | Self::GptNeoX | Self::Qwen2 | Self::Qwen3_5 => json!({"type": "NFC"}),
            _ => Value::Null,
        };
        file["decoder"] = if is_sentencepiece {
            let strips = self == Self::CodeLlama || self == Self::Llama && self.adds_prefix_space(settings)?;
            let strip = json!({"type": "Strip", "content": " ", "start": u8::from(strips), "stop": 0});
            let steps = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]);
            json!({"type": "Sequence", "decoders": steps})
        } else {
            byte_level(true, true)
        };
        // Two classes replace the post-processor too.
        if self == Self::GptNeoX {
            file["post_processor"] = Value::Null;
        } else if self == Self::CodeLlama {
            let start = token("bos_token").and_then(|start| file["model"]["vocab"].get(start));
            file["post_processor"] = start.map_or(Value::Null, starting_with);
        }
        Ok(())
    }
}

/// Corrects the split pattern that Mistral's larger vocabularies were published with, if the settings ask for that.
/// Returns whether it did.
pub(super) fn fix_mistral_regex(checkpoint: &Checkpoint, settings: &Fields, file: &mut Value) -> Result<bool> {
    let is_large = file["model"]["vocab"].as_object().is_some_and(|vocabulary| vocabulary.len() > 100_000);
    if !(settings.or("fix_mistral_regex", false)?
        && is_large
        && matches!(checkpoint.model_type(), "mistral" | "ministral"))
    {
        return Ok(false);
    }
    // What transformers 5 has saved is taken to be right.
    let saved_by: String = model_config(checkpoint)?.or("transformers_version", String::new())?;
    let is_recent = saved_by.split('.').next().and_then(|major| major.parse::<u32>().ok()) >= Some(5);
    let first = file.pointer_mut("/pre_tokenizer/pretokenizers/0").filter(|_| !is_recent);
    Ok(first.map(|first| *first = split(MISTRAL_WORDS)).is_some())
}

fn model_config(checkpoint: &Checkpoint) -> Result<Fields> {
    const CONFIG: &str = "config.json";
    Fields::parse(CONFIG, &checkpoint.text(CONFIG)?)
}

fn byte_level(adds_prefix_space: bool, splits_words: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": adds_prefix_space, "trim_offsets": true, "use_regex": splits_words})
}

/// A pre-tokenizer that makes a word of each match.
fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

fn replace(from: &str, to: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": from}, "content": to})
}

/// A post-processor that puts the token with this id before every text.
fn starting_with(id: &Value) -> Value {
    let start = json!({"SpecialToken": {"id": "start", "type_id": 0}});
    let text = |name: &str| json!({"Sequence": {"id": name, "type_id": 0}});
    json!({
        "type": "TemplateProcessing", "single": [start, text("A")], "pair": [start, text("A"), text("B")],
        "special_tokens": {"start": {"ids": [id]}},
    })
}
