//! Numbers, tokens and prompts as a report spells them.

use serde_json::Value;

use crate::batch::Origin;
use crate::text::{Prompt, Tokenizer};

/// The characters of a prompt that stand for it.
const NAME: usize = 60;

/// What to call the prompt on this line of a file: its id, or else the start of its last message.
pub fn case_name(line: usize, origin: &Origin, prompt: Option<&Prompt>) -> String {
    let text = |prompt: &Prompt| match prompt {
        Prompt::Chat(chat) => chat.messages.last().map_or(String::new(), |message| plain(&message["content"])),
        _ => prompt_text(prompt),
    };
    let quoted = || prompt.map(|prompt| format!("{:?}", shortened(&text(prompt), NAME)));
    origin.name().or_else(quoted).unwrap_or_else(|| format!("line {line}"))
}

/// A prompt, with a line for each message.
pub(crate) fn prompt_text(prompt: &Prompt) -> String {
    let turn = |message: &Value| format!("{}: {}", plain(&message["role"]), plain(&message["content"]));
    match prompt {
        Prompt::Text(text) => text.clone(),
        Prompt::Chat(chat) => chat.messages.iter().map(turn).collect::<Vec<_>>().join("\n"),
        Prompt::TokenIds(ids) => format!("{ids:?}"),
    }
}

/// A string without its quotes, and anything else as JSON.
pub(crate) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// The first `most` characters, and dots if there are more.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

pub(crate) fn token_text(tokenizer: &Tokenizer, token: u32) -> String {
    String::from_utf8_lossy(&tokenizer.token_bytes(token)).into_owned()
}

/// A count with its noun, as in "1 run" and "1,000 runs".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
pub(crate) fn grouped(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}
