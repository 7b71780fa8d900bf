//! The audit of a server.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;

use super::plan::{self, FACTORS, LENGTH, LOADED_LENGTH, LOADED_SEED, Member, Probe, SEED, Wave};
use super::{Body, MOST_FAILURES, Remote, TOP_LOGPROBS, Watch, block_on, changed, interrupted_early, limit_name};
use crate::Result;
use crate::audit::compare::{Circumstances, Comparison, Run, RunStep};
use crate::audit::{ControlFindings, Evidence, MAX_RUNS, Progress, Report, Setup, Subject, Untested, check_count};
use crate::checkpoint::digest_of;
use crate::openai::{Fault, Reply};
use crate::receipt::{Parameters, Settings};
use crate::text::{Chat, Prompt};

/// The temperature at which the seed is tested, if the request has none above 0.
const SEEDED_TEMPERATURE: f64 = 0.8;
/// Words of equal length that are one token each in common vocabularies.
const WORDS: [&str; 16] = [
    "time", "year", "hand", "part", "life", "work", "week", "case", "home", "room", "book", "word", "side", "head",
    "city", "road",
];
/// The words in the two prompts that show how a server counts tokens.
const GAUGES: [usize; 2] = [0, 32];
/// The longest that a neighbour waits, so as to arrive while the runs are under way.
const LATEST_ARRIVAL: Duration = Duration::from_secs(1);

/// One request, to be sent to a server many times while one thing after another changes.
///
/// ```no_run
/// use samebits::audit::{Remote, RemoteAudit};
/// use samebits::openai::Client;
/// use samebits::text::{Chat, Prompt};
///
/// let client = Client::new("http://127.0.0.1:8000/v1", Default::default())?;
/// let prompt = Prompt::Chat(Chat::user("Hello"));
/// let remote = Remote { client, model: None, prompt, settings: Default::default(), max_in_flight: 16 };
/// let report = RemoteAudit { remote, runs: 100 }.run(|_| std::ops::ControlFlow::Continue(()))?;
/// println!("{}", report.summary);
/// # Ok::<(), samebits::Error>(())
/// ```
pub struct RemoteAudit {
    /// The server and the request.
    pub remote: Remote,
    /// The completions to compare, over all factors. 29 are enough to try each once.
    pub runs: usize,
}

impl RemoteAudit {
    /// The completions that it will ask for, other traffic included, if none has to be tried again.
    pub fn requests(&self) -> Result<usize> {
        self.check()?;
        let members = plan::waves(self.runs, self.remote.max_in_flight).flat_map(|wave| wave.members);
        let (count, has_long) = members.fold((0, false), |(count, long), member| {
            (count + 1, long || matches!(member, Member::Run(Probe::Long(_))))
        });
        Ok(count + if has_long { GAUGES.len() } else { 0 })
    }

    fn check(&self) -> Result<Parameters> {
        check_count("runs", self.runs, MAX_RUNS)?;
        self.remote.parameters()
    }

    /// Runs the audit, and blocks: call it outside any async runtime. It is an error if the first request fails; later
    /// failures are in the report. `progress` is called at least ten times a second.
    pub fn run(&self, mut progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Report> {
        self.conduct(&mut progress)
    }

    /// Not generic, so that the HTTP client is compiled once and not for each caller.
    fn conduct(&self, progress: &mut dyn FnMut(Progress) -> ControlFlow<()>) -> Result<Report> {
        let (remote, parameters) = (&self.remote, self.check()?);
        let mut watch = Watch::new(progress, self.runs);
        block_on(async {
            let start = async {
                let mut form = remote.form(&parameters, TOP_LOGPROBS).await?;
                let optional: &[&str] = if parameters.temperature == 0.0 { &["seed"] } else { &[] };
                remote.negotiate(&mut form, optional).await.map(|reply| (form, reply))
            };
            let (form, first) = watch.wait(start).await.ok_or_else(interrupted_early)??;
            watch.progress.done = 1;
            let mut session = Session::new(remote, form, &first)?;
            let (mut waves, mut failures) = (plan::waves(self.runs, remote.max_in_flight), 0);
            session.record(&waves.next().expect("there is at least one run"), vec![(0, Ok(first))]);
            for wave in waves {
                if watch.stopped || failures == MOST_FAILURES {
                    break;
                }
                failures = if session.play(wave, &mut watch).await { 0 } else { failures + 1 };
            }
            Ok(session.conclude(watch.progress.total))
        })
    }
}

/// What has been learnt of one probe.
struct Seen {
    /// Its index in the comparison.
    request: usize,
    prompt_tokens: Option<usize>,
}

struct Session<'a> {
    remote: &'a Remote,
    form: Body,
    setup: Setup,
    comparison: Comparison,
    seen: BTreeMap<Probe, Seen>,
    /// The probes that the server won't take, with its reason.
    refused: BTreeMap<Probe, String>,
    /// Makes the long prompts new to the server, even if it was audited before.
    salt: u64,
    /// The tokens in the two gauges, once they have been measured.
    gauges: Option<[usize; 2]>,
    neighbours: u64,
    /// How long the first run took.
    latency: Duration,
}

