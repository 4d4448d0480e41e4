//! Threads that stay warm between the small products of a decode step, and sleep when idle.
//!
//! A decode step is hundreds of operations of some tens of microseconds each. A pool that puts
//! its threads to sleep between them spends as long waking them as working.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::memory::Workspace;

const STAY_WARM: Duration = Duration::from_millis(2);

pub struct Pool {
    /// Scratch memory that no operation is using. There are as many as have run at once.
    workspaces: Mutex<Vec<Workspace>>,
    shared: Arc<Shared>,
    /// Locked for the length of a job, so that there is only ever one.
    workers: Mutex<Vec<Thread>>,
    threads: usize,
}

#[derive(Default)]
struct Shared {
    /// Points at a [`Job`] on the stack of `run`, for as long as `unfinished` is above zero.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

struct Job<'a> {
    tasks: usize,
    task: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    /// `threads` counts the caller of [`Pool::run`], which works too.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self {
            workspaces: Mutex::default(),
            shared: Arc::default(),
            workers: Mutex::default(),
            threads,
        };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("kernel-{index}"));
            let worker = builder.spawn(move || shared.serve())?;
            pool.workers.get_mut().expect("not shared yet").push(worker.thread().clone());
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn take_workspace(&self) -> Workspace {
        self.workspaces.lock().expect("nothing panics while it is held").pop().unwrap_or_default()
    }

    pub fn return_workspace(&self, workspace: Workspace) {
        self.workspaces.lock().expect("nothing panics while it is held").push(workspace);
    }

    /// Calls `task` once with each index below `tasks`. A task must not call `run`.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.threads == 1 {
            return (0..tasks).for_each(task);
        }
        let shared = &self.shared;
        let workers = self.workers.lock().expect("no job runs after one has panicked");
        let job = Job { tasks, task: &task };
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, Release);
        workers.iter().for_each(Thread::unpark);
        while shared.run_one_task() {}
        while shared.unfinished.load(Acquire) > 0 {
            // On a busy machine, the thread that we wait for may need this core.
            thread::yield_now();
        }
        assert!(!shared.panicked.load(Relaxed), "a kernel panicked");
    }

    pub fn run_each<T>(
        &self,
        items: impl ExactSizeIterator<Item = T> + Send,
        task: impl Fn(T) + Sync,
    ) {
        let count = items.len();
        let items = Mutex::new(items);
        self.run(count, |_| {
            let item = items.lock().ok().and_then(|mut items| items.next());
            task(item.expect("one item for each task"));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        let workers = self.workers.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner());
        workers.iter().for_each(Thread::unpark);
    }
}

impl Shared {
    fn serve(&self) {
        let mut last_work = Instant::now();
        while !self.closed.load(Acquire) {
            if self.run_one_task() {
                last_work = Instant::now();
            } else if last_work.elapsed() < STAY_WARM {
                thread::yield_now();
            } else {
                thread::park();
                last_work = Instant::now();
            }
        }
    }

    fn run_one_task(&self) -> bool {
        let claim = self.unclaimed.fetch_update(AcqRel, Acquire, |left| left.checked_sub(1));
        let Ok(left) = claim else { return false };
        // SAFETY: the claimed task keeps `unfinished` above zero, so `run` has not returned, and
        // the claim synchronised with the store that published the job.
        let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
        // Unwinding past the count below would leave `run` waiting, or free a job still in use.
        if catch_unwind(AssertUnwindSafe(|| (job.task)(job.tasks - left))).is_err() {
            self.panicked.store(true, Relaxed);
        }
        self.unfinished.fetch_sub(1, Release);
        true
    }
}
