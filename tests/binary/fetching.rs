//! Images by URL, from a host that the test starts on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::harness::{Server, assert_refused, image_part, pti, tokens_of, user, with};

const WIDE: &[u8] = include_bytes!("../fixtures/pictures/wide.png");
const TALL: &[u8] = include_bytes!("../fixtures/pictures/tall.png");

pub struct Host {
    port: u16,
    connections: Arc<AtomicUsize>,
}

impl Host {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connections = Arc::default();
        let host = Self {
            port: listener.local_addr().unwrap().port(),
            connections: Arc::clone(&connections),
        };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Relaxed);
                std::thread::spawn(move || answer(client));
            }
        });
        host
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://localhost:{}/{path}", self.port)
    }
}

fn answer(mut client: TcpStream) -> std::io::Result<()> {
    let lines = BufReader::new(client.try_clone()?).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let path = &head[0].split(' ').nth(1).unwrap()[1..];
    let mut send = |head: &str, body: &[u8]| {
        client.write_all(
            &[format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n").as_bytes(), body].concat(),
        )
    };
    match path {
        "text.pt?token=secret" => send("200 OK", include_bytes!("../fixtures/authors/text.pt")),
        "wide" => send("200 OK\r\nContent-Type: text/plain", WIDE),
        "tall" => send("200 OK", TALL),
        "page" => send("200 OK", b"<!doctype html>"),
        "huge" => send("200 OK\r\nContent-Length: 99999999999", b""),
        "cut" => send("200 OK\r\nContent-Length: 999", b"GIF"),
        "endless" | "dribble" => {
            send("200 OK", b"")?;
            loop {
                client.write_all(&vec![0; if path == "endless" { 1 << 16 } else { 1 }])?;
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        "stall" => std::io::copy(&mut client, &mut std::io::sink()).map(drop),
        _ => match path.strip_prefix("to/") {
            Some(next) if next.contains(':') => {
                send(&format!("302 Found\r\nLocation: {next}"), b"")
            }
            Some(next) => send(&format!("307 Moved\r\nLocation: /{next}"), b""),
            None => send("404 Not Found", WIDE),
        },
    }
}

fn asking_about(urls: &[&str]) -> Value {
    user(urls.iter().map(|url| json!({"type": "image_url", "image_url": url})).collect())
}

#[test]
fn fetched_images_keep_their_order_and_read_as_sent_ones() {
    let server = Server::tiny("--fetch-hosts LOCALHOST --max-fetch-redirects 2");
    let host = Host::start();
    let [wide, tall] = [WIDE, TALL]
        .map(|bytes| image_part(bytes, "auto")["image_url"]["url"].as_str().unwrap().to_owned());
    let answer = |urls: &[&str], salt| {
        let fields =
            json!({"logprobs": true, "temperature": 0, "max_tokens": 4, "cache_salt": salt});
        tokens_of(&server.chat(&with(&asking_about(urls), fields)))
    };
    let fetched = answer(&[&host.url("to/to/wide"), &wide, &host.url("tall")], "a");
    assert_eq!(fetched, answer(&[&wide, &wide, &tall], "b"));
    assert_ne!(fetched, answer(&[&tall, &wide, &wide], "c"));
}

#[test]
fn a_host_that_misbehaves_is_a_400_with_the_reason() {
    let host = Host::start();
    let size = WIDE.len() * 3 / 2;
    let server = Server::tiny(&format!(
        "--fetch-hosts localhost --max-fetch-redirects 2 --max-fetch-size {size}"
    ));
    let elsewhere = format!("http://127.0.0.1:{}/wide", host.port);
    for (path, cause) in [
        ("absent", "answered 404"),
        ("page", "it is a web page"),
        ("huge", "larger than"),
        ("endless", "larger than"),
        ("cut", "cannot be fetched"),
        ("to/to/to/wide", "redirects more than 2 times"),
        (&format!("to/{elsewhere}"), "after a redirect, 127.0.0.1 is not in --fetch-hosts"),
        ("to/file:///absent.png", "cannot be fetched"),
    ] {
        assert_refused(server.ask(&asking_about(&[&host.url(path)])), 400, cause);
    }
    assert_refused(server.ask(&asking_about(&[&elsewhere])), 400, "not in --fetch-hosts");
    assert_refused(
        server.ask(&asking_about(&[&*host.url("wide"); 2])),
        400,
        "images are larger than",
    );

    let impatient = Server::tiny("--fetch-hosts localhost --fetch-timeout 0.2");
    for path in ["stall", "dribble"] {
        assert_refused(impatient.ask(&asking_about(&[&host.url(path)])), 400, "within 200ms");
    }
}

#[test]
fn a_private_address_is_never_connected_to_however_it_is_spelt() {
    let host = Host::start();
    let mut command = pti("serve --model tiny --port 0");
    let server =
        Server::start(command.env("http_proxy", host.url("")).env("no_proxy", "")).unwrap();
    for name in [
        "localhost",
        "127.0.0.1",
        "127.1",
        "2130706433",
        "0x7f.0.0.1",
        "[::ffff:127.0.0.1]",
        "user@localhost",
    ] {
        for scheme in ["http", "HTTPS"] {
            let url = format!("{scheme}://{name}:{}/wide", host.port);
            assert_refused(server.ask(&asking_about(&[&url])), 400, "not public");
        }
    }
    let off = Server::tiny("--fetch-images false --fetch-hosts localhost");
    assert_refused(off.ask(&asking_about(&[&host.url("wide")])), 400, "fetching is off");
    assert_eq!(host.connections.load(Relaxed), 0);
}
