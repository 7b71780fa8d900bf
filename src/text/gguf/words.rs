//! Cutting text into the words within which BPE merges. A GGUF only names its rule, in `tokenizer.ggml.pre`.

use std::ops::Range;

use regex_automata::Input;
use regex_automata::meta::Regex;

/// One pass over the words so far. Each match becomes a word, and so does each gap between matches.
#[derive(Clone, Copy)]
enum Pass {
    Matches(&'static str),
    /// Where the pattern doesn't match, a run of white space does. It leaves its last character to the word after it.
    MatchesOrSpaces(&'static str),
}

/// `'s`, `'ll` and the like, in either case.
macro_rules! contraction {
    () => {
        "(?i-u:'(?:[stmd]|re|ve|ll))"
    };
}

/// Letters that may start with capitals, or capitals alone. llama.cpp tells the cases apart only in ASCII.
macro_rules! cased_word {
    () => {
        r"[^\r\n\pL\pN]?[\pL\pM--a-z]*[\pL\pM--A-Z]+|[^\r\n\pL\pN]?[\pL\pM--a-z]+[\pL\pM--A-Z]*"
    };
}

const DIGIT: Pass = Pass::Matches(r"\pN");
const GPT2: Pass = Pass::MatchesOrSpaces(r"'(?:[stmd]|re|ve|ll)| ?\pL+| ?\pN+| ?[^\s\pL\pN]+");
const LLAMA3: Pass =
    Pass::MatchesOrSpaces(concat!(contraction!(), r"|[^\r\n\pL\pN]?\pL+|\pN{1,3}| ?[^\s\pL\pN]+[\r\n]*|\s*[\r\n]+"));
const QWEN2: Pass =
    Pass::MatchesOrSpaces(concat!(contraction!(), r"|[^\r\n\pL\pN]?\pL+|\pN| ?[^\s\pL\pN]+[\r\n]*|\s*[\r\n]+"));
const QWEN3_5: Pass =
    Pass::MatchesOrSpaces(concat!(contraction!(), r"|[^\r\n\pL\pN]?[\pL\pM]+|\pN| ?[^\s\pL\pM\pN]+[\r\n]*|\s*[\r\n]+"));
const TEKKEN: Pass = Pass::MatchesOrSpaces(concat!(cased_word!(), r"|\pN| ?[^\s\pL\pN]+[\r\n/]*|\s*[\r\n]+"));
const GPT_4O: Pass = Pass::MatchesOrSpaces(concat!(
    "(?:",
    cased_word!(),
    ")",
    contraction!(),
    r"?|\pN{1,3}| ?[^\s\pL\pN]+[\r\n/]*|\s*[\r\n]+"
));

/// A rule, under each of its names.
pub(in crate::text) struct Rule {
    names: &'static [&'static str],
    passes: &'static [Pass],
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub takes_whole_words: bool,
    /// Whether text begins with the start token, if the file doesn't say.
    pub adds_start: bool,
}

const RULES: [Rule; 11] = [
    Rule::new(&["gpt-2", "phi-2", "olmo", "mpt", "trillion", "granite-docling"], &[GPT2]),
    Rule::new(&["smollm", "refact", "starcoder", "command-r", "minerva-7b"], &[DIGIT, GPT2]),
    Rule::new(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"], &[LLAMA3]).like_tiktoken(),
    Rule::new(&["dbrx", "smaug-bpe"], &[LLAMA3]),
    Rule::new(&["qwen2", "deepseek-r1-qwen", "kormo", "megrez"], &[QWEN2]),
    Rule::new(&["qwen35"], &[QWEN3_5]),
    Rule::new(&["tekken", "pixtral"], &[TEKKEN]).like_tiktoken(),
    Rule::new(&["gpt-4o", "llama4", "kanana2"], &[GPT_4O]),
    Rule::new(&["gemma4"], &[Pass::Matches(r"\n+")]),
    Rule::new(
        &["deepseek-coder"],
        &[
            Pass::Matches(r"[\r\n]"),
            Pass::Matches(r"\s?\pL+"),
            Pass::Matches(r"\s?\pP+"),
            Pass::Matches(r"[\u0800-\u9fa5\uac00-\ud7ff--\s]+"),
            DIGIT,
        ],
    ),
    Rule::new(
        &["default"],
        &[Pass::Matches(r"[\pP$+<=>^~|]+"), GPT2, Pass::Matches(r"\pN+"), Pass::Matches("[0-9]{3}")],
    ),
];

impl Rule {
    const fn new(names: &'static [&'static str], passes: &'static [Pass]) -> Self {
        Self { names, passes, takes_whole_words: false, adds_start: false }
    }

    const fn like_tiktoken(self) -> Self {
        Self { takes_whole_words: true, adds_start: true, ..self }
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name))
    }

    pub fn names() -> Vec<&'static str> {
        RULES.iter().flat_map(|rule| rule.names).copied().collect()
    }

    pub(super) fn compile(&self) -> Words {
        let compile = |pass: &Pass| match *pass {
            Pass::Matches(pattern) => Regex::new(pattern).expect("the pattern is valid"),
            Pass::MatchesOrSpaces(pattern) => Regex::new_many(&[pattern, r"\s+"]).expect("the pattern is valid"),
        };
        Words(self.passes.iter().map(compile).collect())
    }
}

/// A [`Rule`]'s passes. The second pattern of one is the run of white space.
pub(super) struct Words(Vec<Regex>);

impl Words {
    /// Gives `each` the words of `text[range]`, in order.
    pub fn split(&self, text: &str, range: Range<usize>, each: &mut dyn FnMut(Range<usize>)) {
        split(&self.0, text, range, each);
    }
}

fn split(passes: &[Regex], text: &str, mut rest: Range<usize>, each: &mut dyn FnMut(Range<usize>)) {
    let Some((pass, later)) = passes.split_first() else {
        return if rest.is_empty() {
        } else {
            each(rest)
        };
    };
    while let Some(found) = pass.find(Input::new(text).span(rest.clone())) {
        let mut word = found.range();
        if found.pattern().as_usize() == 1 && word.end < rest.end {
            let last = text.floor_char_boundary(word.end - 1);
            word.end = if last > word.start { last } else { word.end };
        }
        if rest.start < word.start {
            split(later, text, rest.start..word.start, each);
        }
        rest.start = word.end;
        split(later, text, word, each);
    }
    split(later, text, rest, each);
}
