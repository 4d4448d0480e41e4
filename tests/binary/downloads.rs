//! Fetching a model, from a stand-in for the hub.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Barrier, LazyLock, Mutex};

use sha2::{Digest, Sha256};

use crate::harness::{CASES, Server, fixture, pti, wait_until};
use crate::installing::assert_advises;
use crate::stand_in::{Call, stand_in};

static WEIGHTS: LazyLock<Vec<u8>> =
    LazyLock::new(|| std::fs::read(fixture("tiny/model.safetensors")).unwrap());
static HASH: LazyLock<String> = LazyLock::new(|| format!("{:x}", Sha256::digest(&*WEIGHTS)));

const TOKEN: &str = "hf_secret";

/// What befalls one request for the weights.
#[derive(Clone)]
enum Fault {
    Cut,
    Stall,
    Busy,
    ErrorPage(u16),
    /// An error page that comes as a success, and does not say how long it is.
    PageOfNoLength,
    IgnoresRange,
    WrongByte,
    WaitsFor(Arc<Barrier>),
}

/// Like the real one, it sends clients to a store on another host for large files.
struct Hub {
    url: String,
    store: Arc<Mutex<Store>>,
    home: tempfile::TempDir,
}

#[derive(Default)]
struct Store {
    faults: VecDeque<Fault>,
    /// The byte that each request asked to start from.
    starts: Vec<usize>,
    saw_a_token: bool,
}

impl Hub {
    fn new(faults: impl Into<VecDeque<Fault>>) -> Self {
        let store = Arc::new(Mutex::new(Store { faults: faults.into(), ..Store::default() }));
        let shared = store.clone();
        let store_url = stand_in(move |call| answer_as_store(call, &shared));
        let url = stand_in(move |call| answer_as_hub(call, &store_url));
        Self { url, store, home: tempfile::tempdir().unwrap() }
    }

    fn serve(&self, model: &str) -> Command {
        let mut command =
            pti(&format!("serve --port 0 --dtype f32 --directions directions --model {model}"));
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HF_")) {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home.path()).env("NO_PROXY", "*");
        command
    }

    fn blob(&self, suffix: &str) -> PathBuf {
        self.home.path().join(format!("hub/models--owner--tiny/blobs/{}{suffix}", *HASH))
    }

    fn starts(&self) -> Vec<usize> {
        self.store.lock().unwrap().starts.clone()
    }
}

fn answer_as_hub(mut call: Call, store: &str) {
    let name = call.path.rsplit('/').next().unwrap();
    let commit = format!("X-Repo-Commit: {}", "a".repeat(40));
    let has_token = call.headers.get("authorization") == Some(&format!("Bearer {TOKEN}"));
    let (status, headers, body) = match (call.path.split('/').nth(2).unwrap(), name) {
        _ if !has_token && call.headers.contains_key("authorization") => {
            (401, String::new(), Vec::new())
        }
        ("gated", _) if !has_token => (403, String::new(), Vec::new()),
        ("tiny" | "gated", "model.safetensors") => {
            let file = format!("X-Linked-ETag: \"{}\"\nX-Linked-Size: {}", *HASH, WEIGHTS.len());
            (302, format!("{commit}\n{file}\nLocation: {store}/weights"), Vec::new())
        }
        ("tiny" | "gated", _) => match std::fs::read(fixture("tiny").join(name)) {
            Ok(bytes) => (200, format!("{commit}\nETag: \"{name}\""), bytes),
            Err(_) => (404, commit, Vec::new()),
        },
        _ => (401, String::new(), Vec::new()),
    };
    call.reply(status, &headers, body);
}

fn answer_as_store(mut call: Call, store: &Mutex<Store>) {
    let range = call.headers.get("range");
    let start = range.map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap());
    let fault = {
        let mut store = store.lock().unwrap();
        store.starts.push(start);
        store.saw_a_token |= call.headers.contains_key("authorization");
        store.faults.pop_front()
    };
    let status = if range.is_some() { 206 } else { 200 };
    let rest = &WEIGHTS[start..];
    match fault {
        None => call.reply(status, "", rest),
        Some(Fault::Busy) => call.reply(429, "Retry-After: 0", ""),
        Some(Fault::ErrorPage(status)) => call.reply(status, "", "<html>Try later</html>"),
        Some(Fault::PageOfNoLength) => call.send(b"HTTP/1.0 200 OK\r\n\r\n<html>Log in</html>"),
        Some(Fault::IgnoresRange) => call.reply(200, "", &*WEIGHTS),
        Some(Fault::WrongByte) => call.reply(status, "", [&[!rest[0]], &rest[1..]].concat()),
        Some(Fault::WaitsFor(barrier)) => {
            barrier.wait();
            call.reply(status, "", rest);
        }
        Some(fault @ (Fault::Cut | Fault::Stall)) => {
            call.send_head(status, "", rest.len());
            call.send(&rest[..1000]);
            if matches!(fault, Fault::Stall) {
                call.wait_for_the_client_to_leave();
            }
        }
    }
}

