//! Flags, variables, the config file, and what `pti serve` says when they are wrong.

use std::path::Path;

use serde_json::json;

use crate::harness::{CASES, Server, assert_has, finish, fixture, pti, status_and_json, with};

fn write(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> String {
    std::fs::write(folder.join(name), contents).unwrap();
    folder.join(name).display().to_string()
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let start = |flags: &str, variables: &[(&str, &str)]| {
        let mut command = pti(&format!("serve --config formats/config-1.toml {flags}"));
        Server::start(command.envs(variables.iter().copied())).unwrap().startup_log.clone()
    };
    let from_file = start("", &[]);
    for setting in
        ["dtype=\"f32\" kernels=\"portable\" threads=3", "with second", "holds 2048 tokens"]
    {
        assert_has(&from_file, setting);
    }
    let variables = [("PTI_THREADS", "4"), ("PTI_DIRECTIONS", "directions")];
    assert_has(&start("", &variables), "threads=4");
    assert_has(&start("", &variables), "with first");
    assert_has(&start("--threads 5", &variables), "threads=5");
    assert_has(&start("", &[("PTI_THREADS", ""), ("PTI_DIRECTIONS", "")]), "threads=3");
}

#[test]
fn the_reference_has_every_flag_with_its_default() {
    let page = include_str!("../../docs/settings.md");
    let help = finish(&mut pti("serve --help"), 0);
    let options = help.split("Examples:").next().unwrap();
    let flags = Vec::from_iter(options.split("\n      --").skip(1));
    assert_eq!(flags.len(), page.lines().filter(|line| line.starts_with("| `--")).count());
    for text in flags {
        let flag = text.split(' ').next().unwrap();
        assert_has(text, &format!("[env: PTI_{}", flag.replace('-', "_").to_uppercase()));
        // A default of several words is a description.
        let default =
            text.split_once("[default: ").map(|(_, rest)| rest.split(']').next().unwrap());
        let cell = default.filter(|text| !text.contains(' ')).map(|value| format!(" `{value}` |"));
        assert_has(page, &format!("| `--{flag}` |{}", cell.unwrap_or_default()));
    }
}

#[test]
fn the_example_config_works() {
    let mut command = pti(
        "serve --config ../../config/example.toml --model tiny --directions directions --port 0",
    );
    let listed = Server::start(&mut command).unwrap().get("/v1/models/vision:warehouse").1;
    assert_eq!(listed["id"], "vision:warehouse");
}

#[test]
fn the_page_can_be_turned_off() {
    for (flags, front, script) in
        [("--api-key k", "<!doctype html>", 200), ("--playground false", "This server has", 404)]
    {
        let server = Server::tiny(flags);
        let get = |path| server.agent.get(server.url(path)).call().unwrap();
        assert_has(&get("/").body_mut().read_to_string().unwrap(), front);
        assert_eq!(get("/playground/main.js").status(), script);
    }
}

#[test]
fn a_shell_gets_completions() {
    assert_has(&finish(&mut pti("completions bash"), 0), "--kv-cache-size");
}

#[test]
fn a_wrong_setting_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let config = |name, text| format!("--config {}", write(folder.path(), name, text));
    write(folder.path(), "config.json", r#"{"model_type": "bert"}"#);
    for (flags, cause) in [
        (config("a", "prot = 1"), "`prot` is not a setting. Did you mean `port`?"),
        (config("b", "step-tokens = 0"), "invalid value '0' for '--step-tokens"),
        ("--max-json-depth 200".into(), "200 is not from 1 to 127"),
        ("--max-json-depth x".into(), "it must be a whole number"),
        (config("h", "presets.mild.max_tokens = 'x'"), "expected a whole number"),
        (config("i", "presets.mild.detail = {}"), "presets.mild.detail: expected a string"),
        (config("c", "host = [1]"), "`host` cannot be of type array"),
        (config("d", "port ="), "line 1"),
        (config("e", "presets.mild.vale = 1"), "presets.mild.vale: unknown field"),
        (config("f", "presets.off.value = 1"), "the preset `off` needs another name"),
        (
            config("g", "presets.mild.value = 1"),
            "cannot use the preset `mild`: this server has no directions",
        ),
        ("--cors-origin app.example".into(), "like https://app.example"),
        ("--request-timeout 0".into(), "above 0"),
        ("--config nowhere".into(), "cannot use the config file nowhere"),
        ("--model ./nowhere".into(), "neither a folder nor a hub name"),
        ("--model owner/absent".into(), "HF_HUB_OFFLINE is set"),
        ("--model pictures".into(), "it has no config.json"),
        (format!("--model {}", folder.path().display()), "its architecture is `bert`"),
        ("--revision v2".into(), "only a hub model has a --revision"),
        ("--chat-template nowhere".into(), "cannot read nowhere"),
        ("--max-model-len 1025".into(), "above the model's 1024 tokens"),
        ("--max-model-len 100 --kv-cache-size 16KiB".into(), "less than --max-model-len"),
        ("--kv-cache-size 1KB".into(), "--kv-cache-size must be from"),
        ("--directions pictures".into(), "pictures has no directions for 2 layers"),
        ("--directions answers.json".into(), "answers.json: it is not a safetensors file"),
        ("--directions directions --directions directions".into(), "`first` is taken"),
        (
            "--directions formats/directions-1.safetensors".into(),
            "is for 1 layers x 1 KV heads x 2, and the model has 2 layers x 2 KV heads x 16",
        ),
    ] {
        let mut command = pti(&format!("serve --port 0 {flags}"));
        command.envs([("PTI_MODEL", "tiny"), ("HF_HUB_OFFLINE", "1")]);
        assert_has(&Server::start(&mut command).err().expect(cause), cause);
    }
}

#[test]
fn the_name_and_the_context_can_be_set() {
    let server = Server::tiny("--served-model-name eyes --max-model-len 50");
    let listed = &server.get("/v1/models").1["data"][0];
    assert_eq!((&listed["id"], &listed["max_model_len"]), (&json!("eyes"), &json!(50)));
    let response =
        server.chat(&with(&CASES["low"].request(), json!({"model": "eyes", "max_tokens": null})));
    assert_eq!(response["usage"]["total_tokens"], 50);
}

#[test]
fn with_no_directions_it_serves_unsteered_and_refuses_to_steer() {
    let server = Server::start(&mut pti("serve --model tiny --port 0")).unwrap();
    assert_has(&server.startup_log, "served unsteered");
    let request = |pti| with(&CASES["low"].request(), json!({"pti": pti}));
    for pti in [json!(null), json!(false)] {
        assert_eq!(server.chat(&request(pti))["pti"], json!(null));
    }
    for pti in [json!(true), json!({})] {
        let (status, body) = status_and_json(server.post(&request(pti).to_string()));
        assert_eq!(status, 400);
        assert_has(&body.to_string(), "no directions");
    }
}

#[test]
fn directions_of_another_model_load_with_a_warning() {
    let mut command = pti("serve --directions directions/first.safetensors --port 0");
    let server = Server::start(command.arg("--model").arg(fixture("tiny"))).unwrap();
    assert_has(&server.startup_log, "was made with another model, tiny");
    assert_eq!(server.chat(&CASES["stored"].request())["pti"]["directions"], "first");
}

#[test]
fn directions_may_name_a_built_in_file() {
    let printed = finish(&mut pti("serve --port 0 --model tiny --directions smolvlm-256m"), 1);
    assert_has(&printed, "smolvlm-256m is for 30 layers");
    let shown = finish(&mut pti("directions show smolvlm-500m-fitted"), 0);
    assert_has(&shown, "image_key 1, image_value 1, text_key 1, text_value 1");
}
