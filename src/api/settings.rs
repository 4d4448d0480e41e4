//! Who may use the server, and its limits.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use axum::http::HeaderValue;
use bytesize::ByteSize;
use clap::{ArgAction, value_parser};

use super::access::Key;
use super::origins::origin;
use crate::prompt::ImageFile;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// A key that clients must send. Repeat the flag, or separate several with commas
    #[arg(
        long,
        env = "PTI_API_KEY",
        value_name = "KEY",
        value_delimiter = ',',
        hide_env_values = true
    )]
    pub api_key: Vec<Key>,

    /// Listen beyond this machine with no --api-key, as behind a gateway that checks keys itself
    #[arg(long, env = "PTI_ALLOW_NO_KEY", value_name = "BOOL", default_value_t = false, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub allow_no_key: bool,

    /// An origin whose pages may call the server, such as https://app.example, or *
    #[arg(long, env = "PTI_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    pub cors_origin: Vec<HeaderValue>,

    /// Whether / serves the playground
    #[arg(long, env = "PTI_PLAYGROUND", value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub playground: bool,

    /// How long a stream is silent before a comment is sent. 0 sends none
    #[arg(long, env = "PTI_STREAM_KEEP_ALIVE", value_name = "SECONDS", default_value = "15", value_parser = seconds)]
    pub stream_keep_alive: Duration,

    /// How long open requests get to finish after SIGTERM
    #[arg(long, env = "PTI_GRACE_PERIOD", value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub grace_period: Duration,

    /// How long a client may take over its headers, take over its body, or leave its answer unread
    #[arg(long, env = "PTI_REQUEST_TIMEOUT", value_name = "SECONDS", default_value = "120", value_parser = deadline)]
    pub request_timeout: Duration,

    /// How long a request may take, from its arrival to its last token [default: no limit]
    #[arg(long, env = "PTI_MAX_REQUEST_TIME", value_name = "SECONDS", value_parser = deadline)]
    pub max_request_time: Option<Duration>,

    /// The largest request body
    #[arg(long, env = "PTI_MAX_BODY_SIZE", value_name = "BYTES", default_value = "64MiB")]
    pub max_body_size: ByteSize,

    /// The deepest nesting of a request's JSON
    #[arg(long, env = "PTI_MAX_JSON_DEPTH", value_name = "N", default_value_t = 120, value_parser = value_parser!(u8).range(1..=127))]
    pub max_json_depth: u8,

    /// The most values in a request's JSON
    #[arg(long, env = "PTI_MAX_JSON_VALUES", value_name = "N", default_value_t = 500_000)]
    pub max_json_values: usize,

    /// The deepest nesting of the JSON of an answer's schema
    #[arg(long, env = "PTI_MAX_SCHEMA_DEPTH", value_name = "N", default_value_t = 64)]
    pub max_schema_depth: usize,

    /// The largest schema of an answer
    #[arg(long, env = "PTI_MAX_SCHEMA_SIZE", value_name = "BYTES", default_value = "256KiB")]
    pub max_schema_size: ByteSize,

    /// The most images in a request
    #[arg(long, env = "PTI_MAX_IMAGES", value_name = "N", default_value_t = 256)]
    pub max_images: usize,

    /// The most pixels in an image as it is sent. A request's images may have four times that in all
    #[arg(long, env = "PTI_MAX_INPUT_PIXELS", value_name = "N", default_value_t = ImageFile::MOST_PIXELS)]
    pub max_input_pixels: u64,

    /// The most requests that wait their turn
    #[arg(long, env = "PTI_MAX_QUEUE", value_name = "N", default_value = "1024")]
    pub max_queue: NonZeroUsize,

    /// The most memory for the bodies, pictures, schemas and unread answers of open requests
    #[arg(long, env = "PTI_MAX_QUEUED_BYTES", value_name = "BYTES", default_value = "2GiB")]
    pub max_queued_bytes: ByteSize,

    /// The most memory for recent answers of /v1/responses, which clients may refer to. 0 keeps none
    #[arg(long, env = "PTI_MAX_STORED_BYTES", value_name = "BYTES", default_value = "64MiB")]
    pub max_stored_bytes: ByteSize,

    #[command(flatten)]
    pub fetching: Fetching,
}

impl Settings {
    /// Refuses to be open to a network unless that is meant.
    pub fn check_listening_on(&self, address: SocketAddr) -> anyhow::Result<()> {
        anyhow::ensure!(
            address.ip().to_canonical().is_loopback()
                || !self.api_key.is_empty()
                || self.allow_no_key,
            "anyone who can reach {address} could use this server. Set --api-key (PTI_API_KEY), \
             or if that is meant, --allow-no-key (PTI_ALLOW_NO_KEY=true)"
        );
        Ok(())
    }
}

#[derive(Clone, clap::Args)]
pub struct Fetching {
    /// Whether images may be given by http and https URLs
    #[arg(long, env = "PTI_FETCH_IMAGES", value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub fetch_images: bool,

    /// The only hosts to fetch from. They may be private [default: any with a public address]
    #[arg(long, env = "PTI_FETCH_HOSTS", value_name = "HOST", value_delimiter = ',', value_parser = url::Host::parse)]
    pub fetch_hosts: Vec<url::Host>,

    /// How long fetching a request's images may take
    #[arg(long, env = "PTI_FETCH_TIMEOUT", value_name = "SECONDS", default_value = "30", value_parser = deadline)]
    pub fetch_timeout: Duration,

    /// The most that is fetched for a request
    #[arg(long, env = "PTI_MAX_FETCH_SIZE", value_name = "BYTES", default_value = "64MiB")]
    pub max_fetch_size: ByteSize,

    /// The most redirects that are followed for an image
    #[arg(long, env = "PTI_MAX_FETCH_REDIRECTS", value_name = "N", default_value_t = 5)]
    pub max_fetch_redirects: usize,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number of seconds, up to a million")
}

fn deadline(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or("it must be above 0")
}
