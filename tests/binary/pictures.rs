//! Pictures as people send them. `prompt::picture` tests each kind of file.

use std::io::Cursor;

use image::{GrayImage, ImageFormat, RgbImage};
use rand::{RngCore, SeedableRng};
use serde_json::{Value, json};

use crate::harness::{
    Server, assert_refused, fixture, image_part, tokens_of, user, wait_until, with,
};

fn noise(width: u32, height: u32) -> Value {
    let mut picture = RgbImage::new(width, height);
    let mut file = Cursor::new(Vec::new());
    rand_chacha::ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut picture);
    picture.write_to(&mut file, ImageFormat::Bmp).unwrap();
    image_part(file.get_ref(), "low")
}

#[test]
fn thin_ones_and_a_file_of_twelve_megabytes_are_answered() {
    let server = Server::tiny("");
    for (width, height) in [(257, 27), (1093, 5), (1, 1), (1, 9000), (2000, 2000)] {
        for detail in ["low", "auto", "high", "original"] {
            let mut part = noise(width, height);
            part["image_url"]["detail"] = detail.into();
            server.chat(&user(json!([part])));
        }
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    let mut bomb = Cursor::new(Vec::new());
    GrayImage::new(16000, 16000).write_to(&mut bomb, ImageFormat::Png).unwrap();
    let server = Server::tiny("");
    for (bytes, cause) in [
        (&bomb.get_ref()[..], "it is 16000 x 16000"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "the HEIC file is damaged"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "it is AVIF"),
        (b"<?xml version=\"1.0\"?>\n<svg/>", "it is SVG"),
        (b"\xff\x0a\0\0", "it is JPEG XL"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "cut short"),
        (b"", "not a JPEG, PNG"),
    ] {
        assert_refused(server.ask(&user(json!([image_part(bytes, "auto")]))), 400, cause);
    }
    assert!(server.memory("VmHWM") < 200_000, "the huge picture was decoded");
}

#[test]
fn a_heic_file_is_the_picture_that_libheif_shows() {
    let server = Server::tiny("");
    let request = |file: &[u8]| {
        with(&user(json!([image_part(file, "low")])), json!({"logprobs": true, "temperature": 0}))
    };
    let read = |name: String| std::fs::read(fixture("pictures").join(name)).unwrap();
    let logprob = |name| tokens_of(&server.chat(&request(&read(name))))[0].1;
    let [turned, clear] = ["turned", "clear"].map(|name| {
        let expected = logprob(format!("{name}-heic.png"));
        assert!((logprob(format!("{name}.heic")) - expected).abs() < 0.01, "{name}");
        expected
    });
    assert!((turned - clear).abs() > 0.03, "the model does not tell these pictures apart");
    let whole = read("turned.heic".into());
    assert_refused(server.ask(&request(&whole[..whole.len() - 20])), 400, "cut short");
}

#[test]
fn each_page_of_a_tiff_file_is_an_image() {
    let server = Server::tiny("--max-images 2");
    let request = |names: &[&str]| {
        let part = |name| image_part(&std::fs::read(fixture("kinds").join(name)).unwrap(), "low");
        let fields = json!({"logprobs": true, "temperature": 0, "cache_salt": names.concat()});
        with(&user(names.iter().map(part).collect()), fields)
    };
    let answer = |names| tokens_of(&server.chat(&request(names)));
    assert_eq!(answer(&["two-pages.tiff"]), answer(&["zip.tiff", "grey-8.tiff"]));
    let three = request(&["zip.tiff", "two-pages.tiff"]);
    assert_refused(server.ask(&three), 400, "each page is an image, and the limit is 2");
    assert_refused(server.ask(&request(&["tiled-planar.tiff"])), 400, "Convert it to JPEG or PNG");
}

#[test]
fn the_same_bytes_in_another_shape_are_no_cache_hit() {
    let server = Server::tiny("");
    let answer = |(width, height), salt: &str| {
        let fields = json!({"logprobs": true, "temperature": 0, "cache_salt": salt});
        tokens_of(&server.chat(&with(&user(json!([noise(width, height)])), fields)))[0].1
    };
    let [a, b] = [(30, 150), (150, 30)];
    let cold = [answer(a, "a"), answer(b, "b")];
    assert!((cold[0] - cold[1]).abs() > 1e-3);
    for (size, expected) in [(a, cold[0]), (b, cold[1]), (a, cold[0])] {
        assert!((answer(size, "shared") - expected).abs() < 1e-5);
    }
}

#[test]
fn a_picture_that_there_is_no_memory_for_is_a_503() {
    // One pixel of 16-bit RGBA, under a header that promises a gigabyte.
    let mut png = Cursor::new(Vec::new());
    image::DynamicImage::new_rgba16(1, 1).write_to(&mut png, ImageFormat::Png).unwrap();
    let mut png = png.into_inner();
    png[16..24].copy_from_slice(&[11_000u32.to_be_bytes(); 2].concat());
    let mut checksum = flate2::Crc::new();
    checksum.update(&png[12..29]);
    png[29..33].copy_from_slice(&checksum.sum().to_be_bytes());

    let server = Server::tiny("--device cpu");
    let small = user(json!([noise(9, 9)]));
    server.chat(&small);
    let most = 1024 * server.memory("VmSize") + (1 << 30);
    rlimit::prlimit(server.id() as i32, rlimit::Resource::AS, Some((most, most)), None).unwrap();
    assert_refused(server.ask(&user(json!([image_part(&png, "low")]))), 503, "not enough memory");
    server.chat(&small);
}

#[test]
fn pages_take_turns_and_stop_with_their_request() {
    let mut file = Cursor::new(Vec::new());
    let deflate = tiff::encoder::Compression::Deflate(Default::default());
    let mut pages = tiff::encoder::TiffEncoder::new(&mut file).unwrap().with_compression(deflate);
    for _ in 0..50 {
        pages
            .write_image::<tiff::encoder::colortype::Gray8>(2000, 2000, &vec![255; 4_000_000])
            .unwrap();
    }
    let long = user(json!([image_part(file.get_ref(), "low")]));
    let server = Server::tiny("");
    let clients = [(); 8].map(|()| server.begin(&long));
    wait_until(|| server.metric("vllm:num_requests_waiting") == 8.0);
    // Were a file unpacked whole, some would have been answered before this.
    server.chat(&user(json!([noise(9, 9)])));
    assert_eq!(server.metric("vllm:request_success_total"), 1.0);

    drop(clients);
    for _ in 0..8 {
        server.log_line_with("status=499");
    }
    wait_until(|| server.metric("pti:queued_bytes") == 0.0);
    assert_eq!(server.metric("pti:tiles_encoded_total"), 1.0);
}
