//! Every family, in each layout that it is published in, against PyTorch.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use crate::harness::{
    Case, Server, assert_has, finish, fixture, image_part, pti, status_and_json, text_of,
    tokens_of, tolerance, tuned_dtype, with,
};

pub fn cases(family: &str) -> BTreeMap<String, Case> {
    serde_json::from_slice(&std::fs::read(fixture(format!("families/{family}.json"))).unwrap())
        .unwrap()
}

pub fn serve(family: &str, flags: &str) -> Server {
    let directions = format!("--directions families/{family}/steer.safetensors");
    Server::start(&mut pti(&format!(
        "serve --model families/{family} {directions} --port 0 {flags}"
    )))
    .unwrap()
}

fn agrees_with_pytorch(family: &str) {
    // The short steps cut images into several chunks.
    for flags in ["--kernels auto", "--kernels portable", "--step-tokens 7"] {
        let server = serve(family, &format!("--dtype f32 {flags}"));
        for (name, case) in cases(family) {
            case.assert_agrees(
                &server.chat(&case.request()),
                0.005,
                &format!("{name} with {flags}"),
            );
        }
    }
    let portable = serve(family, "--dtype f16 --kernels portable");
    let error = cases(family)["steered"].first_error(&portable);
    assert!(error < 0.05, "portable f16 is off by {error}");
}

/// These are the types that a GPU has tuned kernels for.
fn follows_pytorch(family: &str) {
    for (dtype, tolerance, least_share) in [("f16", 0.05, 0.7), ("bf16", 0.3, 0.6)] {
        let server = serve(family, &format!("--dtype {dtype}"));
        let (mut same, mut all) = (0, 0);
        for (name, case) in cases(family) {
            let name = format!("{name} in {dtype}");
            let response = server.chat(&with(&case.request(), json!({"top_logprobs": 5})));
            same += case.assert_follows(&response, tolerance, &name);
            all += case.tokens.len();

            let unreported = with(&case.request(), json!({"logprobs": false, "cache_salt": name}));
            let reported = with(&case.request(), json!({"cache_salt": format!("other {name}")}));
            assert_eq!(text_of(&server.chat(&unreported)), text_of(&server.chat(&reported)));
        }
        assert!(same as f64 >= least_share * all as f64, "{dtype} keeps {same} of {all} tokens");
    }
}

fn steers_by_its_own_directions(family: &str) {
    let case = &cases(family)["steered"];
    let folder = tempfile::tempdir().unwrap();
    let labels = "--instances extract/instances.json --captions extract/captions.json";
    let out = folder.path().join("own");
    let extract = format!("extract --model families/{family} --images pictures {labels} --out");
    finish(pti(&extract).arg(&out), 0);
    let server = Server::start(
        pti(&format!("serve --model families/{family} --port 0 --directions")).arg(&out),
    )
    .unwrap();
    let tokens = |pti| tokens_of(&server.chat(&with(&case.request(), json!({"pti": pti}))));
    assert_ne!(tokens(json!({"value": 1})), tokens(json!(false)));
}

/// Each method gives the plain answer at zero, and both kinds of kernels agree on another one.
fn runs_every_method(family: &str) {
    let (folder, case) = (tempfile::tempdir().unwrap(), &cases(family)["steered"]);
    let file = folder.path().join("vti").display().to_string();
    let flags = "--method vti --pairs decoding/pairs.json --images pictures --trials 1";
    finish(&mut pti(&format!("extract --model families/{family} {flags} --out {file}")), 0);
    let [tuned, portable] = ["auto", "portable"].map(|kernels| {
        let dtype = tuned_dtype();
        serve(family, &format!("--dtype {dtype} --kernels {kernels} --vti-directions {file}"))
    });
    // Those two have no meaning on recurrent layers.
    let can_run = |decoding: &serde_json::Value| {
        family != "qwen3.5" || decoding["pai"].is_null() && decoding["opera"].is_null()
    };
    for fields in
        crate::decoding::at_zero().into_iter().filter(|fields| can_run(&fields["decoding"]))
    {
        case.assert_agrees(
            &tuned.chat(&with(&case.request(), fields.clone())),
            0.005,
            &fields.to_string(),
        );
    }
    for decoding in [
        json!({"vcd": {"beta": 0}}),
        json!({"pai": {"gamma": 1, "beta": 0}}),
        json!({"vista": {"mix": 0}}),
        json!({"vti": {"text": 0, "image": 5}}),
        json!({"vti": {"image": 0}}),
        json!({"opera": {}}),
    ]
    .into_iter()
    .filter(can_run)
    {
        let request =
            with(&case.request(), json!({"decoding": decoding, "seed": 1, "max_tokens": 3}));
        let [actual, other] = [&tuned, &portable].map(|server| tokens_of(&server.chat(&request)));
        assert!(
            actual
                .iter()
                .zip(other)
                .all(|(actual, other)| (actual.1 - other.1).abs() < tolerance(0.005)),
            "{decoding}"
        );
        assert!(
            actual
                .iter()
                .zip(&case.logprobs)
                .any(|(actual, plain)| (actual.1 - plain).abs() > 0.0005),
            "{decoding}"
        );
    }
}

