//! One client must not harm the rest, in time or in memory.

use std::io::Read;
use std::net::TcpStream;

use serde_json::{Map, Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_refused, pti, status_and_json, tuned_dtype, user, wait_until,
    with,
};
use crate::limits::read_all;
use crate::scoring::Desk;
use crate::stand_in::stand_in;
use crate::structured::shaped;

/// The tiny model, with a context that no test lives to fill.
pub fn long_lived(flags: &str) -> Server {
    let desk = Desk::new();
    let mut config: Value = desk.copy_model().read("copy/config.json").parse().unwrap();
    config["text_config"]["max_position_embeddings"] = 200_000.into();
    desk.write("copy/config.json", config.to_string());
    let mut serve = pti(&format!("serve --port 0 --dtype {} {flags} --model", tuned_dtype()));
    Server::start(serve.arg(desk.path("copy")).env("PTI_KV_CACHE_SIZE", "128MiB")).unwrap()
}

/// It runs to the end of the context.
pub fn unending() -> Value {
    with(&user(json!("Hi")), json!({"max_tokens": null, "ignore_eos": true}))
}

/// Returns once it has a seat.
pub fn occupy(server: &Server) -> TcpStream {
    let client = server.begin(&unending());
    wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
    client
}

/// A stream's status comes as soon as it is accepted.
fn open_stream(server: &Server, request: &Value) -> (u16, TcpStream) {
    let mut client = server.begin(&with(request, json!({"stream": true})));
    let mut start = [0; 12];
    client.read_exact(&mut start).unwrap();
    (str::from_utf8(&start[9..]).unwrap().parse().unwrap(), client)
}

/// In bytes, since `before`.
fn growth(server: &Server, before: u64) -> f64 {
    1024.0 * server.memory("VmRSS").saturating_sub(before) as f64
}

/// For buffers and threads, which do not grow with the requests.
const SLACK: f64 = 48e6;

#[test]
fn a_newcomer_is_answered_while_others_fill_every_seat_or_every_step() {
    let opera =
        json!({"decoding": {"opera": {}}, "max_tokens": 900, "temperature": null, "pti": null});
    for (hog, copies) in [
        (with(&unending(), json!({"n": 64, "max_tokens": 3000})), 1),
        (with(&CASES["low"].request(), opera), 11),
        (user(json!("dog ".repeat(25_000))), 1),
    ] {
        let server = long_lived("--step-tokens 32");
        let _hogs = Vec::from_iter((0..copies).map(|_| server.begin(&hog)));
        wait_until(|| server.metric("vllm:num_requests_running") == f64::from(copies));
        server.chat(&user(json!("Hello")));
        assert_eq!(server.metric("vllm:request_success_total"), 1.0);
    }
}

#[test]
fn schemas_count_against_the_queues_memory() {
    let server = long_lived("--max-sequences 1 --max-queued-bytes 64MiB");
    let values = Value::from_iter((0..20_000).map(|number| format!("v{number}")));
    let request = shaped(&user(json!("Hi")), json!({"enum": values}));
    server.chat(&request);
    let _seat = occupy(&server);
    let before = server.memory("VmRSS");
    let waiting = [(); 16].map(|()| open_stream(&server, &request));
    assert_eq!([waiting[0].0, waiting[15].0], [200, 429]);
    assert!(growth(&server, before) < 2.0 * server.metric("pti:queued_bytes") + SLACK);
}

#[test]
fn choices_that_wait_cost_next_to_nothing() {
    let server = long_lived("--max-sequences 1");
    let _seat = occupy(&server);
    let before = server.memory("VmRSS");
    let request =
        with(&user(json!("dog ".repeat(4000))), json!({"n": 128, "repetition_penalty": 2}));
    let waiting = [(); 20].map(|()| open_stream(&server, &request));
    assert!(waiting.iter().all(|(status, _)| *status == 200));
    assert!(growth(&server, before) < SLACK);
}

#[test]
fn a_stream_that_is_not_read_pauses_and_gives_up_its_seat() {
    let server = long_lived("--max-sequences 1");
    let request = with(&unending(), json!({"logprobs": true, "top_logprobs": 20}));
    let (_, mut unread) = open_stream(&server, &request);
    wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
    server.chat(&user(json!("Hello")));
    let made = server.metric("vllm:generation_tokens_total");
    assert!(made < 50_000.0);
    wait_until(|| {
        unread.read_exact(&mut vec![0; 1 << 20]).unwrap();
        server.metric("vllm:generation_tokens_total") > made + 1000.0
    });
}

/// Each `number` has names of its own.
fn optional(number: usize, count: usize) -> Value {
    let property = |index| (format!("p{number}_{index}"), json!({"const": 1}));
    json!({"type": "object", "properties": Map::from_iter((0..count).map(property))})
}

/// A union of 100 objects, each with a required tag and then 20 optional properties.
fn tagged_union(tag: fn(usize) -> usize) -> Value {
    let branch = |number| {
        let mut branch = with(&optional(number, 20), json!({"required": ["tag"]}));
        let properties = branch["properties"].as_object_mut().unwrap();
        properties.shift_insert(0, "tag".into(), json!({"const": tag(number)}));
        with(&branch, json!({"additionalProperties": false}))
    };
    json!({"anyOf": Value::from_iter((0..100).map(branch))})
}

#[test]
fn a_schema_is_answered_to_its_end_or_refused_before_the_stream() {
    let server = Server::tiny("");
    let base =
        with(&user(json!("Hi")), json!({"temperature": 2, "seed": 1, "n": 4, "max_tokens": 40}));
    let closed = |count| with(&optional(0, count), json!({"additionalProperties": false}));
    for schema in [closed(600), closed(1000), tagged_union(|number| number)] {
        let response = server.chat(&with(&shaped(&user(json!("Hi")), schema), base.clone()));
        assert_has(&response.to_string(), r#"\"p"#);
    }
    let parts = Value::from_iter((0..100).map(|number| optional(number, 50)));
    let nested = json!([{"anyOf": [optional(0, 600)]}, {"$ref": "#/$defs/other"}]);
    for schema in [
        closed(5000),
        json!({"items": closed(1001)}),
        json!({"allOf": parts}),
        json!({"anyOf": parts}),
        json!({"anyOf": nested, "$defs": {"other": optional(1, 600)}}),
        tagged_union(|_| 0),
    ] {
        let request = with(&shaped(&base, schema), json!({"stream": true}));
        assert_refused(server.ask(&request), 400, "optional properties in a row");
    }
}

#[test]
fn a_request_ends_at_the_operators_time_limit() {
    let server = long_lived("--max-request-time 0.3");
    let response = server.post(&unending().to_string());
    assert_eq!(response.headers()["x-should-retry"], "false");
    assert_refused(status_and_json(response), 504, "has run for 300ms");
    let stream = read_all(server.begin(&with(&unending(), json!({"stream": true}))));
    assert_has(&stream, r#""code":"time_limit_exceeded""#);
    assert_has(&server.log_line_with("status=200"), "has run for 300ms");
    wait_until(|| server.metric("vllm:kv_cache_usage_perc") == 0.0);
}

#[test]
fn the_time_limit_holds_while_a_picture_is_fetched() {
    let server = Server::tiny("--max-request-time 0.3 --fetch-hosts 127.0.0.1");
    let url = stand_in(|mut call| call.wait_for_the_client_to_leave());
    let request = user(json!([{"type": "image_url", "image_url": {"url": url}}]));
    assert_refused(server.ask(&request), 504, "has run for 300ms");
}
