//! The audit of a server.

use std::ops::ControlFlow;

use futures_util::stream::FuturesUnordered;

use super::monitor::{MOST_FAILURES, ProgressMonitor, block_on};
use super::negotiation::{Accepted, without_stream};
use super::recorder::{Recorder, WaveResults};
use super::request::{OwnPrompt, Remote};
use super::traffic::{CALIBRATION_WORDS, Traffic};
use super::workload::{self, Case, PlannedRequest, Wave};
use crate::Result;
use crate::audit::limits::{MAX_AUDIT_RUNS, MAX_PROMPTS, check_count};
use crate::audit::progress::Progress;
use crate::audit::report::Report;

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
    /// The completions to compare, over all factors. A pass takes 12, and 29 are enough to try each factor once.
    pub runs: usize,
}

impl RemoteAudit {
    /// The completions that it will ask for, other traffic included, if none has to be tried again.
    pub fn requests(&self) -> Result<usize> {
        self.requests_for(&[])
    }

    /// The same for [`run_prompts`](Self::run_prompts).
    pub fn requests_for(&self, prompts: &[OwnPrompt]) -> Result<usize> {
        self.check(prompts)?;
        let (mut count, mut calibration) = (usize::from(!prompts.is_empty()), 0);
        for wave in self.waves(prompts) {
            count += wave.requests.len();
            if has_long_prompt(&wave) {
                calibration = CALIBRATION_WORDS.len();
            }
        }
        Ok(count + calibration)
    }

    /// Runs the audit, and blocks: call it outside any async runtime. It is an error if the first request fails; later
    /// failures are in the report. `progress` is called at least ten times a second.
    pub fn run(&self, mut progress: impl FnMut(Progress) -> ControlFlow<()>) -> Result<Report> {
        self.run_prompts(&[], &mut progress)
    }

    /// The same, with the runs spread over `prompts`, if there are any. The remote's own prompt is then sent only to
    /// learn what the server takes.
    pub fn run_prompts(
        &self,
        prompts: &[OwnPrompt],
        progress: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        self.check(prompts)?;
        let mut monitor = ProgressMonitor::new(progress, self.runs);
        block_on(async {
            let mut first_run = monitor.wait_for_first(self.remote.first_run()).await?;
            loop {
                match self.run_from(first_run, prompts, &mut monitor).await? {
                    Ending::Report(report) => return Ok(*report),
                    Ending::StartAgain(unstreamed) => first_run = *unstreamed,
                }
            }
        })
    }

    fn check(&self, prompts: &[OwnPrompt]) -> Result<()> {
        check_count("the number of prompts", prompts.len().max(1), MAX_PROMPTS)?;
        check_count("runs", self.runs, MAX_AUDIT_RUNS)?;
        self.remote.parameters().map(drop)
    }

    fn waves(&self, prompts: &[OwnPrompt]) -> Box<dyn Iterator<Item = Wave>> {
        match prompts.len() {
            0 => Box::new(workload::waves(self.runs, self.remote.max_in_flight)),
            count => Box::new(workload::waves_of_prompts(count, self.runs, self.remote.max_in_flight)),
        }
    }

    /// Sends the waves that follow the first run.
    async fn run_from(
        &self,
        first_run: Accepted,
        prompts: &[OwnPrompt],
        monitor: &mut ProgressMonitor<'_>,
    ) -> Result<Ending> {
        let Accepted { body, reply, setup } = first_run;
        let (traffic, mut recorder) = (Traffic::new(&self.remote, prompts, body, &reply)?, Recorder::new(setup));
        let mut waves = self.waves(prompts);
        monitor.progress = Progress { done: 0, total: self.runs };
        if prompts.is_empty() {
            let first_wave = waves.next().expect("there is at least one run");
            recorder.record(&first_wave, vec![(PlannedRequest::Run(Case::MAIN), Ok(reply))], &traffic);
            monitor.progress.done = 1;
        }

        let (mut failed_waves, mut has_tried_unstreamed) = (0, false);
        for mut wave in waves {
            if monitor.is_interrupted || failed_waves == MOST_FAILURES {
                break;
            }
            let planned = wave.requests.len();
            wave.requests.retain(|planned| !matches!(*planned, PlannedRequest::Run(case) if recorder.is_refused(case)));
            monitor.progress.total -= planned - wave.requests.len();
            if wave.requests.iter().all(|&planned| planned == PlannedRequest::Neighbour) {
                continue;
            }
            let results = send_wave(&wave, &traffic, monitor).await;
            if recorder.note_refusal(&results) {
                monitor.progress.done -= 1;
                monitor.progress.total -= 1;
            } else if recorder.record(&wave, results, &traffic) > 0 {
                failed_waves = 0;
            } else if wave.requests.iter().any(|planned| planned.is_run()) {
                failed_waves += 1;
            }
            if recorder.needs_confirmation() && !has_tried_unstreamed {
                has_tried_unstreamed = true;
                let reason = "streamed runs differed in ways that their chunks can explain, so all were made again";
                let unstreamed = without_stream(&self.remote, &traffic.body, &recorder.setup, reason);
                if let Some(unstreamed) = monitor.wait(unstreamed).await.flatten() {
                    return Ok(Ending::StartAgain(unstreamed.into()));
                }
            }
        }
        let mut report = recorder.into_report(monitor.progress.total);
        for untested in &mut report.findings.not_tested {
            if !prompts.is_empty() && workload::FILLER_FACTORS.iter().any(|factor| factor.name == untested.factor) {
                untested.reason = "only an audit without --prompts varies it".into();
            }
        }
        Ok(Ending::Report(report.into()))
    }
}

enum Ending {
    Report(Box<Report>),
    /// The audit must start again from this first run. It isn't streamed, so this happens once at most.
    StartAgain(Box<Accepted>),
}

fn has_long_prompt(wave: &Wave) -> bool {
    wave.requests.iter().any(|planned| matches!(planned, PlannedRequest::Run(Case::Long(_))))
}

async fn send_wave(wave: &Wave, traffic: &Traffic<'_>, monitor: &mut ProgressMonitor<'_>) -> WaveResults {
    if has_long_prompt(wave) {
        monitor.wait(traffic.calibrate()).await;
    }
    let send = async |(place, &planned)| (place, planned, traffic.send(planned, place).await);
    let requests: FuturesUnordered<_> = wave.requests.iter().enumerate().map(send).collect();
    let mut results = monitor.gather(requests, |(_, planned, _)| planned.is_run()).await;
    results.sort_by_key(|&(place, ..)| place);
    results.into_iter().map(|(_, planned, result)| (planned, result)).collect()
}
