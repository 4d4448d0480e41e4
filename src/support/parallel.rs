//! Runs jobs that mostly wait, each on one of a few threads.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;

/// Starts the jobs in order, and none after a failure.
pub fn in_parallel<T: Sync>(
    jobs: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let take_jobs = || {
        let mut taken = std::iter::from_fn(|| jobs.get(next.fetch_add(1, Relaxed)));
        taken.try_for_each(&work).inspect_err(|_| next.store(jobs.len(), Relaxed))
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads.min(jobs.len())).map(|_| scope.spawn(take_jobs)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("no job panics"))
    })
}

/// As [`in_parallel`], with the results in the order of the jobs.
pub fn map_in_parallel<T: Sync, R: Send + Sync>(
    jobs: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let slots = Vec::from_iter(jobs.iter().map(|job| (job, OnceLock::new())));
    in_parallel(&slots, threads, |(job, result)| work(job).map(|value| _ = result.set(value)))?;
    Ok(slots.into_iter().filter_map(|(_, result)| result.into_inner()).collect())
}
