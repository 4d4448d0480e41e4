//! Metrics, logs and signals.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::fairness::{long_lived, occupy, unending};
use crate::harness::{
    CASES, Server, assert_has, assert_refused, finish, fixture, image_part, pti, user, wait_until,
    with,
};
use crate::limits::{endless, read_all};

#[test]
fn metrics_count_what_was_served() {
    let server = Server::tiny("");
    let case = &CASES["stored"];
    server.chat(&with(&case.request(), json!({"max_tokens": 5, "n": 2})));
    server.stream(&with(&case.request(), json!({"max_tokens": 3, "pti": false})));
    server.ask(&json!({}));
    // The prompt's blocks stay in the cache, and count as free.
    wait_until(|| {
        server.metric("vllm:kv_cache_usage_perc") == 0.0
            && server.metric("vllm:num_requests_waiting") == 0.0
    });
    for (name, expected) in [
        ("vllm:num_requests_running{engine=\"0\",model_name=\"tiny\"}", 0),
        ("vllm:prompt_tokens_total", 2 * case.prompt_tokens),
        ("vllm:generation_tokens_total", 13),
        ("vllm:prefix_cache_queries_total", 2 * case.prompt_tokens),
        ("vllm:prefix_cache_hits_total", case.prompt_tokens - 1),
        ("vllm:time_to_first_token_seconds_count", 2),
        ("vllm:inter_token_latency_seconds_count", 10),
        ("vllm:e2e_request_latency_seconds_count", 2),
        ("vllm:request_success_total{engine=\"0\",finished_reason=\"length\"", 3),
        ("vllm:request_success_total{engine=\"0\",finished_reason=\"stop\"", 0),
        ("pti:steered_requests_total", 1),
        ("pti:http_responses_total{engine=\"0\",model_name=\"tiny\",status=\"400\"}", 1),
    ] {
        assert_eq!(server.metric(name), expected as f64, "{name}");
    }
    assert!(server.metric("vllm:iteration_tokens_total_sum") > case.prompt_tokens as f64);
    let _client = server.begin(&endless());
    wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
    assert!((1e-9..1.0).contains(&server.metric("vllm:kv_cache_usage_perc")));
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let server = Server::tiny("--log-format json");
    let request =
        server.agent.post(server.url("/v1/chat/completions")).header("x-request-id", "a\"b");
    request.send_json(user(json!("Hi"))).unwrap();
    let line: Value = server.log_line().unwrap().parse().unwrap();
    assert_eq!(
        [&line["id"], &line["status"], &line["level"]],
        [&json!("a\"b"), &json!(200), &json!("INFO")]
    );
    assert!(line["total_ms"].is_u64());
    let panics = std::fs::read(fixture("kinds/tiled-planar.tiff")).unwrap();
    server.ask(&user(json!([image_part(&panics, "low")])));
    assert!(server.log_line().unwrap().parse::<Value>().is_ok());
    let failure = finish(&mut pti("serve --log-format json --port 0 --model ./absent"), 1);
    for line in server.startup_log.lines().chain(failure.lines()) {
        assert!(line.parse::<Value>().unwrap()["message"].is_string());
    }
}

#[test]
fn a_log_line_says_how_a_request_ended_and_quotes_none_of_it() {
    let server = Server::tiny("--log-format json --max-images 1");
    let logged = |fields: Value| {
        server.ask(&with(&CASES["low"].request(), fields));
        let line = server.log_line().unwrap();
        assert!(!line.contains("secret"), "{line}");
        line.parse::<Value>().unwrap()
    };
    let line = logged(json!({"pti": {"key": 0, "value": 0.5, "layers": [1, 1]}}));
    assert_eq!(line["finish_reason"], "length");
    let strengths = "image_key 0, image_value 0.5, text_key 0, text_value 0.5";
    assert_eq!(line["steering"], format!("first at {strengths}, in layers 1 to 1"));
    assert_eq!(logged(json!({"pti": false}))["steering"], Value::Null);

    let image = |url: &str| json!({"type": "image_url", "image_url": {"url": url}});
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"type": "secret"}}});
    for (fields, reason) in [
        (json!({"model": "secret"}), "there is no such model"),
        (json!({"temperature": "secret"}), "`temperature` is invalid"),
        (json!({"pti": "secret"}), "`pti`: it must be true, false or an object"),
        (json!({"pti": {"secret": 1}}), "`pti` is invalid"),
        (json!({"logit_bias": {"secret": 1}}), "`logit_bias` is invalid"),
        (json!({"response_format": schema, "ignore_eos": null}), "the schema cannot be enforced"),
        (json!({"max_tokens": 9999}), "tokens"),
        (user(json!([image("data:image/png;base64,secretAA")])), "an image cannot be read"),
        (user(json!([image(&server.url("/secret"))])), "an image cannot be fetched"),
        (user(json!(vec![image("data:,secret"); 2])), "`messages"),
    ] {
        assert_has(logged(fields)["reason"].as_str().unwrap(), reason);
    }
}

