//! Scoring a file of texts.

use anyhow::{Result, ensure};
use samebits::batch::{Asked, Entry, Origin, Stated};
use samebits::engine::{Engine, Queue};
use samebits::receipt::{Score, Settings};
use samebits::request::Fields;
use samebits::text::{Framing, Tokenizer};
use samebits::{Error, audit};
use serde::Serialize;

use crate::cli::input::Entries;
use crate::cli::output;
use crate::cli::progress::Bar;

#[derive(Serialize)]
struct Record {
    #[serde(flatten)]
    origin: Origin,
    #[serde(flatten)]
    score: Option<Score>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

/// Prints a line for each text, in order. One that can't be scored fails alone.
pub fn score_all(engine: &mut Engine, mut entries: Entries, as_json: bool) -> Result<()> {
    let (tokenizer, bar) = (engine.tokenizer().clone(), Bar::new(None, "texts"));
    let (mut read_error, mut failed) = (None, 0);
    let entries = std::iter::from_fn(|| entries.next(true).map_err(|error| read_error = Some(error)).ok()?);
    let requests = entries.enumerate().map(|(index, (line, entry))| {
        let (origin, ids) = read(index, entry, &tokenizer);
        ((line, origin, ids.clone().unwrap_or_default()), ids.map(Score::request))
    });
    let finish = |(line, origin, ids): (usize, Origin, Vec<u32>), result: samebits::Result<_>| {
        let score = result.map(|completion| Score::new(&ids, &completion));
        bar.inc(1);
        bar.suspend(|| {
            if let Err(error) = &score {
                output::note(output::one_line(format_args!("line {line}: {error}")));
                failed += 1;
            }
            match score {
                _ if as_json => output::print_json(&Record {
                    origin,
                    error: score.as_ref().err().map(Error::to_string),
                    score: score.ok(),
                }),
                Ok(score) => {
                    let name = output::one_line(audit::case_name(line, &origin, None));
                    output::print_line(format_args!("{name}: {}", super::summary(&score)))
                }
                Err(_) => Ok(()),
            }
        })
    };
    Queue::run(engine, requests, finish, |_| Ok(()))?;
    read_error.map_or(Ok(()), Err)?;
    ensure!(bar.position() > 0, "the input has no texts");
    ensure!(failed == 0, "{failed} of {} texts failed", bar.position());
    Ok(())
}

fn read(index: usize, entry: Entry, tokenizer: &Tokenizer) -> (Origin, samebits::Result<Vec<u32>>) {
    let entry = match entry {
        Entry::Json(json) => Entry::Json(with_text_as_prompt(&json).unwrap_or(json)),
        other => other,
    };
    let Asked { origin, request } =
        Asked::read(index, &entry, &Framing { raw: true, ..Framing::default() }, Some(tokenizer));
    let ids = request.and_then(|Stated { prompt, settings, samples, lists }| {
        if (settings, samples.unwrap_or(1), lists) != (Settings::default(), 1, Default::default()) {
            return Err(Error::Request(
                "a score takes no sampling parameters and no lists of log-probabilities".into(),
            ));
        }
        tokenizer.encode_prompt(&prompt)
    });
    (origin, ids)
}

/// The same object with its `text` as its `prompt` too, if it has no other prompt.
fn with_text_as_prompt(json: &str) -> Option<String> {
    let mut fields = Fields::parse(json.as_bytes())
        .ok()
        .filter(|fields| !samebits::request::PROMPT_KEYS.iter().any(|key| fields.has(key)))?;
    Some(format!("{{\"prompt\":{},{}", fields.take_raw("text")?, json.trim_start().strip_prefix('{')?))
}