impl<'a> Session<'a> {
    fn new(remote: &'a Remote, form: Body, first: &Reply) -> Result<Self> {
        let no_seed = (!form.contains_key("seed")).then(|| (Probe::Seeded, "the server takes no seed".into()));
        Ok(Self {
            remote,
            setup: remote.setup(&form),
            form,
            comparison: Comparison::default(),
            seen: BTreeMap::new(),
            refused: no_seed.into_iter().collect(),
            salt: Settings::random_seed()?,
            gauges: None,
            neighbours: 0,
            latency: first.in_flight.end - first.in_flight.start,
        })
    }

    /// Sends a wave and records its runs. False if every request in it failed.
    async fn play(&mut self, mut wave: Wave, watch: &mut Watch<'_>) -> bool {
        let planned = wave.members.len();
        wave.members.retain(|member| !matches!(member, Member::Run(probe) if self.refused.contains_key(probe)));
        watch.progress.total -= planned - wave.members.len();
        if wave.members.iter().all(|&member| member == Member::Neighbour) {
            return true;
        }
        if self.gauges.is_none() && matches!(wave.members[0], Member::Run(Probe::Long(_))) {
            self.gauges = watch.wait(self.gauge()).await;
        }
        let (remote, requests) = (self.remote, FuturesUnordered::new());
        for (index, &member) in wave.members.iter().enumerate() {
            self.neighbours += u64::from(member == Member::Neighbour);
            let (form, prompt) = self.request(member);
            let is_late = member == Member::Neighbour && index % 4 == 2;
            let delay = is_late.then(|| LATEST_ARRIVAL.min(self.latency * (1 + self.neighbours % 3) as u32 / 4));
            requests.push(async move {
                if let Some(delay) = delay {
                    tokio::time::sleep(delay).await;
                }
                (index, remote.complete(&form, &prompt).await)
            });
        }
        let results = watch.gather(requests, |&(index, _)| wave.members[index].is_run()).await;
        if let ([Member::Run(probe)], [(_, Err(fault))]) = (&wave.members[..], &results[..])
            && fault.is_objection()
            && !self.seen.contains_key(probe)
        {
            // A prompt that is too long for the server, for example, says nothing of its determinism.
            self.refused.insert(*probe, fault.message.clone());
            watch.progress = Progress { done: watch.progress.done - 1, total: watch.progress.total - 1 };
            return true;
        }
        let answered = results.iter().any(|(_, result)| result.is_ok());
        self.record(&wave, results);
        answered
    }

    /// How many tokens the gauges have. If the server doesn't tell, a word is taken for a token.
    async fn gauge(&self) -> [usize; 2] {
        let form = changed(&self.form, [(limit_name(&self.form), 1.into())]);
        let tokens = async |words| self.remote.complete(&form, &self.story(self.salt, words)).await.ok()?.prompt_tokens;
        match (tokens(GAUGES[0]).await, tokens(GAUGES[1]).await) {
            (Some(few), Some(many)) if few < many => [few, many],
            _ => GAUGES.map(|words| words + 24),
        }
    }

    /// A prompt of the user's kind with `words` words that `key` picks. Those with one key start alike.
    fn story(&self, key: u64, words: usize) -> Prompt {
        let word = |index: usize| WORDS[usize::from(digest_of(&format!("{key} {index}")).0[0]) % WORDS.len()];
        let text = (0..words).map(word).fold(String::new(), |text, word| text + word + " ") + "\nTell a story.";
        if matches!(self.remote.prompt, Prompt::Chat(_)) { Prompt::Chat(Chat::user(&text)) } else { Prompt::Text(text) }
    }