#[test]
fn sigterm_finishes_open_streams_and_refuses_new_requests() {
    let server = Server::tiny("");
    server.get("/health");
    let mut open = server.begin(&with(&endless(), json!({"n": 12})));
    open.read_exact(&mut [0]).unwrap();
    server.signal("TERM");
    server.log_line_with("stopping");
    // The connection of the first probe is closed, and the client may find that out late.
    wait_until(|| {
        server.agent.get(server.url("/health")).call().is_ok_and(|probe| probe.status() == 503)
    });
    assert_refused(server.ask(&user(json!("Hi"))), 503, "shutting down");
    let stream = read_all(open);
    assert_eq!(stream.matches("\"finish_reason\":\"length\"").count(), 12);
    assert_has(&stream, "data: [DONE]");
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn after_the_grace_period_or_a_second_signal_open_requests_get_an_error() {
    for flags in ["--grace-period 0.1", ""] {
        let server = long_lived(&format!("--max-sequences 1 {flags}"));
        let whole = occupy(&server);
        let mut chat = server.post(&with(&unending(), json!({"stream": true})).to_string());
        let mut response = server.post_to("/v1/responses", r#"{"input": "Hi", "stream": true}"#);
        server.signal("INT");
        server.log_line_with("stopping");
        if flags.is_empty() {
            server.signal("INT");
        }
        assert!(read_all(whole).starts_with("HTTP/1.1 503"));
        assert_has(
            &chat.body_mut().read_to_string().unwrap(),
            r#"data: {"error":{"message":"the server is shutting down""#,
        );
        assert_has(&response.body_mut().read_to_string().unwrap(), "event: error");
        assert_eq!(server.exit_code(), Some(0));
    }
}

#[test]
fn while_it_loads_it_is_unhealthy_and_can_be_stopped() {
    // Reading a pipe that nobody writes to never ends.
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    finish(Command::new("mkfifo").arg(&pipe), 0);
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = Server::spawn(
        pti(&format!("serve --model tiny --port {} --directions", free.port())).arg(pipe),
    );
    server.address = free.to_string();
    server.log_line_with("loading");
    assert_refused(server.get("/health"), 503, "still loading");
    assert_refused(server.ask(&user(json!("Hi"))), 503, "still loading");
    assert_eq!(server.metric("vllm:num_requests_running"), 0.0);
    server.signal("TERM");
    assert_eq!(server.exit_code(), Some(0));
}

#[test]
fn sighup_reloads_directions_and_presets() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("pti.toml");
    let file_of_user = folder.path().join("own.safetensors");
    let install = |file: &str, presets: &str| {
        std::fs::copy(fixture(file), &file_of_user).unwrap();
        std::fs::write(&config, format!("directions = {file_of_user:?}\n{presets}")).unwrap();
    };
    install("directions/first.safetensors", "[presets.mild]\nvalue = 0.1\ntext_key = 1");
    let server = Server::start(
        pti("serve --model tiny --dtype f32 --port 0 --max-sequences 1 --config").arg(&config),
    )
    .unwrap();
    let case = &CASES["stored"];
    let applied = |fields| server.ask(&with(&case.request(), fields)).1["pti"].clone();
    assert_eq!(
        applied(json!({"model": "tiny:mild", "pti": {"text_value": 2}})),
        json!({"directions": "own", "image_key": 0.0, "image_value": 0.1, "text_key": 1.0, "text_value": 2.0})
    );
    assert_eq!(server.get("/v1/models").1["data"][3]["id"], "tiny:mild");

    for (file, presets) in
        [("answers.json", ""), ("directions/second.safetensors", "presets.mild.value = 9")]
    {
        install(file, presets);
        server.signal("HUP");
        server.log_line_with("keeping the old");
        case.assert_agrees(&server.chat(&case.request()), 1e-4, "after a bad file");
        assert_eq!(applied(json!({"model": "tiny:mild"}))["image_value"], 0.1);
    }

    // A request that waits across the reload is shifted with the old directions.
    wait_until(|| server.metric("vllm:num_requests_running") == 0.0);
    let ahead = server.begin(&with(&endless(), json!({"stream": false, "top_logprobs": 0})));
    wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
    let mut waiting = server.post(&with(&case.request(), json!({"stream": true})).to_string());
    install("directions/second.safetensors", "presets.strong.value = 2");
    server.signal("HUP");
    server.log_line_with("reloaded");
    drop(ahead);
    let first_logprob = |text: &str| {
        text.split_once("\"logprob\":")
            .unwrap()
            .1
            .split(',')
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let [old, new] =
        [waiting.body_mut().read_to_string().unwrap(), server.chat(&case.request()).to_string()]
            .map(|text| (first_logprob(&text) - case.logprobs[0]).abs());
    assert!(old < 1e-4 && new > 1e-3, "{old} {new}");
    assert_eq!(applied(json!({"model": "tiny:strong"}))["image_value"], 2.0);
    assert_eq!(server.get("/v1/models/tiny:mild").0, 404);
}

#[test]
fn the_panels_of_vllms_dashboard_have_figures_that_add_up() {
    let server = Server::tiny(&crate::harness::cache_of(40));
    let fields = json!({"n": 3, "max_tokens": 7, "ignore_eos": true});
    let usage = server.chat(&with(&user(json!("Hi")), fields))["usage"].take();
    let sum = |name: &str| server.metric(&format!("vllm:{name}_sum"));
    assert_eq!(sum("request_prompt_tokens"), usage["prompt_tokens"]);
    assert_eq!(
        [sum("request_generation_tokens"), sum("request_max_num_generation_tokens")],
        [21.0, 7.0]
    );

    let stages =
        ["queue", "prefill", "decode"].map(|stage| sum(&format!("request_{stage}_time_seconds")));
    assert!(stages.iter().all(|&seconds| seconds > 0.0));
    assert!((stages.iter().sum::<f64>() - sum("e2e_request_latency_seconds")).abs() < 1e-6);

    let labels = r#"block_size="32",enable_prefix_caching="True",engine="0",model_name="tiny",num_gpu_blocks="40""#;
    assert_eq!(server.metric(&format!("vllm:cache_config_info{{{labels}}}")), 1.0);
    assert!((0.0..=1.0).contains(&server.metric("vllm:kv_cache_usage_perc")));
}

#[test]
fn it_serves_on_when_its_log_is_closed_or_unread() {
    for (format, is_closed) in [("text", true), ("json", true), ("text", false)] {
        let mut command = pti(&format!("serve --model tiny --port 0 --log-format {format}"));
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let ready = log.find(|line| line.contains("listening on ")).unwrap();
        let origin = ready.split("listening on ").nth(1).unwrap().split('"').next().unwrap();
        let _unread = (!is_closed).then_some(log);

        let agent =
            ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(60)));
        let agent = ureq::Agent::from(agent.build());
        // Their lines are several times what a pipe holds.
        let list = |_| {
            agent
                .get(format!("{origin}/v1/models"))
                .header("x-request-id", "a".repeat(250))
                .call()
                .map(drop)
        };
        let listed = (0..600).try_for_each(list);
        let answered =
            agent.post(format!("{origin}/v1/chat/completions")).send(user(json!("Hi")).to_string());
        process.kill().unwrap();
        process.wait().unwrap();
        listed.unwrap();
        assert_eq!(answered.unwrap().status(), 200);
    }
}