fn checks_its_answers(family: &str) {
    let server = serve(family, &format!("--dtype {}", tuned_dtype()));
    let request = cases(family)["steered"].request();
    crate::verify::assert_confidences_are_answers(&server, &request);
    crate::verify::assert_doubted_words_are_never_sent(&server, &request);
}

macro_rules! families {
    ($($test:ident: $folder:literal,)*) => {$(
        mod $test {
            #[test]
            fn agrees_with_pytorch() {
                super::agrees_with_pytorch($folder);
            }

            #[test]
            fn follows_pytorch_in_16_bits() {
                super::follows_pytorch($folder);
            }

            #[test]
            fn steers_by_its_own_directions() {
                super::steers_by_its_own_directions($folder);
            }

            #[test]
            fn checks_its_answers() {
                super::checks_its_answers($folder);
            }

            #[test]
            fn runs_every_method() {
                super::runs_every_method($folder);
            }
        }
    )*};
}

families! {
    llava_from_the_hub: "llava-hub",
    llava_from_transformers_5: "llava-5",
    qwen_vl: "qwen-vl",
    deepseek_small_original: "deepseek-1.3b-original",
    deepseek_small_port: "deepseek-1.3b-port",
    deepseek_hybrid_original: "deepseek-7b-original",
    deepseek_hybrid_port: "deepseek-7b-port",
    qwen2_5_vl_from_the_hub: "qwen2.5-vl-hub",
    qwen2_5_vl_from_transformers_5: "qwen2.5-vl-5",
    qwen3_vl: "qwen3-vl",
    qwen3_5: "qwen3.5",
    smolvlm2: "smolvlm2",
}

/// Qwen-VL stretches RoPE for a long prompt, which changes even the blocks that it starts with.
#[test]
fn a_longer_prompt_does_not_reuse_blocks_of_another_stretch() {
    let (server, case) = (serve("qwen-vl", "--dtype f32"), &cases("qwen-vl")["chat"]);
    let request = case.request();
    let opening = json!([request["messages"][0], {"role": "user", "content": request["messages"][1]["content"].as_array().unwrap()[..1]}]);
    let short = server.chat(&with(&request, json!({"messages": opening})));
    assert!((48..=112).contains(&short["usage"]["prompt_tokens"].as_u64().unwrap()));
    case.assert_agrees(&server.chat(&request), 0.005, "chat");
}

#[test]
fn the_most_pixels_can_be_set_and_a_thin_picture_is_refused() {
    let request = |bytes: &[u8]| json!({"messages": [{"role": "user", "content": [image_part(bytes, "auto")]}], "max_tokens": 1});
    let wide = request(include_bytes!("../fixtures/pictures/wide.png"));
    let tokens =
        |flags| serve("qwen3-vl", flags).chat(&wide)["usage"]["prompt_tokens"].as_u64().unwrap();
    // 50 x 37 pixels make 6 x 5 tokens of 8 x 8, or 2 x 2 within 400 pixels.
    assert_eq!(tokens("--max-image-pixels 9999") - tokens("--max-image-pixels 400"), 30 - 4);

    let mut thin = std::io::Cursor::new(Vec::new());
    image::RgbImage::new(201, 1).write_to(&mut thin, image::ImageFormat::Png).unwrap();
    let (status, body) =
        status_and_json(serve("qwen3-vl", "").post(&request(thin.get_ref()).to_string()));
    assert_eq!(status, 400);
    assert_has(&body.to_string(), "more than 200 times");
}

