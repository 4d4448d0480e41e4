//! Keys, origins and salts.

use serde_json::json;

use crate::harness::{
    CASES, Server, assert_has, assert_refused, finish, pti, status_and_json, user, with,
};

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
fn listening_beyond_loopback_with_no_key_warns() {
    // The warning comes before the model, which is absent, so nothing is ever served.
    for (flags, warns) in
        [("--host 0.0.0.0", true), ("--host 0.0.0.0 --api-key k", false), ("", false)]
    {
        let printed = finish(&mut pti(&format!("serve --model ./absent --port 0 {flags}")), 1);
        assert_eq!(printed.contains("Set --api-key"), warns, "{printed}");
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
