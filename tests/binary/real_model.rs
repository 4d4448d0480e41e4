//! The real 256M model, from the hub.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;

use crate::harness::{Server, assert_has, image_part, pti, streamed_text, with};

fn disc(colour: [u8; 3]) -> Vec<u8> {
    let inside = |x: u32, y: u32| x.abs_diff(200).pow(2) + y.abs_diff(200).pow(2) < 140 * 140;
    let picture =
        RgbImage::from_fn(400, 400, |x, y| Rgb(if inside(x, y) { colour } else { [255; 3] }));
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).unwrap();
    png.into_inner()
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
        assert_eq!(steered[0]["pti"]["directions"], "smolvlm-256m");
        assert_eq!(steered[0]["pti"]["image_value"], 0.3);
        assert_has(&streamed_text(&steered, 0).to_lowercase(), name);
        assert_eq!(steered.last().unwrap()["choices"][0]["finish_reason"], "stop");

        let unsteered = server.stream(&with(&request, json!({"pti": false})));
        assert_ne!(steered[1]["choices"][0]["logprobs"], unsteered[1]["choices"][0]["logprobs"]);
    }
}