#[track_caller]
fn assert_serves(command: &mut Command) {
    let server = Server::start(command).unwrap();
    let case = &CASES["all four"];
    case.assert_agrees(&server.chat(&case.request()), 0.005, "downloaded");
}

/// A port that was just free.
fn no_network() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn a_download_goes_on_from_where_it_was_after_each_setback() {
    use Fault::*;
    for (faults, starts) in [
        (vec![Cut; 20], Vec::from_iter((0..=20).map(|cuts| cuts * 1000))),
        (vec![Stall], vec![0, 1000]),
        (vec![Busy; 10], vec![0; 11]),
        (vec![Cut, ErrorPage(503), ErrorPage(200)], vec![0, 1000, 1000, 1000]),
        (vec![PageOfNoLength, Cut, PageOfNoLength], vec![0, 0, 1000, 1000]),
        (vec![Cut, IgnoresRange], vec![0, 1000]),
        (vec![Cut, WrongByte], vec![0, 1000, 0]),
    ] {
        let hub = Hub::new(faults);
        assert_serves(hub.serve("owner/tiny").env("HF_HUB_DOWNLOAD_TIMEOUT", "5"));
        assert_eq!(hub.starts(), starts);
        assert!(std::fs::read(hub.blob("")).unwrap() == *WEIGHTS);
    }
}

#[test]
fn what_is_not_the_file_is_never_kept() {
    for (faults, advice) in [
        (vec![Fault::ErrorPage(404)], "404 Not Found"),
        (vec![Fault::WrongByte; 2], "does not have the hash"),
    ] {
        let hub = Hub::new(faults);
        assert_advises(Server::start(&mut hub.serve("owner/tiny")), advice);
        assert!(!hub.blob("").exists());
        assert_serves(&mut hub.serve("owner/tiny"));
    }
}

#[test]
fn a_killed_download_resumes_and_then_needs_no_network() {
    let hub = Hub::new([Fault::Stall]);
    let cut_off = || Server::start(hub.serve("owner/tiny").env("HF_ENDPOINT", no_network()));
    assert_advises(cut_off(), "Check the network, or give --model a folder");
    let killed = Server::spawn(&mut hub.serve("owner/tiny"));
    wait_until(|| hub.blob(".incomplete").metadata().is_ok_and(|file| file.len() == 1000));
    drop(killed);
    let offline = Server::start(hub.serve("owner/tiny").env("HF_HUB_OFFLINE", "1"));
    assert_advises(offline, "unset HF_HUB_OFFLINE");
    assert_serves(&mut hub.serve("owner/tiny"));
    assert_eq!(hub.starts(), [0, 1000]);
    assert_serves(hub.serve("owner/tiny").env("HF_ENDPOINT", no_network()));
}

#[test]
fn a_second_process_waits_for_the_first() {
    let barrier = Arc::new(Barrier::new(2));
    let hub = Hub::new([Fault::WaitsFor(barrier.clone())]);
    let first = Server::spawn(&mut hub.serve("owner/tiny"));
    wait_until(|| hub.starts().len() == 1);
    let second = Server::spawn(&mut hub.serve("owner/tiny"));
    second.log_line_with("waiting for another process");
    barrier.wait();
    for server in [first, second] {
        server.log_line_with("listening");
    }
    assert_eq!(hub.starts(), [0]);
}

#[test]
fn a_mistyped_or_gated_model() {
    let hub = Hub::new([]);
    assert_advises(Server::start(&mut hub.serve("owner/tyni")), "Check the name");
    assert_advises(Server::start(&mut hub.serve("owner/gated")), "set HF_TOKEN");
    assert_serves(hub.serve("owner/gated").env("HF_TOKEN", TOKEN));
    assert!(!hub.store.lock().unwrap().saw_a_token);
}

#[test]
fn an_expired_token_stops_only_a_gated_model() {
    let hub = Hub::new([]);
    std::fs::write(hub.home.path().join("token"), "hf_expired").unwrap();
    assert_serves(&mut hub.serve("owner/tiny"));
    assert_advises(Server::start(&mut hub.serve("owner/gated")), "set HF_TOKEN");
}

#[test]
fn a_mirror_may_redirect_to_the_hub_and_a_tilde_is_the_home_folder() {
    let hub = Hub::new([]);
    let target = hub.url.clone();
    let mirror = stand_in(move |mut call| {
        let location = format!("Location: {target}{}", call.path);
        call.reply(308, &location, "");
    });
    let mut command = hub.serve("owner/tiny");
    assert_serves(
        command.env("HF_ENDPOINT", mirror).env("HOME", hub.home.path()).env("HF_HOME", "~/"),
    );
    assert!(hub.blob("").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk() {
    let hub = Hub::new([]);
    std::fs::create_dir_all(hub.blob("").parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/dev/full", hub.blob(".incomplete")).unwrap();
    assert_advises(
        Server::start(&mut hub.serve("owner/tiny")),
        "No space left on device (os error 28). Make room",
    );
}
