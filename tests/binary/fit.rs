//! `pti fit`, from photos to a file that a server loads.

use std::collections::BTreeSet;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_has, fixture, pti, tensor, tokens_of, with};
use crate::scoring::Desk;
use crate::tools::function;

const FIT: &str = "fit --model tiny --dtype f32 --detail low --max-tokens 70";

/// The photos differ only after their last pixel.
pub fn desk(photos: usize) -> Desk {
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
}

/// The tiny model as `copy`, with a word in place of each byte that prompts lack. Every other one of
/// those words is labelled in every photo.
fn with_words(desk: &Desk, photos: usize) {
    let mut tokenizer: Value = desk.copy_model().read("copy/tokenizer.json").parse().unwrap();
    let mut words = Vec::new();
    let mut respell = |(token, id): (&String, &Value)| {
        if token.is_ascii() || token.contains(['Ġ', 'Ċ']) {
            return (token.clone(), id.clone());
        }
        words.push(format!("thing{id}"));
        (format!("Ġthing{id}Ġ"), id.clone())
    };
    let vocabulary = &mut tokenizer["model"]["vocab"];
    *vocabulary = vocabulary.as_object().unwrap().iter().map(&mut respell).collect();
    let objects = |photo| {
        words.iter().step_by(2).map(move |word| json!({"image_id": photo, "category_id": word}))
    };
    let labels = json!({
        "images": Value::from_iter((0..photos).map(|id| json!({"id": id, "file_name": format!("{id}.png")}))),
        "categories": Value::from_iter(words.iter().map(|word| json!({"id": word, "name": word}))),
        "annotations": Value::from_iter((0..photos).flat_map(objects)),
    });
    desk.write("copy/tokenizer.json", tokenizer.to_string())
        .write("instances.json", labels.to_string());
}

#[test]
fn a_fit_that_stops_the_inventing_is_confirmed_and_steers_by_default() {
    let desk = desk(40);
    with_words(&desk, 40);
    let model = "--model copy --dtype f32";
    let fit = format!(
        "fit {model} --images photos --instances instances.json --detail low --max-tokens 4"
    );
    let printed = desk.run(&format!("{fit} --rounds 12 --out mine.safetensors"), 0);
    assert_has(&printed, "round 1 begins with CHAIR_S");
    assert_has(&printed, "The fit beat the controls on 20 other photos.");
    assert_has(&printed, "stores image_key 1, image_value 1, text_key 1, text_value 1");

    let labels = desk.read("instances.json");
    let invented = |flags: &str| {
        let caption =
            format!("caption photos/0.png {model} --detail low --max-tokens 4 --verify off");
        let printed = desk.run(&format!("{caption} --directions mine.safetensors {flags}"), 0);
        let named = printed.split_whitespace().filter(|word| word.starts_with("thing"));
        named.filter(|word| !labels.contains(&format!(r#""category_id":"{word}""#))).count()
    };
    assert_eq!(invented(""), 0);
    assert_ne!(invented("--pti false"), 0);

    // One more round, from that file, is confirmed on the same photos and moves it only a little.
    let further = format!("{fit} --from mine.safetensors --rounds 1 --seed 2");
    assert_has(&desk.run(&format!("{further} --out further"), 0), "other 20 photos");
    let [first, second] =
        ["mine.safetensors", "further"].map(|file| tensor(desk.path(file), "image.value"));
    assert!(first != second && first.iter().any(|weight| weight.abs() > 0.05));
    assert!(first.iter().zip(second).all(|(first, second)| (first - second).abs() < 0.05));
    let answered = |file: &str| {
        let lines = desk.read(&format!("{file}.fit/answers.jsonl"));
        BTreeSet::from_iter(
            lines.lines().map(|line| line.parse::<Value>().unwrap()["id"].to_string()),
        )
    };
    assert_eq!(answered("further"), answered("mine.safetensors"));
}

#[test]
fn a_fit_is_confirmed_on_every_photo_that_its_rounds_did_not_reach() {
    let desk = desk(110);
    desk.write("pages/a.png", std::fs::read(fixture("pictures/tall.png")).unwrap());
    let fit =
        "fit --model tiny --images photos --detail low --max-tokens 2 --rounds 1 --held-back 20";
    assert_has(
        &desk.run(&format!("{fit} --leave-alone pages --out mine"), 0),
        "on 30 other photos",
    );
    assert_has(&desk.run("directions show mine", 0), "photos             80");
    assert_has(&desk.run(&format!("{fit} --out mine"), 1), "left alone");
    assert_has(
        &desk.run(&format!("{fit} --from smolvlm-500m --out other"), 1),
        "these are extracted",
    );
    assert_has(
        &desk.run(&format!("{fit} --from smolvlm-500m-fitted --out other"), 1),
        "--from is for 32 layers",
    );
}

#[test]
fn a_version_1_state_resumes_under_the_defaults_that_it_began_with() {
    let desk = desk(40);
    desk.write("old.fit/state.json", std::fs::read(fixture("formats/fit-state-1.json")).unwrap());
    assert_has(
        &desk.run("fit --model tiny --images photos --rounds 2 --out old", 0),
        "1 of 2 rounds are saved",
    );
    let run: Value = desk.read("old.fit/run.json").parse().unwrap();
    let settings = ["dtype", "detail", "max_tokens", "decoding"].map(|name| &run["settings"][name]);
    assert_eq!(json!(settings), json!(["bf16", "low", 192, "greedy"]));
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
    assert_has(&other, "holds work in which photos, labels or prompt was");
    std::fs::remove_file(desk.path("resumed.fit/answers.jsonl")).unwrap();
    let other = desk.run(&(command("resumed") + " --prompt Hello"), 1);
    assert_has(&other, "state.json holds work in which photos, labels or prompt was");
}

#[test]
fn copies_and_damaged_photos_do_not_count_toward_the_fewest() {
    let desk = desk(39);
    std::fs::copy(desk.path("photos/0.png"), desk.path("photos/copy.png")).unwrap();
    desk.write("photos/cut.png", &std::fs::read(desk.path("photos/0.png")).unwrap()[..300]);
    let printed = desk.run(&format!("{FIT} --images photos --out mine.safetensors"), 1);
    assert_has(&printed, "leaving out photos/cut.png");
    assert_has(&printed, "20 photos to work on and 20 to confirm on, and has 39 different ones");
}

/// For the tiny model.
pub fn direction_file(format_version: &str) -> Vec<u8> {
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
        desk.write("pti.toml", "[presets.cool]\ntemperature = 0\n[presets.half]\nvalue = 0.5");
        let mut command = pti("serve --model tiny --port 0 --directions");
        command.arg(desk.path("own.safetensors")).arg("--config").arg(desk.path("pti.toml"));
        Server::start(&mut command).unwrap()
    };
    let [extracted, fitted] = ["1", "2"].map(serve);
    let choice = json!({"pti": null, "structured_outputs": {"choice": ["no"]}});
    let call =
        json!({"pti": null, "tools": [function("wait", json!({}))], "tool_choice": "required"});
    assert!(is_shifted(&fitted, json!({"pti": null})));
    for format in [choice, call] {
        assert!(is_shifted(&extracted, format.clone()));
        assert!(is_shifted(&fitted, with(&format, json!({"pti": true}))));
        for (name, asks) in [("own", true), ("half", true), ("cool", false)] {
            let named = with(&format, json!({"model": format!("tiny:{name}")}));
            assert_eq!(is_shifted(&fitted, named), asks, "{name}");
        }
        assert!(!is_shifted(&fitted, format));
    }
}
