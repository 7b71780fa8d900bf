//! Progress on standard error: a bar on a terminal, and elsewhere a line now and then.

use std::io::{self, IsTerminal};
use std::ops::{ControlFlow, Deref};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};
use samebits::audit::Progress;

use super::output;

/// The wait for the first line, and the longest between two. Each wait is twice the last.
const FIRST_WAIT: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// Counts things until it is dropped.
pub struct Bar {
    bar: ProgressBar,
    /// The thread that writes lines, which ends when the sender is dropped.
    writer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Bar {
    pub fn new(total: Option<u64>, unit: &'static str) -> Self {
        let bar = match total {
            Some(total) => {
                styled(ProgressBar::new(total), &format!("{{bar:30}} {{pos}}/{{len}} {unit}, {{eta}} left {{msg}}"))
            }
            None => styled(ProgressBar::no_length(), &format!("{{spinner}} {{pos}} {unit} in {{elapsed}} {{msg}}")),
        };
        let writer = (!io::stderr().is_terminal()).then(|| {
            let ((sender, ended), bar) = (mpsc::channel(), bar.clone());
            (sender, thread::spawn(move || write_lines(&bar, unit, &ended)))
        });
        Self { bar, writer }
    }

    /// One that shows nothing.
    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), writer: None }
    }

    /// Clears the bar, or writes the summary.
    pub fn end(&mut self) {
        if let Some((sender, writer)) = self.writer.take() {
            drop(sender);
            // It only writes to standard error, so there is nowhere to report that it failed.
            let _ = writer.join();
        }
        self.bar.finish_and_clear();
    }
}

impl Deref for Bar {
    type Target = ProgressBar;

    fn deref(&self) -> &ProgressBar {
        &self.bar
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.end();
    }
}

/// Work that ends before the first line gets no summary either.
fn write_lines(bar: &ProgressBar, unit: &str, ended: &Receiver<()>) {
    let count = || {
        let total = bar.length().map(|total| format!(" of {total}")).unwrap_or_default();
        format!("{}{total} {unit} in {}", bar.position(), FormattedDuration(bar.elapsed()))
    };
    let mut wait = FIRST_WAIT;
    while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
        output::note(format_args!("progress: {}", count()));
        wait = LONGEST_WAIT.min(2 * wait);
    }
    if wait != FIRST_WAIT {
        output::note(format_args!("ended after {}", count()));
    }
}

pub fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A callback that counts `unit`s until it is dropped, and stops the job on Ctrl-C.
pub fn callback(unit: &'static str) -> impl FnMut(Progress) -> ControlFlow<()> {
    output::catch_interrupts();
    let bar = Bar::new(Some(0), unit);
    move |Progress { done, total }| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        if output::interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
