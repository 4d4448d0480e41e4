//! Keys, origins and salts.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_refused, finish, pti, status_and_json, user, with,
};
use crate::limits::read_all;

#[test]
fn a_key_is_needed_everywhere_but_on_the_probes_and_is_never_logged() {
    let mut command =
        pti("serve --model tiny --port 0 --api-key first-secret --api-key second-secret");
    let server = Server::start(command.env("RUST_LOG", "trace")).unwrap();
    let post = |authorization: &str, body: &str| {
        let request = server.agent.post(server.url("/v1/chat/completions"));
        status_and_json(request.header("authorization", authorization).send(body).unwrap())
    };
    let body = user(json!("Hi")).to_string();
    for right in ["Bearer first-secret", "bearer  second-secret"] {
        assert_eq!(post(right, &body).0, 200);
    }
    for wrong in ["Bearer first-secre", "Bearer first-secret1", "Basic first-secret", "Bearer ", ""]
    {
        assert_eq!(post(wrong, &body).1["error"]["code"], "invalid_api_key");
    }
    // The refusal reaches a client that sends a large body before it reads.
    assert_refused(post("Bearer no", &" ".repeat(30 << 20)), 401, "is wrong");
    for path in ["/v1/models", "/v1/models/tiny", "/v1/responses", "/health/"] {
        assert_refused(server.get(path), 401, "needs an API key");
    }
    for path in ["/", "/health", "/metrics", "/openapi.json"] {
        assert_eq!(server.agent.get(server.url(path)).call().unwrap().status(), 200);
    }
    server.signal("TERM");
    let log =
        server.startup_log.clone() + &String::from_iter(std::iter::from_fn(|| server.log_line()));
    assert!(log.contains("status=401") && !log.contains("-secre"));
}

#[test]
fn neither_the_help_nor_a_broken_config_shows_a_key() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("c"), "port = 0\napi_key = \"my-secret").unwrap();
    let error = finish(pti("serve --config").arg(folder.path().join("c")), 1);
    assert_has(&error, "line 2");
    let help = finish(pti("serve --help").env("PTI_API_KEY", "my-secret"), 0);
    assert!(!(error + &help).contains("my-secret"));
}

#[test]
fn listening_beyond_loopback_takes_a_key_or_a_setting() {
    // The refusal comes before the model, which is absent, so nothing is ever served.
    for (flags, is_refused) in [
        ("--host 0.0.0.0", true),
        ("--host 0.0.0.0 --allow-no-key false", true),
        ("--host 0.0.0.0 --allow-no-key", false),
        ("--host 0.0.0.0 --api-key k", false),
        ("", false),
    ] {
        let printed = finish(&mut pti(&format!("serve --model ./absent --port 0 {flags}")), 1);
        assert_eq!(printed.contains("Set --api-key"), is_refused, "{printed}");
        assert_eq!(printed.contains("cannot load the model"), !is_refused, "{printed}");
    }
}

