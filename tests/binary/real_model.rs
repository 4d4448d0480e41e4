//! The real 256M model, from the hub.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::harness::{Server, assert_has, image_part, pti, streamed_text, user, with};
use crate::scoring::Desk;

fn drawn(is_inside: impl Fn(u32, u32) -> bool, colour: [u8; 3]) -> Vec<u8> {
    let picture =
        RgbImage::from_fn(400, 400, |x, y| Rgb(if is_inside(x, y) { colour } else { [255; 3] }));
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).unwrap();
    png.into_inner()
}

fn disc(colour: [u8; 3]) -> Vec<u8> {
    drawn(|x, y| x.abs_diff(200).pow(2) + y.abs_diff(200).pow(2) < 140 * 140, colour)
}

#[test]
fn streams_a_steered_answer_about_a_picture() {
    let mut serve = pti("serve --model HuggingFaceTB/SmolVLM-256M-Instruct --port 0");
    let server = Server::start(&mut serve).unwrap();
    for (name, colour) in [("red", [220, 20, 20]), ("blue", [20, 20, 220])] {
        let question = json!({"type": "text", "text": "What color is the circle?"});
        let messages =
            json!([{"role": "user", "content": [image_part(&disc(colour), "low"), question]}]);
        let request = json!({"messages": messages, "temperature": 0, "max_tokens": 30, "logprobs": true, "pti": {"image_value": 0.3}});
        let steered = server.stream(&request);
        assert_eq!(steered[0]["pti"]["directions"], "smolvlm-256m-fitted");
        assert_eq!(steered[0]["pti"]["image_value"], 0.3);
        assert_has(&streamed_text(&steered, 0).to_lowercase(), name);
        assert_eq!(steered.last().unwrap()["choices"][0]["finish_reason"], "stop");

        let unsteered = server.stream(&with(&request, json!({"pti": false})));
        assert_ne!(steered[1]["choices"][0]["logprobs"], unsteered[1]["choices"][0]["logprobs"]);
    }
}

/// The tiny models' tiles are too small to show print.
#[test]
fn fitted_directions_spare_print_on_paper_unless_they_are_asked_for() {
    let bytes = 0.01f32.to_le_bytes().repeat(30 * 3 * 64);
    let tensors = ["image.key", "image.value", "text.key", "text.value"]
        .map(|name| (name, TensorView::new(Dtype::F32, vec![30, 3, 64], &bytes).unwrap()));
    let model = "HuggingFaceTB/SmolVLM-256M-Instruct";
    let metadata = json!({"format_version": "3", "weighted": "true", "model": model, "strengths": r#"{"key": 1}"#});
    let desk = Desk::new();
    let file = safetensors::serialize(tensors, serde_json::from_value(metadata).unwrap());
    desk.write("fitted.safetensors", file.unwrap());
    let mut serve = pti(&format!("serve --model {model} --port 0 --directions"));
    let server = Server::start(serve.arg(desk.path("fitted.safetensors"))).unwrap();

    let page = drawn(|x, y| (40..360).contains(&x) && x % 6 < 2 && y % 24 < 9, [30; 3]);
    let speck_on_snow = drawn(|x, y| x.abs_diff(200) < 10 && y.abs_diff(200) < 20, [30; 3]);
    let object_on_white = disc([30; 3]);
    for (pictures, pti, is_steered) in [
        (vec![&page], None, false),
        (vec![&page], Some(true), true),
        (vec![&speck_on_snow], None, true),
        (vec![&object_on_white], None, true),
        (vec![&page, &object_on_white], None, true),
    ] {
        let request = user(pictures.iter().map(|picture| image_part(picture, "low")).collect());
        let response = server.chat(&with(&request, json!({"max_tokens": 1, "pti": pti})));
        assert_eq!(response["pti"].is_object(), is_steered, "{response}");
    }
}
