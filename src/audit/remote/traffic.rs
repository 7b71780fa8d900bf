//! The bodies and the prompts of a remote audit's requests.

use std::cell::Cell;
use std::time::Duration;

use super::request::{Body, OwnPrompt, Remote, token_limit, with, with_token_limit};
use super::workload::{Case, PlannedRequest};
use crate::Result;
use crate::checkpoint::digest_of;
use crate::openai::{Reply, RequestError};
use crate::receipt::Settings;
use crate::text::{Chat, Prompt};

/// The temperature at which the seed is tested, if the request has none above 0.
const SEEDED_TEMPERATURE: f64 = 0.8;
/// Words of equal length that are one token each in common vocabularies.
const WORDS: [&str; 16] = [
    "time", "year", "hand", "part", "life", "work", "week", "case", "home", "room", "book", "word", "side", "head",
    "city", "road",
];
/// The words in the two prompts that show how a server counts tokens.
pub(super) const CALIBRATION_WORDS: [usize; 2] = [0, 32];
/// The tokens in those prompts if the server doesn't tell: one for each word, and some for a template.
const ASSUMED_TOKENS: [usize; 2] = [24, 24 + CALIBRATION_WORDS[1]];
/// The longest that a neighbour waits, so as to arrive while the runs are under way.
const LATEST_ARRIVAL: Duration = Duration::from_secs(1);

/// Makes and sends the requests of one audit.
pub(super) struct Traffic<'a> {
    remote: &'a Remote,
    /// The user's prompts, if there is a file of them, each with its body.
    prompts: Vec<(&'a OwnPrompt, Body)>,
    /// The user's request, as the server takes it.
    pub body: Body,
    /// Makes the long prompts new to the server, even if it was audited before.
    salt: u64,
    /// The tokens in the prompts of `CALIBRATION_WORDS`, once the server has been asked.
    calibration: Cell<Option<[usize; 2]>>,
    /// How long the first run took.
    latency: Duration,
    neighbours_sent: Cell<u64>,
    /// Whether neighbours have lengths and temperatures of their own. They do until the server refuses one.
    vary_neighbours: Cell<bool>,
}

impl<'a> Traffic<'a> {
    pub fn new(remote: &'a Remote, prompts: &'a [OwnPrompt], body: Body, first: &Reply) -> Result<Self> {
        let with_body = |own: &'a OwnPrompt| Ok((own, Remote::adapt(&body, &own.prompt, &own.settings)?));
        Ok(Self {
            remote,
            prompts: prompts.iter().map(with_body).collect::<Result<_>>()?,
            body,
            salt: Settings::random_seed()?,
            calibration: Cell::new(None),
            latency: first.in_flight.end - first.in_flight.start,
            neighbours_sent: Cell::new(0),
            vary_neighbours: Cell::new(true),
        })
    }

    /// Learns how many words make a prompt of a given length. Only the first call sends anything.
    pub async fn calibrate(&self) {
        if self.calibration.get().is_some() {
            return;
        }
        let body = with_token_limit(&self.body, 1);
        let tokens =
            async |words| self.remote.complete(&body, &self.filler(self.salt, words)).await.ok()?.prompt_tokens;
        self.calibration.set(Some(match (tokens(CALIBRATION_WORDS[0]).await, tokens(CALIBRATION_WORDS[1]).await) {
            (Some(few), Some(many)) if few < many => [few, many],
            _ => ASSUMED_TOKENS,
        }));
    }

    fn own(&self, case: Case) -> Option<&(&OwnPrompt, Body)> {
        if let Case::Own(index) = case { self.prompts.get(index) } else { None }
    }

    /// What a report calls a case.
    pub fn name(&self, case: Case, prompt_tokens: Option<usize>) -> String {
        self.own(case).map_or_else(|| case.name(prompt_tokens), |(own, _)| own.name.clone())
    }

    /// What every run of a case sends.
    pub fn request(&self, case: Case) -> (Body, Prompt) {
        if let Some((own, body)) = self.own(case) {
            return (body.clone(), own.prompt.clone());
        }
        let body = match case {
            Case::Seeded if self.body["temperature"] == 0.0 => {
                with(&self.body, [("temperature", SEEDED_TEMPERATURE.into())])
            }
            _ => self.body.clone(),
        };
        let prompt = match case {
            Case::Own(_) | Case::Seeded => self.remote.prompt.clone(),
            Case::Long(tokens) => self.filler(self.salt + tokens as u64, self.words_for(tokens)),
        };
        (body, prompt)
    }

    /// Sends the request that has this `place` in its wave.
    pub async fn send(&self, planned: PlannedRequest, place: usize) -> Result<Reply, RequestError> {
        let (body, prompt) = match planned {
            PlannedRequest::Run(case) => self.request(case),
            PlannedRequest::SharedPrefix(tokens) => {
                (self.body.clone(), self.filler(self.salt + tokens as u64, self.words_for(tokens) / 2))
            }
            PlannedRequest::Neighbour => return self.send_neighbour(place % 4 == 2).await,
        };
        self.remote.complete(&body, &prompt).await
    }

    async fn send_neighbour(&self, is_late: bool) -> Result<Reply, RequestError> {
        let number = self.neighbours_sent.get() + 1;
        self.neighbours_sent.set(number);
        if is_late {
            let quarters = 1 + (number % 3) as u32;
            tokio::time::sleep(LATEST_ARRIVAL.min(self.latency * quarters / 4)).await;
        }
        let prompt = self.filler(number, (number * 37 % 120) as usize);
        // The first has the settings that the server is known to take, so that the first wave is sure of some load.
        if number > 1 && self.vary_neighbours.get() {
            let (fifths, temperature) = (1 + number % 5, (number % 3) as f64 / 2.0);
            let shorter = with_token_limit(&self.body, (token_limit(&self.body) * fifths).div_ceil(5));
            match self.remote.complete(&with(&shorter, [("temperature", temperature.into())]), &prompt).await {
                Err(error) if error.is_refusal() => self.vary_neighbours.set(false),
                result => return result,
            }
        }
        self.remote.complete(&self.body, &prompt).await
    }

    fn words_for(&self, tokens: usize) -> usize {
        let [few, many] = self.calibration.get().unwrap_or(ASSUMED_TOKENS);
        (tokens.saturating_sub(few) * CALIBRATION_WORDS[1] / (many - few)).max(1)
    }

    /// A prompt of the user's kind with `words` words that `key` picks. Those with one key start alike.
    fn filler(&self, key: u64, words: usize) -> Prompt {
        let word = |index: usize| WORDS[usize::from(digest_of(&format!("{key} {index}")).0[0]) % WORDS.len()];
        let text = (0..words).map(word).fold(String::new(), |text, word| text + word + " ") + "\nTell a story.";
        if matches!(self.remote.prompt, Prompt::Chat(_)) { Prompt::Chat(Chat::user(&text)) } else { Prompt::Text(text) }
    }
}
