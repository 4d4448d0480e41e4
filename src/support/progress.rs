//! Progress with the time left: a bar on a terminal, and now and then a line in a log.

use std::io::IsTerminal;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_LINES: u64 = 10;

pub struct Progress {
    bar: ProgressBar,
    done: std::sync::Mutex<u64>,
    total: u64,
}

impl Progress {
    pub fn new(total: usize, unit: &'static str) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}, {eta} left")
            .expect("a valid template");
        let bar = ProgressBar::new(total as u64).with_style(style).with_message(unit);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), done: 0.into(), total: total as u64 }
    }

    /// For printing, which would otherwise run into the bar.
    pub fn hidden<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }

    pub fn advance(&self) {
        let Self { bar, total, .. } = self;
        let mut done = self.done.lock().expect("nothing panics while it is held");
        *done += 1;
        bar.inc(1);
        if !std::io::stderr().is_terminal()
            && (done.is_multiple_of(total.div_ceil(LOG_LINES)) || *done == *total)
        {
            let left = bar.elapsed().mul_f64(total.saturating_sub(*done) as f64 / *done as f64);
            tracing::info!("{done}/{total} {}, {} left", bar.message(), HumanDuration(left));
        }
    }
}