    fn request(&self, member: Member) -> (Body, Prompt) {
        let form = &self.form;
        let [few, many] = self.gauges.unwrap_or(GAUGES);
        let words = |tokens: usize| (tokens.saturating_sub(few) * GAUGES[1] / (many - few)).max(1);
        match member {
            Member::Run(Probe::Seeded) if form["temperature"] == 0.0 => {
                (changed(form, [("temperature", SEEDED_TEMPERATURE.into())]), self.remote.prompt.clone())
            }
            Member::Run(Probe::Main | Probe::Seeded) => (form.clone(), self.remote.prompt.clone()),
            Member::Run(Probe::Long(tokens)) => (form.clone(), self.story(self.salt + tokens as u64, words(tokens))),
            Member::Sibling(tokens) => (form.clone(), self.story(self.salt + tokens as u64, words(tokens) / 2)),
            Member::Neighbour => {
                let (number, limit) = (self.neighbours, limit_name(form));
                let tokens = (form[limit].as_u64().unwrap_or(1) * (1 + number % 5)).div_ceil(5);
                let form = changed(form, [(limit, tokens.into()), ("temperature", ((number % 3) as f64 / 2.0).into())]);
                (form, self.story(number, (number * 37 % 120) as usize))
            }
        }
    }

    fn record(&mut self, wave: &Wave, mut results: Vec<(usize, Result<Reply, Fault>)>) {
        results.sort_by_key(|&(index, _)| index);
        let spans: Vec<_> =
            results.iter().filter_map(|(_, reply)| Some(reply.as_ref().ok()?.in_flight.clone())).collect();
        let loads: Vec<_> = spans.iter().map(|span| (span.start, load_at(span.start, &spans))).collect();
        for (index, result) in results {
            match (wave.members[index], result) {
                (Member::Run(_), Err(fault)) => self.comparison.fail(fault.message),
                // Empty answers would all match, and show nothing.
                (Member::Run(_), Ok(reply)) if reply.text.is_empty() && reply.steps.is_empty() => {
                    self.comparison.fail("the answer is empty, and has no log-probabilities".into());
                }
                (Member::Run(probe), Ok(reply)) => {
                    let during = loads.iter().filter(|(time, _)| reply.in_flight.contains(time));
                    self.record_run(wave, probe, during.map(|&(_, load)| load).max().unwrap_or(1), reply);
                }
                _ => {}
            }
        }
    }

    /// `load` is the most requests that were in flight with it and were answered, itself included.
    fn record_run(&mut self, wave: &Wave, probe: Probe, load: usize, reply: Reply) {
        if !self.seen.contains_key(&probe) {
            let (parameters, prompt) = self.request(Member::Run(probe));
            let (prompt_tokens, outputs) = (reply.prompt_tokens, Vec::new());
            let subject = Subject { name: name(probe, prompt_tokens), prompt, prompt_tokens, parameters, outputs };
            self.seen.insert(probe, Seen { request: self.comparison.add_request(subject), prompt_tokens });
        }
        let seen = &self.seen[&probe];
        let mut circumstances =
            Circumstances { batch_size: load, is_baseline: !wave.is_loaded(), ..Default::default() };
        match (wave.factor, probe) {
            // A server that turns all but one request away has had no load.
            _ if load == 1 && wave.is_loaded() => {}
            (LENGTH | LOADED_LENGTH, Probe::Long(aim)) => {
                circumstances.note(wave.factor, seen.prompt_tokens.or(Some(aim)))
            }
            (factor, _) => circumstances.note(factor, wave.is_loaded().then_some(load)),
        }
        self.setup.fingerprints.extend(reply.fingerprint.clone());
        self.comparison.record(seen.request, &run(reply), &circumstances);
    }

    fn conclude(self, planned_runs: usize) -> Report {
        let mut findings = self.comparison.findings(&FACTORS);
        for (probe, reason) in self.refused {
            findings
                .not_tested
                .retain(|item| probe != Probe::Seeded || ![SEED.name, LOADED_SEED.name].contains(&&*item.factor));
            findings.not_tested.push(Untested { factor: name(probe, None), reason });
        }
        Report::new(self.setup, planned_runs, findings, ControlFindings::default())
    }
}

fn name(probe: Probe, prompt_tokens: Option<usize>) -> String {
    match (probe, prompt_tokens) {
        (Probe::Main, _) => "the prompt".into(),
        (Probe::Seeded, _) => "the prompt with a seed".into(),
        (Probe::Long(_), Some(tokens)) => format!("a prompt of {tokens} tokens"),
        (Probe::Long(tokens), None) => format!("a prompt of about {tokens} tokens"),
    }
}

fn load_at(time: Instant, spans: &[Range<Instant>]) -> usize {
    spans.iter().filter(|span| span.contains(&time)).count()
}

fn run(reply: Reply) -> Run {
    let evidence = if reply.steps.is_empty() { Evidence::Text } else { Evidence::Logprobs };
    let steps = reply.steps.into_iter().map(|step| RunStep {
        // A float prints with every digit that tells it from its neighbours.
        numbers: digest_of(&format!("{:?} {:?}", step.logprob, step.top)),
        token: step.token,
        logprob: step.logprob,
    });
    Run { evidence, text: reply.text, steps: steps.collect(), digest: None }
}
