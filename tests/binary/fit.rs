//! `pti fit`, from photos to a file that a server loads.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::harness::{CASES, Server, assert_has, fixture, pti, tensor, tokens_of, with};
use crate::scoring::Desk;
use crate::tools::function;

const FIT: &str = "fit --model tiny --dtype f32 --max-tokens 70";

/// The photos differ only after their last pixel.
fn desk(photos: usize) -> Desk {
    let desk = Desk::new();
    let picture = std::fs::read(fixture("pictures/wide.png")).unwrap();
    std::fs::create_dir(desk.path("photos")).unwrap();
    for index in 0..photos {
        desk.write(&format!("photos/{index}.png"), [&picture[..], &[index as u8]].concat());
    }
    std::os::unix::fs::symlink(fixture("tiny"), desk.path("tiny")).unwrap();
    desk
}

#[test]
fn a_fit_that_is_not_confirmed_stores_zeros_and_its_directions() {
    let desk = desk(40);
    let printed = desk.run(&format!("{FIT} --images photos --rounds 1 --out mine.safetensors"), 0);
    for part in
        ["40/40 passes", "fitted/random", "not confirmed on 20 other photos", "model-judged"]
    {
        assert_has(&printed, part);
    }
    // The tiny model names no object, so its judge finds none.
    assert_has(&printed, "fitted: no verdict. No photo is known to show any object");
    assert_has(&desk.read("mine.safetensors.fit/report.html"), "fitted");

    let mut serve = pti("serve --model tiny --dtype f32 --directions mine.safetensors --port 0");
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    let tokens = |pti| tokens_of(&server.chat(&with(&CASES["low"].request(), json!({"pti": pti}))));
    assert_eq!(tokens(json!(true)), tokens(json!(false)));
    assert_ne!(tokens(json!({"key": 1, "value": 1})), tokens(json!(false)));

    let eval = r#"eval chair --images photos --model tiny --directions mine.safetensors --max-tokens 2 --arm {"value":1} --out run"#;
    assert_has(&desk.run(eval, 0), "leaving out 20 questions");

    let tune = "tune --images photos --model tiny --directions mine.safetensors --out search";
    assert_has(&desk.run(tune, 1), "A fitted file is not tuned in place");
}

#[test]
fn a_killed_fit_resumes_to_the_same_directions_and_mixes_with_no_other() {
    let desk = desk(40);
    let command = |out: &str| format!("{FIT} --images photos --rounds 3 --out {out}");
    desk.run(&command("whole"), 0);

    let mut killed = pti(&command("resumed"));
    let mut killed =
        killed.current_dir(desk.path("")).stderr(std::process::Stdio::null()).spawn().unwrap();
    crate::harness::wait_until(|| desk.path("resumed.fit/state.json").exists());
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert_has(&desk.run(&command("resumed"), 0), "of 3 rounds are saved");
    let [whole, resumed] = ["whole", "resumed"].map(|file| tensor(desk.path(file), "image.value"));
    assert!(whole.iter().any(|&x| x != 0.0));
    assert!(whole.iter().zip(resumed).all(|(whole, resumed)| (whole - resumed).abs() < 1e-4));

    let other = desk.run(&(command("resumed") + " --prompt Hello"), 1);
    assert_has(&other, "holds a run in which photos, labels or prompt was");
    std::fs::remove_file(desk.path("resumed.fit/answers.jsonl")).unwrap();
    let other = desk.run(&(command("resumed") + " --prompt Hello"), 1);
    assert_has(&other, "holds a fit with other `photos, labels or prompt`");
}

#[test]
fn copies_and_damaged_photos_do_not_count_toward_the_fewest() {
    let desk = desk(39);
    std::fs::copy(desk.path("photos/0.png"), desk.path("photos/copy.png")).unwrap();
    desk.write("photos/cut.png", &std::fs::read(desk.path("photos/0.png")).unwrap()[..300]);
    let printed = desk.run(&format!("{FIT} --images photos --out mine.safetensors"), 1);
    assert_has(&printed, "leaving out photos/cut.png");
    assert_has(&printed, "20 photos to learn from and 20 to confirm on, and has 39 different ones");
}

/// For the tiny model.
fn direction_file(format_version: &str) -> Vec<u8> {
    let values = [0.25f32; 2 * 2 * 16];
    let view = TensorView::new(Dtype::F32, vec![2, 2, 16], bytemuck::cast_slice(&values)).unwrap();
    let tensors = ["image.key", "image.value", "text.key", "text.value"].map(|name| (name, &view));
    let strengths = r#"{"image_key": 1, "image_value": 1, "text_key": 1, "text_value": 1}"#;
    let metadata =
        [("format_version", format_version), ("model", "tiny"), ("strengths", strengths)];
    let metadata = metadata.map(|(key, value)| (key.into(), value.into()));
    safetensors::serialize(tensors, Some(metadata.into())).unwrap()
}

#[test]
fn fitted_directions_shift_a_formatted_answer_only_if_it_asks() {
    let is_shifted = |server: &Server, fields| {
        let request = with(&CASES["low"].request(), json!({"ignore_eos": false}));
        !server.chat(&with(&request, fields))["pti"].is_null()
    };
    let serve = |format_version: &str| {
        let desk = Desk::new();
        desk.write("own.safetensors", direction_file(format_version));
        let mut command = pti("serve --model tiny --port 0 --directions");
        Server::start(command.arg(desk.path("own.safetensors"))).unwrap()
    };
    let [extracted, fitted] = ["1", "2"].map(serve);
    let choice = json!({"pti": null, "guided_choice": ["no"]});
    let call =
        json!({"pti": null, "tools": [function("wait", json!({}))], "tool_choice": "required"});
    assert!(is_shifted(&fitted, json!({"pti": null})));
    for format in [choice, call] {
        assert!(is_shifted(&extracted, format.clone()));
        assert!(is_shifted(&fitted, with(&format, json!({"pti": true}))));
        assert!(!is_shifted(&fitted, format));
    }
}
