//! `pti extract` and `pti directions show`.

use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_has, finish, fixture, pti, tensor};
use crate::scoring::Desk;

const EXTRACT: &str = "extract --model tiny --dtype f32 --instances extract/instances.json";

fn extract(flags: &str, out: &Path) -> String {
    finish(pti(&format!("{EXTRACT} --images pictures {flags} --overwrite --out")).arg(out), 0)
}

#[test]
fn directions_match_pytorchs_and_can_be_served() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("mine.safetensors");
    for kernels in ["auto", "portable"] {
        let flags = r#"--captions extract/captions.json --strengths {"value":0.5,"text_value":1}"#;
        assert_has(&extract(&format!("{flags} --kernels {kernels}"), &out), "3/3 photos");
        for name in ["image.key", "image.value", "text.key", "text.value"] {
            let expected = tensor("extract/expected.safetensors", name);
            for (actual, expected) in tensor(&out, name).iter().zip(expected) {
                assert!((actual - expected).abs() < 0.01, "{name}: {actual} is not {expected}");
            }
        }
        // The shift normalises a direction, so rounding noise here would push at full strength.
        assert_eq!(tensor(&out, "text.value")[..32], [0.0; 32]);
    }
    let shown = finish(pti("directions show").arg(&out), 0);
    let shown = shown.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(&shown, "model tiny shape 2 layers x 2 KV heads x 16");
    assert_has(&shown, "image_key 0, image_value 0.5, text_key 0, text_value 1");
    assert_has(&shown, "components 1 detail low");
    assert_has(&shown, "samples 3");

    // Under another name, the model is known by its weights.
    let server =
        Server::start(pti("serve --model ./tiny --port 0 --directions").arg(&out)).unwrap();
    assert!(!server.startup_log.contains("WARN"), "{}", server.startup_log);
    assert_eq!(server.chat(&CASES["stored"].request())["pti"]["directions"], "mine");
}

#[test]
fn without_captions_the_text_directions_are_zero() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    assert_has(&extract("", &out), "the text directions will be zero");
    assert_eq!([tensor(&out, "text.key"), tensor(&out, "text.value")].concat(), [0.0; 128]);
    assert_has(&finish(pti("directions show").arg(&out), 0), "image_key 0, image_value 0,");
}

#[test]
fn the_seed_picks_the_samples() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out");
    let run = |seed: u32| {
        assert_has(&extract(&format!("--samples 1 --seed {seed}"), &out), "1/1 photos");
        tensor(&out, "image.value")
    };
    let first = run(0);
    assert_eq!(run(0), first);
    assert!((1..8).any(|seed| run(seed) != first));
}

#[test]
fn a_mistake_is_reported_before_the_model_loads() {
    for (flags, code, cause) in [
        ("--images tiny --out x", 1, "wide.png is labelled, but there is no such file"),
        ("--images pictures --out nowhere/x", 1, "cannot write nowhere/x"),
        ("--images pictures --out x --captions masks.json", 1, "cannot read masks.json"),
        (r#"--images pictures --out x --strengths {"key":5}"#, 2, "from -4 to 4"),
    ] {
        let printed = finish(&mut pti(&format!("{EXTRACT} {flags}")), code);
        assert_has(&printed, cause);
        assert!(!printed.contains("loading"), "{printed}");
    }
}

#[test]
fn a_box_gives_what_its_mask_gives_in_either_form() {
    let desk = Desk::new();
    desk.write("photos/a.png", std::fs::read(fixture("pictures/forty.png")).unwrap());
    let images = json!([{"id": 5, "file_name": "a.png"}]);
    let coco = |mask: Value| {
        let object =
            json!({"image_id": 5, "category_id": 1, "bbox": [4, 10, 20, 10], "segmentation": mask});
        json!({"images": images, "annotations": [object], "categories": [{"id": 1, "name": "Fork_Lift"}]}).to_string()
    };
    desk.write("mask", coco(json!([[4, 10, 24, 10, 24, 20, 4, 20]])))
        .write("box", coco(json!([])))
        .write("wedge", coco(json!([[4, 10, 24, 10, 4, 20]])));
    desk.write("yolo/a.txt", "\u{feff}0 0.35 0.375 0.5 0.25\r\n\r\n").write("names", "fork lift\n");
    desk.write(
        "captions",
        json!({"images": images, "annotations": [{"image_id": 5, "caption": "Two fork lifts."}]})
            .to_string(),
    );
    let extract = |flags: &str, code| {
        desk.run(
            &format!(
                "extract --model {} --images photos --captions captions --out out --overwrite {flags}",
                fixture("tiny").display()
            ),
            code,
        )
    };
    let directions = |flags: &str| {
        extract(flags, 0);
        ["image.value", "text.key"].map(|name| tensor(desk.path("out"), name))
    };
    let expected = directions("--instances mask");
    assert!(expected[1].iter().any(|&x| x != 0.0), "the category's name was not found");
    for flags in ["--instances box", "--instances wedge --boxes", "--labels yolo --names names"] {
        assert_eq!(directions(flags), expected, "{flags}");
    }
    assert_ne!(directions("--instances wedge"), expected);
    desk.write("yolo/a.txt", "\n0 14 15 20 10");
    assert_has(&extract("--labels yolo", 1), "a.txt: line 2: its numbers are not shares");
}
