//! Each limit admits what is within it, and refuses what is past it.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::fairness::{long_lived, occupy};
use crate::harness::{
    CASES, Server, assert_has, assert_refused, image_part, status_and_json, user, wait_until, with,
};

/// 50 x 37 pixels.
const WIDE: &[u8] = include_bytes!("../fixtures/pictures/wide.png");

/// It runs for far longer than any test, and streams more than a socket holds.
pub fn endless() -> Value {
    let fields = json!({"n": 128, "max_tokens": 900, "stream": true, "top_logprobs": 20});
    with(&CASES["low"].request(), fields)
}

pub fn read_all(mut client: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = client.read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn sizes_and_depths() {
    fn padded(padding: Value) -> Value {
        with(&user(json!("Hi")), json!({"padding": padding}))
    }
    fn shaped(schema: Value) -> Value {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        with(&user(json!("Hi")), json!({"response_format": format}))
    }
    fn images(count: usize) -> Value {
        user(json!(vec![image_part(WIDE, "low"); count]))
    }
    let nest = |depth, wrap: fn(Value) -> Value| (0..depth).fold(json!({}), |inner, _| wrap(inner));
    type Make<'a> = &'a dyn Fn(usize) -> Value;
    let limits: [(&str, Make, usize, u16, &str); 7] = [
        (
            "--max-body-size 1000",
            &|size| padded(" ".repeat(size - padded("".into()).to_string().len()).into()),
            1000,
            413,
            "1000 B",
        ),
        (
            "--max-json-depth 9",
            &|depth| padded(nest(depth - 2, |inner| json!([inner]))),
            9,
            400,
            "more than 9 deep",
        ),
        (
            "--max-json-values 50",
            &|count| padded(vec![0; count - 7].into()),
            50,
            400,
            "more than 50 JSON values",
        ),
        (
            "--max-schema-depth 9",
            &|depth| shaped(nest(depth - 1, |inner| json!({"items": inner}))),
            9,
            400,
            "more than 9 deep",
        ),
        (
            "--max-schema-size 99",
            &|size| shaped(json!({"title": "a".repeat(size - 12)})),
            99,
            400,
            "larger than 99 B",
        ),
        ("--max-images 3", &images, 3, 400, "4 images, and the limit is 3"),
        ("--max-input-pixels 1850", &images, 4, 400, "more than 7400 pixels in all"),
    ];
    for (flag, request, most, status, cause) in limits {
        let server = Server::tiny(flag);
        assert_refused(server.ask(&request(most + 1)), status, cause);
        server.chat(&request(most));
    }
    assert_refused(Server::tiny("--max-input-pixels 1849").ask(&images(1)), 400, "it is 50 x 37");
}

#[test]
fn a_large_body_is_refused_before_it_is_sent_or_as_it_comes() {
    let server = Server::tiny("--max-body-size 1000");
    let chunk = format!("3e9\r\n{}\r\n", " ".repeat(0x3e9));
    for (header, body) in
        [("Content-Length: 99999999999", ""), ("Transfer-Encoding: chunked", &chunk)]
    {
        let mut status = [0; 12];
        server.open(header, body).read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
}

#[test]
fn a_client_that_stalls_is_let_go() {
    let server = Server::tiny("--request-timeout 0.3");
    let mut in_headers = TcpStream::connect(&server.address).unwrap();
    in_headers.write_all(b"POST /v1/chat/comp").unwrap();
    assert_eq!(read_all(in_headers), "");
    let answer = read_all(server.open("Connection: close\r\nContent-Length: 9", "{"));
    assert!(answer.starts_with("HTTP/1.1 400") && answer.contains("within 300ms"), "{answer}");

    let _unread = server.begin(&endless());
    assert_has(&server.log_line_with("status=200"), "finished=false");
    wait_until(|| server.metric("vllm:kv_cache_usage_perc") == 0.0);
}

#[test]
fn clients_that_stall_hold_up_no_one() {
    let server = Server::tiny("--max-sequences 1 --max-queue 1");
    let _uploads = [(); 20].map(|()| server.open("Content-Length: 9", "{"));
    let unread = server.begin(&with(&endless(), json!({"n": 12})));
    wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
    CASES["stored"].assert_agrees(&server.chat(&CASES["stored"].request()), 1e-4, "behind");
    assert_has(&read_all(unread), "data: [DONE]");
}

#[test]
fn a_full_queue_is_a_429_until_it_has_room() {
    for (flag, cause) in [("--max-queue 1", "1 waiting"), ("--max-queued-bytes 1MiB", "1.0 MiB")] {
        let server = long_lived(&format!("--max-sequences 1 {flag}"));
        let running = occupy(&server);
        let waiting = server.begin(&user(json!("Hi")));
        wait_until(|| server.metric("vllm:num_requests_waiting") == 1.0);

        let large = with(&user(json!("Hi")), json!({"padding": " ".repeat(20 << 20)}));
        let response = server.post(&large.to_string());
        assert_eq!(response.headers()["retry-after"], "1");
        assert_refused(status_and_json(response), 429, cause);

        drop(running);
        assert!(read_all(waiting).starts_with("HTTP/1.1 200"));
        wait_until(|| server.metric("pti:queued_bytes") == 0.0);
        server.chat(&large);
    }
}

#[test]
fn nothing_large_is_held_or_logged_for_a_client() {
    let server = Server::tiny("");
    let long = "a".repeat(100_000);
    assert_refused(
        server.ask(&with(&endless(), json!({"stream": false}))),
        400,
        "Lower it to 186, or stream",
    );

    let text = json!({"padding": long, "format": {"type": "json_schema", "name": long, "schema": {}, "description": long}});
    let request = json!({"input": "Hi", "max_output_tokens": 1, "text": text, "metadata": {"a": null}, "logit_bias": {"5": null}});
    let (status, response) = status_and_json(server.post_to("/v1/responses", &request.to_string()));
    assert!(status == 200 && response.to_string().len() < 2000, "{status}");

    let path = server.url(&format!("/{}", &long[..9000]));
    server.agent.get(path).header("x-request-id", &long[..9000]).call().unwrap();
    assert!(server.log_line_with("status=404").len() < 500);
}
