use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use base64::prelude::*;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

/// Cargo runs tests in the repository's root. The GPU check runs them in a copy on another machine.
pub fn fixture(path: impl AsRef<Path>) -> PathBuf {
    std::path::absolute("tests/fixtures").unwrap().join(path)
}

/// A fixture's files, to be changed.
pub fn copy_of(fixture_folder: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture(fixture_folder)).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

/// Only so that a fault ends in a failure instead of a hang.
const PATIENCE: Duration = Duration::from_secs(1200);

/// The device that the GPU check names, so that it cannot pass on the CPU.
static DEVICE: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("TEST_DEVICE").ok());

/// The GPU check names one, since a GPU has no tuned kernels for f32.
static DTYPE: LazyLock<String> =
    LazyLock::new(|| std::env::var("TEST_DTYPE").unwrap_or("f32".into()));

/// The widest type that the device has tuned kernels for.
pub fn tuned_dtype() -> &'static str {
    &DTYPE
}

/// How far a log-probability may be from PyTorch's in [`tuned_dtype`].
pub fn tolerance(in_f32: f64) -> f64 {
    if tuned_dtype() == "f32" { in_f32 } else { in_f32.max(0.1) }
}

/// In 16 bits a close call may go the other way, so there only an answer's start must match. Returns
/// how many tokens do.
#[track_caller]
pub fn assert_same_tokens(actual: &[Vec<u8>], expected: &[Vec<u8>], name: &str) -> usize {
    match tuned_dtype() {
        "f32" => assert_eq!(actual, expected, "{name}"),
        _ => assert_eq!(actual.get(..3), expected.get(..3), "{name}"),
    }
    actual.iter().zip(expected).take_while(|(actual, expected)| actual == expected).count()
}

/// The flag that gives [`Server::tiny`] this many blocks of 32 tokens.
pub fn cache_of(blocks: usize) -> String {
    let block_kib = if tuned_dtype() == "f32" { 16 } else { 8 };
    format!("--kv-cache-size {}KiB", blocks * block_kib)
}

/// `pti`, run in the fixtures' folder, with none of the caller's settings.
pub fn pti(args: &str) -> Command {
    let mut command = Command::new(
        std::env::var_os("CARGO_BIN_EXE_pti").unwrap_or(env!("CARGO_BIN_EXE_pti").into()),
    );
    command.args(args.split_whitespace()).current_dir(fixture("")).env_remove("RUST_LOG");
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("PTI_")) {
        command.env_remove(name);
    }
    if let Some(device) = &*DEVICE {
        // Many servers share the GPU, and each would otherwise fill it with its cache.
        command.env("PTI_DEVICE", device).env("PTI_KV_CACHE_SIZE", "64MiB");
    }
    command
}

/// Runs a command to its end, and returns all that it printed.
#[track_caller]
pub fn finish(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{printed}");
    printed
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}

/// A user's message of these parts, or of this text.
pub fn user(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
}

