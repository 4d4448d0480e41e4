//! Bounds the queue, in requests and in bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::http::StatusCode;
use bytesize::ByteSize;

use super::Settings;
use super::error::ApiError;

pub struct Admission {
    /// Counts each request from when its body has arrived until the engine is done with it.
    requests: AtomicUsize,
    bytes: AtomicUsize,
    most_waiting: usize,
    most_bytes: ByteSize,
}

/// One request's place in the queue and the bytes that it holds. Dropping it gives both back.
pub struct Ticket {
    admission: Arc<Admission>,
    bytes: usize,
    is_counted: bool,
}

impl Admission {
    pub fn new(settings: &Settings) -> Self {
        Self {
            requests: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            most_waiting: settings.max_queue.get(),
            most_bytes: settings.max_queued_bytes,
        }
    }

    /// `running` is how many requests the engine is working on.
    pub fn waiting(&self, running: usize) -> usize {
        self.requests.load(Relaxed).saturating_sub(running)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Refuses a request before its body is read if the queue is full. The ticket takes no place in
    /// the queue until `join_queue`, so that slow uploads cannot fill it.
    pub fn ticket(self: &Arc<Self>, running: usize) -> Result<Ticket, ApiError> {
        self.check_length(self.waiting(running))?;
        Ok(Ticket { admission: self.clone(), bytes: 0, is_counted: false })
    }

    fn check_length(&self, ahead: usize) -> Result<(), ApiError> {
        if ahead < self.most_waiting {
            return Ok(());
        }
        Err(busy(format!("its limit of {} waiting requests", self.most_waiting)))
    }
}

impl Ticket {
    pub fn join_queue(&mut self, running: usize) -> Result<(), ApiError> {
        self.is_counted = true;
        let before = self.admission.requests.fetch_add(1, Relaxed);
        self.admission.check_length(before.saturating_sub(running))
    }

    /// A request that is alone may pass the limit, since trying again would not help it.
    pub fn add(&mut self, bytes: usize) -> Result<(), ApiError> {
        let Admission { bytes: all, most_bytes, .. } = &*self.admission;
        self.bytes += bytes;
        let all = all.fetch_add(bytes, Relaxed) + bytes;
        if all as u64 <= most_bytes.0 || all == self.bytes {
            return Ok(());
        }
        Err(busy(format!("its limit of {most_bytes} for open requests")))
    }

    /// Changes the bytes that the ticket holds to this total.
    pub fn replace(&mut self, bytes: usize) -> Result<(), ApiError> {
        let freed = self.bytes.saturating_sub(bytes);
        self.admission.bytes.fetch_sub(freed, Relaxed);
        self.bytes -= freed;
        if bytes > self.bytes { self.add(bytes - self.bytes) } else { Ok(()) }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.admission.bytes.fetch_sub(self.bytes, Relaxed);
        self.admission.requests.fetch_sub(self.is_counted.into(), Relaxed);
    }
}

fn busy(limit: String) -> ApiError {
    let message = format!("the server has reached {limit}. Try again shortly");
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
}
