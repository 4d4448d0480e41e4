//! Asks an outside service again, after a failure that may pass.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// Seconds before each further try, unless the service says how long to wait.
pub const BRIEFLY: &[f32] = &[0.2, 0.5, 2.0, 5.0];
pub const PATIENTLY: &[f32] = &[0.2, 0.5, 2.0, 5.0, 15.0, 30.0, 60.0];

/// A service that says when to come back is believed this many times, and for this long each time.
const MOST_WAITS: usize = 30;
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub enum Setback {
    Lasting(anyhow::Error),
    /// With how long the service asked us to wait, if it did.
    Passing(anyhow::Error, Option<Duration>),
}

impl Setback {
    /// Of a response that is no success.
    pub fn of_status(status: StatusCode, headers: &HeaderMap, cause: anyhow::Error) -> Self {
        let is_busy =
            [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
        match is_busy || status.is_server_error() {
            true => Self::Passing(cause, asked_wait(headers)),
            false => Self::Lasting(cause),
        }
    }
}

impl From<anyhow::Error> for Setback {
    fn from(cause: anyhow::Error) -> Self {
        Self::Lasting(cause)
    }
}

pub fn with_retries<T>(
    pauses: &[f32],
    mut attempt: impl FnMut() -> Result<T, Setback>,
) -> Result<T> {
    let mut pauses = pauses.iter().copied().map(Duration::from_secs_f32);
    let mut waits = 0;
    loop {
        let pause = match attempt() {
            Ok(done) => return Ok(done),
            Err(Setback::Lasting(cause)) => return Err(cause),
            Err(Setback::Passing(cause, None)) => pauses.next().ok_or(cause)?,
            Err(Setback::Passing(cause, Some(wait))) => {
                waits += 1;
                if waits > MOST_WAITS || wait > LONGEST_WAIT {
                    return Err(cause.context(format!("told to wait {} s", wait.as_secs())));
                }
                tracing::info!("waiting {wait:.0?}, as the service asks");
                wait
            }
        };
        std::thread::sleep(pause);
    }
}

/// `Retry-After` is seconds or a date. Hugging Face's hub gives the seconds as `t` in `RateLimit`.
fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let until_reset = || {
        // The hub sends it with every response, and `r` is how many requests remain.
        let fields = Vec::from_iter(header("ratelimit")?.split(';').map(str::trim));
        fields.iter().find_map(|field| field.strip_prefix("t=")).filter(|_| fields.contains(&"r=0"))
    };
    let text = header(RETRY_AFTER.as_str()).or_else(until_reset)?.trim();
    match httpdate::parse_http_date(text) {
        Ok(date) => Some(date.duration_since(SystemTime::now()).unwrap_or_default()),
        Err(_) => Duration::try_from_secs_f64(text.parse().ok()?).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_in_each_form() {
        let wait = |name: &'static str, value: &str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            asked_wait(&headers).map(|wait| wait.as_secs_f64())
        };
        assert_eq!(wait("retry-after", "120"), Some(120.0));
        assert_eq!(wait("retry-after", "0.5"), Some(0.5));
        assert_eq!(wait("retry-after", "Fri, 31 Dec 1999 23:59:59 GMT"), Some(0.0));
        assert!(wait("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT").unwrap() > 1e9);
        assert_eq!(wait("ratelimit", r#""resolvers";r=0;t=55"#), Some(55.0));
        assert_eq!(wait("ratelimit", r#""resolvers";r=2999;t=55"#), None);
        for nonsense in ["-1", "soon", "NaN", "1e300"] {
            assert_eq!(wait("retry-after", nonsense), None);
        }
    }
}