#[track_caller]
pub fn assert_refused((status, body): (u16, Value), expected: u16, cause: &str) {
    assert_eq!(status, expected, "{body}");
    assert_has(body["error"]["message"].as_str().unwrap(), cause);
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE / 20, "it never came to hold");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The values of an f32 tensor in a safetensors file.
pub fn tensor(file: impl AsRef<Path>, name: &str) -> Vec<f32> {
    let bytes = std::fs::read(fixture(file)).unwrap();
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

pub struct Server {
    pub address: String,
    pub startup_log: String,
    pub agent: Agent,
    process: Child,
    log: Mutex<Receiver<String>>,
}

impl Server {
    /// The tiny model in [`tuned_dtype`], with its two direction files.
    pub fn tiny(flags: &str) -> Self {
        let base = "serve --model tiny --directions directions --port 0";
        Self::start(pti(&format!("{base} {flags}")).env("PTI_DTYPE", tuned_dtype())).unwrap()
    }

    /// Fails with the log if the process ends before it listens.
    pub fn start(command: &mut Command) -> Result<Self, String> {
        let mut server = Self::spawn(command);
        while let Some(line) = server.log_line() {
            server.startup_log += &format!("{line}\n");
            if let Some((_, rest)) = line.split_once("listening on http://") {
                server.address = rest.split([' ', '"']).next().unwrap().into();
                assert!(!server.startup_log.contains("failed its check"), "{}", server.startup_log);
                return Ok(server);
            }
        }
        Err(server.startup_log.clone())
    }

    /// It has no address yet.
    pub fn spawn(command: &mut Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let (lines, log) = channel();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        std::thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|l| lines.send(l))
        });
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        Self {
            address: String::new(),
            startup_log: String::new(),
            agent: config.timeout_global(Some(PATIENCE)).build().into(),
            process,
            log: Mutex::new(log),
        }
    }

    pub fn signal(&self, name: &str) {
        finish(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.process.id())]), 0);
    }

    pub fn exit_code(mut self) -> Option<i32> {
        wait_until(|| self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap().code()
    }

    /// A line of Linux's status of the process, in kilobytes.
    pub fn memory(&self, name: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        status.split_once(name).unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Skips the lines before it.
    #[track_caller]
    pub fn log_line_with(&self, part: &str) -> String {
        std::iter::from_fn(|| self.log_line()).find(|line| line.contains(part)).expect(part)
    }

    /// The sum of the samples whose lines start so.
    pub fn metric(&self, name: &str) -> f64 {
        let mut response = self.agent.get(self.url("/metrics")).call().unwrap();
        let text = response.body_mut().read_to_string().unwrap();
        let samples = text.lines().filter(|line| line.starts_with(name));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|a, b| a + b).expect(name)
    }

    /// Sends a chat request's head and `body`, and reads nothing.
    pub fn open(&self, headers: &str, body: &str) -> TcpStream {
        let mut client = TcpStream::connect(&self.address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\n{headers}\r\n\r\n");
        client.write_all((head + body).as_bytes()).unwrap();
        client
    }

    /// Sends a whole request, and reads nothing.
    pub fn begin(&self, request: &Value) -> TcpStream {
        let body = request.to_string();
        self.open(&format!("Connection: close\r\nContent-Length: {}", body.len()), &body)
    }

    pub fn ask(&self, request: &Value) -> (u16, Value) {
        status_and_json(self.post(&request.to_string()))
    }

    pub fn log_line(&self) -> Option<String> {
        self.log.lock().unwrap().recv_timeout(PATIENCE).ok()
    }

    /// A failure on another machine must be understood without a second run.
    fn print_log(&self) {
        let Ok(log) = self.log.lock() else { return };
        let unread = Vec::from_iter(log.iter());
        let fault =
            unread.iter().position(|line| line.contains("panicked") || line.contains("ERROR"));
        let latest = &unread[fault.unwrap_or(unread.len().saturating_sub(10))..];
        eprintln!("The server's log:\n{}{}", self.startup_log, latest.join("\n"));
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> (u16, Value) {
        status_and_json(self.agent.get(self.url(path)).call().unwrap())
    }

    pub fn post(&self, body: &str) -> Response<Body> {
        self.post_to("/v1/chat/completions", body)
    }

    pub fn post_to(&self, path: &str, body: &str) -> Response<Body> {
        self.agent.post(self.url(path)).send(body).unwrap()
    }

    #[track_caller]
    pub fn chat(&self, request: &Value) -> Value {
        let (status, body) = self.ask(request);
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The chunks before `[DONE]`.
    pub fn stream(&self, request: &Value) -> Vec<Value> {
        let mut response = self.post(&with(request, json!({"stream": true})).to_string());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let text = response.body_mut().read_to_string().unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        let events = events.filter(|&event| event != ":");
        events.map(|event| event.strip_prefix("data: ").unwrap().parse().unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            self.print_log();
        }
    }
}

pub fn status_and_json(mut response: Response<Body>) -> (u16, Value) {
    (response.status().as_u16(), response.body_mut().read_json().unwrap())
}

/// `request` with some fields replaced.
pub fn with(request: &Value, fields: Value) -> Value {
    let mut request = request.clone();
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

pub fn image_part(bytes: &[u8], detail: &str) -> Value {
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes));
    json!({"type": "image_url", "image_url": {"url": url, "detail": detail}})
}

pub fn text_of(response: &Value) -> &str {
    response["choices"][0]["message"]["content"].as_str().unwrap()
}

pub fn streamed_text(chunks: &[Value], choice: usize) -> String {
    let deltas = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|c| c["index"] == choice);
    deltas.filter_map(|choice| choice["delta"]["content"].as_str()).collect()
}

/// A request to the tiny model, and PyTorch's greedy answer. `tools/make_fixtures.py` makes them.
#[derive(Deserialize)]
pub struct Case {
    turns: Vec<Vec<String>>,
    detail: String,
    pti: Value,
    #[serde(default)]
    fields: serde_json::Map<String, Value>,
    pub prompt_tokens: usize,
    pub tokens: Vec<u32>,
    pub bytes: Vec<Vec<u8>>,
    pub logprobs: Vec<f64>,
}

pub static CASES: LazyLock<BTreeMap<String, Case>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../fixtures/answers.json")).unwrap());

impl Case {
    pub fn request(&self) -> Value {
        let part = |item: &String| match std::fs::read(fixture(format!("pictures/{item}.png"))) {
            Ok(bytes) => image_part(&bytes, &self.detail),
            Err(_) => json!({"type": "text", "text": item}),
        };
        let message = |turn: &Vec<String>| json!({"role": turn[0], "content": turn[1..].iter().map(part).collect::<Value>()});
        let request = json!({
            "messages": self.turns.iter().map(message).collect::<Value>(),
            "pti": self.pti,
            "temperature": 0,
            "max_tokens": self.tokens.len(),
            "ignore_eos": true,
            "logprobs": true,
        });
        with(&request, self.fields.clone().into())
    }

    /// The response may go on past PyTorch's answer.
    #[track_caller]
    pub fn assert_agrees(&self, response: &Value, in_f32: f64, name: &str) {
        let tolerance = tolerance(in_f32);
        assert_eq!(response["usage"]["prompt_tokens"], self.prompt_tokens, "{name}");
        let (bytes, logprobs): (Vec<_>, Vec<_>) = tokens_of(response).into_iter().unzip();
        let same = assert_same_tokens(&bytes[..self.bytes.len()], &self.bytes, name);
        for (actual, expected) in logprobs.iter().zip(&self.logprobs).take(same) {
            assert!((actual - expected).abs() < tolerance, "{name}: {actual} is not {expected}");
        }
    }

    /// In 16 bits a close call may go the other way, and the answers then part. Returns how many
    /// tokens came before that. The response must have `top_logprobs`, to show that it was close.
    #[track_caller]
    pub fn assert_follows(&self, response: &Value, tolerance: f64, name: &str) -> usize {
        let expected = self.bytes.iter().zip(&self.logprobs);
        let mut same = 0;
        for ((bytes, logprob), (own_bytes, actual)) in expected.zip(tokens_of(response)) {
            assert!((actual - logprob).abs() < tolerance, "{name}: {actual} is not {logprob}");
            if own_bytes != *bytes {
                let top =
                    response["choices"][0]["logprobs"]["content"][same]["top_logprobs"].as_array();
                let passed_over = top.unwrap().iter().find(|token| token["bytes"] == json!(bytes));
                let margin = actual - passed_over.expect(name)["logprob"].as_f64().unwrap();
                assert!(margin < tolerance, "{name}: PyTorch's token lost by {margin}");
                break;
            }
            same += 1;
        }
        same
    }

    /// How far the server is from PyTorch on the first token, which it need not rank first.
    pub fn first_error(&self, server: &Server) -> f64 {
        let response = server.chat(&with(&self.request(), json!({"top_logprobs": 5})));
        let top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array();
        let same = top.unwrap().iter().find(|token| token["bytes"] == json!(self.bytes[0]));
        (same.unwrap()["logprob"].as_f64().unwrap() - self.logprobs[0]).abs()
    }
}

pub fn bytes_of(response: &Value) -> Vec<Vec<u8>> {
    tokens_of(response).into_iter().map(|(bytes, _)| bytes).collect()
}

/// The bytes and the log-probability of each token of a response's first choice.
pub fn tokens_of(response: &Value) -> Vec<(Vec<u8>, f64)> {
    let entries = response["choices"][0]["logprobs"]["content"].as_array().unwrap();
    let token = |entry: &Value| {
        (Vec::deserialize(&entry["bytes"]).unwrap(), entry["logprob"].as_f64().unwrap())
    };
    entries.iter().map(token).collect()
}