#[test]
fn a_chat_template_replaces_the_checkpoints() {
    let folder = tempfile::tempdir().unwrap();
    let template = folder.path().join("fixed.jinja");
    std::fs::write(&template, "USER: What is a dog? ASSISTANT:\n").unwrap();
    let server = serve("llava-hub", &format!("--dtype f32 --chat-template {}", template.display()));
    let case = &cases("llava-hub")["text alone"];
    let ignored = json!({"messages": [{"role": "user", "content": "Something else"}]});
    case.assert_agrees(&server.chat(&with(&case.request(), ignored)), 0.005, "text alone");
}

#[test]
fn the_papers_config_serves() {
    let flags =
        "--config config/llava-paper.toml --model tests/fixtures/families/llava-hub --port 0";
    let directions = fixture("families/llava-hub/steer.safetensors");
    let mut command = pti(&format!("serve {flags}"));
    let server =
        Server::start(command.arg("--directions").arg(directions).current_dir(".")).unwrap();
    assert_has(&server.startup_log, "dtype=\"f16\"");
    assert!(!text_of(&server.chat(&cases("llava-hub")["steered"].request())).is_empty());
}

pub fn copy_files(from: &str, to: &Path) {
    for file in fixture(from).read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), to.join(file.file_name())).unwrap();
    }
}

#[test]
fn a_checkpoint_that_cannot_run_is_named_before_its_weights_are_read() {
    let supported = "The supported models are SmolVLM";
    for (changes, causes) in [
        (json!({"model_type": "qwen3_vl_moe"}), ["its architecture is `qwen3_vl_moe`", supported]),
        (
            json!({"text_config": {"model_type": "mistral"}}),
            ["another decoder or tower", supported],
        ),
        (json!({"vision_feature_layer": [-2, -1]}), ["config.json", "vision_feature_layer"]),
        (json!({}), ["model-00002-of-00002.safetensors", "is missing"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        copy_files("families/llava-hub", folder.path());
        let config = folder.path().join("config.json");
        let changed =
            with(&serde_json::from_slice(&std::fs::read(&config).unwrap()).unwrap(), changes);
        std::fs::write(config, changed.to_string()).unwrap();
        std::fs::write(folder.path().join("model-00001-of-00002.safetensors"), "unreadable")
            .unwrap();
        std::fs::remove_file(folder.path().join("model-00002-of-00002.safetensors")).unwrap();
        let printed = finish(pti("serve --port 0 --model").arg(folder.path()), 1);
        causes.iter().for_each(|cause| assert_has(&printed, cause));
    }
}

/// As Qwen2.5-VL-32B's does.
#[test]
fn a_config_may_leave_out_the_default_windows() {
    let mut png = std::io::Cursor::new(Vec::new());
    let picture = image::RgbImage::from_fn(160, 16, |x, y| [(x * y) as u8, x as u8, 0].into());
    picture.write_to(&mut png, image::ImageFormat::Png).unwrap();
    let content = [image_part(png.get_ref(), "auto")];
    let request = json!({
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 1, "temperature": 0, "logprobs": true,
    });
    let answer = |window: serde_json::Value| {
        let folder = tempfile::tempdir().unwrap();
        copy_files("families/qwen2.5-vl-hub", folder.path());
        let path = folder.path().join("config.json");
        let mut config: serde_json::Value =
            std::fs::read_to_string(&path).unwrap().parse().unwrap();
        config["vision_config"]["window_size"] = window;
        std::fs::write(path, config.to_string()).unwrap();
        let mut command = pti("serve --port 0 --max-image-pixels 9999 --model");
        tokens_of(&Server::start(command.arg(folder.path())).unwrap().chat(&request))
    };
    assert_eq!(answer(json!(null)), answer(json!(112)));
    assert_ne!(answer(json!(null)), answer(json!(160)));
}