#[test]
fn with_no_key_a_browser_gets_in_only_from_the_servers_own_page_or_a_listed_one() {
    let server = Server::tiny("--cors-origin https://app.example");
    let status = |head: &str| {
        let body = user(json!("Hi")).to_string();
        let mut client = TcpStream::connect(&server.address).unwrap();
        let ending = format!(
            "Connection: close\r\nContent-Type: text/plain\r\nContent-Length: {}",
            body.len()
        );
        write!(client, "{}\r\n{ending}\r\n\r\n{body}", head.replace(" | ", "\r\n")).unwrap();
        read_all(client)[9..12].to_owned()
    };
    for (headers, expected) in [
        ("Host: 127.0.0.1:8000", "200"),
        ("Host: gateway.example", "200"),
        ("Host: 127.0.0.1:8000 | Origin: http://127.0.0.1:8000", "200"),
        ("Host: [::1]:8000 | Origin: http://[::1]:8000", "200"),
        ("Host: 192.168.1.5 | Origin: http://192.168.1.5:8080", "200"),
        ("Host: pti | Origin: http://localhost:8080 | Sec-Fetch-Site: same-origin", "200"),
        ("Host: 127.0.0.1:8000 | Origin: https://app.example | Sec-Fetch-Site: cross-site", "200"),
        ("Host: 127.0.0.1:8000 | Origin: chrome-extension://abc", "200"),
        ("Host: 127.0.0.1:8000 | Origin: https://other.example", "403"),
        ("Host: 127.0.0.1:8000 | Origin: http://127.0.0.1:3000", "403"),
        ("Host: localhost | Origin: http://localhost:3000 | Sec-Fetch-Site: same-site", "403"),
        ("Host: 127.0.0.1:8000 | Origin: null", "403"),
        ("Host: other.example:8000 | Origin: http://other.example:8000", "403"),
        (
            "Host: other.example:8000 | Origin: http://other.example:8000 | Sec-Fetch-Site: same-origin",
            "403",
        ),
    ] {
        assert_eq!(
            status(&format!("POST /v1/chat/completions HTTP/1.1 | {headers}")),
            expected,
            "{headers}"
        );
    }
    for (headers, expected) in [
        ("Host: localhost:8000 | User-Agent: Mozilla/5.0", "200"),
        ("Host: app.example | User-Agent: Mozilla/5.0", "200"),
        ("Host: other.example | User-Agent: Prometheus/3", "200"),
        ("Host: other.example | User-Agent: Mozilla/5.0", "403"),
    ] {
        assert_eq!(status(&format!("GET /metrics HTTP/1.1 | {headers}")), expected, "{headers}");
    }
}

#[test]
fn two_keys_share_no_cache_whatever_their_salts() {
    let server = Server::tiny("--api-key a,b");
    let case = &CASES["low"];
    let found = |key: &str, salt: Value| {
        let tiles = server.metric("pti:tiles_encoded_total");
        let request = server
            .agent
            .post(server.url("/v1/chat/completions"))
            .header("authorization", format!("Bearer {key}"));
        let body = with(&case.request(), json!({"cache_salt": salt})).to_string();
        let (_, response) = status_and_json(request.send(body).unwrap());
        let has_tokens = response["usage"]["prompt_tokens_details"]["cached_tokens"] != 0;
        [has_tokens, server.metric("pti:tiles_encoded_total") == tiles]
    };
    for salt in [json!(null), json!("same")] {
        assert_eq!(found("a", salt.clone()), [false; 2]);
        assert_eq!(found("b", salt.clone()), [false; 2]);
        assert_eq!(found("b", salt), [true; 2]);
    }
}

#[test]
fn only_the_configured_origins_are_allowed() {
    const ORIGIN: &str = "https://app.example";
    for (flags, allowed) in [
        ("--cors-origin https://other.example,HTTPS://App.Example:443/", Some(ORIGIN)),
        ("--cors-origin *", Some("*")),
        ("--cors-origin https://other.example", None),
        ("", None),
    ] {
        let server = Server::tiny(&format!("--api-key k {flags}"));
        let url = server.url("/v1/chat/completions");
        let preflight = (server.agent.options(&url).header("origin", ORIGIN))
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", "authorization,x-stainless-os")
            .call()
            .unwrap();
        let refusal = server.agent.post(&url).header("origin", ORIGIN).send("{}").unwrap();
        for response in [&preflight, &refusal] {
            let origin = response.headers().get("access-control-allow-origin");
            assert_eq!(origin.map(|origin| origin.to_str().unwrap()), allowed, "{flags}");
        }
        if allowed.is_some() {
            assert_eq!(preflight.status(), 200);
            assert_eq!(
                preflight.headers()["access-control-allow-headers"],
                "authorization,x-stainless-os"
            );
        }
    }
}

#[test]
fn salts_keep_caches_apart() {
    let server = Server::tiny("");
    let case = &CASES["stored"];
    let cached = [json!("a"), json!("b"), json!(null), json!("a")].map(|salt| {
        let response = server.chat(&with(&case.request(), json!({"cache_salt": salt})));
        response["usage"]["prompt_tokens_details"]["cached_tokens"].clone()
    });
    assert_eq!(cached, [0, 0, 0, case.prompt_tokens - 1]);
}
