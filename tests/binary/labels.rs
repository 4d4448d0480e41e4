//! Labels as labelling tools export them.

use image::ImageEncoder;
use image::codecs::png::PngEncoder;
use serde_json::{Value, json};

use crate::harness::{assert_has, fixture, tensor, with};
use crate::scoring::{Desk, assert_scores};

/// Photo 0 has a dog and a traffic light, and photo 1 a cat.
const YOLO: [&str; 2] = ["0 .5 .5 .2 .2\n1 .5 .5 .2 .2\n", "2 .5 .5 .2 .2\n"];
const NAMES: &str = "dog\ntraffic light\ncat\n";

fn desk() -> Desk {
    let desk = Desk::new();
    let texts = ["Animals: a dog at the traffic light.", "A dog and a cat, two animals."];
    desk.lines("a", [0, 1].map(|id| json!({"image_id": id, "caption": texts[id]})));
    desk
}

/// Of 4 mentions, the second photo's dog is invented.
#[track_caller]
fn assert_read(desk: &Desk, flags: &str) {
    let printed = desk.run(&format!("eval chair {flags} --answers a --out run"), 0);
    assert_has(&printed, "read 2 photos, 3 classes and 3 objects");
    let report = desk.read("run/report.json").parse().unwrap();
    assert_scores(&report, 0, &[("CHAIR_S", 50.0), ("CHAIR_I", 25.0), ("Recall", 100.0)]);
}

#[track_caller]
fn assert_refuses(desk: &Desk, flags: &str, cause: &str) {
    assert_has(&desk.run(&format!("eval chair {flags} --answers a --out run"), 1), cause);
}

fn coco() -> Value {
    let image = |id| json!({"id": id, "file_name": format!("{id}.png"), "width": 50, "height": 37});
    let object = |(image, id)| json!({"image_id": image, "category_id": id, "bbox": [5, 4, 20, 9]});
    let category = |(id, name)| json!({"id": id, "name": name, "supercategory": "animals"});
    json!({
        "images": ([0, 1].map(image)),
        "annotations": ([(0, 1), (0, 2), (1, 3)].map(object)),
        "categories": Value::from_iter((1..).zip(NAMES.lines()).map(category)),
    })
}

fn coco_with(place: &str, value: Value) -> String {
    let mut labels = coco();
    *labels.pointer_mut(place).unwrap() = value;
    labels.to_string()
}

#[test]
fn a_category_that_only_groups_others_or_has_no_name_is_no_class() {
    for name in ["animals", "", " "] {
        let desk = desk();
        let mut labels = coco();
        let unused = json!({"id": 0, "name": name, "supercategory": "none"});
        labels["categories"].as_array_mut().unwrap().insert(0, unused);
        assert_read(desk.write("coco.json", labels.to_string()), "--instances coco.json");
    }
}

#[test]
fn a_class_matches_however_its_words_are_joined() {
    for name in ["traffic-light", "Traffic_Light", "TrafficLight", " traffic  light "] {
        let labels = coco_with("/categories/1/name", name.into());
        assert_read(desk().write("coco.json", labels), "--instances coco.json");
    }
}

#[test]
fn classes_that_no_caption_names_get_a_warning() {
    let desk = desk();
    let classes = Value::from_iter((1..4).map(|id| json!({"id": id, "name": format!("c{id}")})));
    desk.write("odd.json", coco_with("/categories", classes))
        .write("usual.json", coco().to_string());
    desk.write("captions.json", r#"{"annotations": [{"image_id": 0, "caption": "A dog."}]}"#);
    let eval = "eval chair --captions captions.json --answers a --out run --instances";
    let printed = desk.run(&format!("{eval} odd.json"), 0);
    assert_has(&printed, "only 0 of 1 of the labels' captions name any class");
    assert_has(&printed, "only 0 of 2 of the model's captions name any class");
    assert!(!desk.run(&format!("{eval} usual.json"), 0).contains("name any class"));
}

#[test]
fn a_photo_from_a_folder_of_another_name_gets_a_warning() {
    let desk = desk();
    desk.write("coco.json", coco_with("/images/0/file_name", "train/0.png".into()));
    for (folder, warns) in [("val", true), ("train", false)] {
        desk.write(&format!("{folder}/0.png"), "");
        let eval =
            format!("eval chair --instances coco.json --images {folder} --answers a --out run");
        assert_eq!(desk.run(&eval, 0).contains("`train/0.png` is taken to be"), warns);
    }
}

#[test]
fn a_wrong_folder_or_a_parquet_file_is_named() {
    let desk = desk();
    desk.write("coco.json", coco().to_string()).write("other/9.png", "").write("x.parquet", "PAR1");
    assert_refuses(&desk, "--instances coco.json --images absent", "absent is not a folder");
    assert_refuses(&desk, "--instances coco.json --images other", "has none of the photos");
    for flags in
        ["--instances x.parquet", "--images x.parquet", "--images other --labels x.parquet"]
    {
        assert_refuses(&desk, flags, "Export its photos to a folder");
    }
}

/// `{}` in each pattern stands for `train` or `val`, which have one photo each.
fn yolo(images: &str, labels: &str, texts: [&str; 2]) -> Desk {
    let desk = desk();
    for (index, split) in ["train", "val"].into_iter().enumerate() {
        desk.write(&format!("{}/{index}.png", images.replace("{}", split)), "");
        desk.write(&format!("{}/{index}.txt", labels.replace("{}", split)), texts[index]);
    }
    desk.write("names.txt", NAMES);
    desk
}

const FOLDERS: &str = "--images images --labels labels --names names.txt";

#[test]
fn yolos_names_are_read_rightly_or_refused() {
    let desk = yolo("images", "labels", YOLO);
    for names in [
        NAMES,
        "\u{feff}dog\r\ntraffic light\r\ncat\r\n\r\n",
        "0 dog\n1 traffic light\n2 cat",
        "2: cat\n\n0: dog\n1: traffic light",
    ] {
        assert_read(desk.write("names.txt", names), FOLDERS);
    }
    for (names, cause) in [
        ("dog\n\ntraffic light\ncat", "line 2 is blank"),
        ("1 dog\n2 traffic light\n3 cat", "numbered from 1"),
        ("0 dog\n0 cat", "class 0 has two names"),
        ("dog\ncat", "class 2 has no name"),
    ] {
        assert_refuses(desk.write("names.txt", names), FOLDERS, cause);
    }
}

#[test]
fn a_number_that_belongs_to_a_name_stays_in_it() {
    let desk = yolo("images", "labels", YOLO);
    for names in [["0 deg", "45 deg", "90 deg"], ["0.5 l", "1.0 l", "2.0 l"], ["1 p", "2 p", "5 p"]]
    {
        desk.write("names.txt", names.join("\n"));
        let printed = desk.run(&format!("eval chair {FOLDERS} --answers a --out run"), 0);
        assert_has(&printed, &format!("The first classes are {names:?}"));
    }
}

#[test]
fn a_photo_beside_a_subfolder_does_not_hide_it() {
    let desk = desk();
    desk.write("images/0.png", "").write("labels/0.txt", YOLO[0]).write("names.txt", NAMES);
    assert_read(desk.write("images/more/1.png", "").write("labels/more/1.txt", YOLO[1]), FOLDERS);
}

#[test]
fn a_yolo_class_may_be_a_float_and_needs_no_box() {
    for texts in [["0.0 .5 .5 .2 .2\n1.000e+00 .5 .5 .2 .2", "2.0 .5 .5 .2 .2"], ["0\n1", "2"]] {
        assert_read(&yolo("images", "labels", texts), FOLDERS);
    }
    assert_refuses(&yolo("images", "labels", ["0.5 .5 .5 .2 .2", ""]), FOLDERS, "a class's number");
}

#[test]
fn a_data_yaml_leads_to_every_split() {
    let ultralytics = yolo("set/images/{}", "set/labels/{}", YOLO);
    let splits = "path: /elsewhere/set # root\ntrain: images/train\nval: images/val\ntest:\n";
    let names = "names:\n  0: dog\n  1: traffic light\n  2: cat\n";
    ultralytics.write("set/data.yaml", format!("{splits}{names}"));
    assert_read(&ultralytics, "--labels set/data.yaml");
    assert_read(ultralytics.write("set/A.YML", format!("{splits}{names}")), "--labels set/A.YML");
    assert_read(&ultralytics, "--images set/images --labels set/labels --names set/data.yaml");

    let roboflow = yolo("set/{}/images", "set/{}/labels", YOLO);
    let splits = "train: ../train/images\nval: ../val/images\ntest: ../test/images\n";
    roboflow
        .write("set/data.yaml", format!("{splits}nc: 3\nnames: ['dog', 'traffic-light', 'cat']"));
    assert_read(&roboflow, "--labels set/data.yaml");
    assert_read(&roboflow, "--images set --labels set --names names.txt");
    assert_refuses(roboflow.write("set/data.yaml", splits), "--labels set/data.yaml", "no `names`");
}

/// They depend on which pixels the objects cover.
#[track_caller]
fn directions(desk: &Desk, flags: &str) -> Vec<f32> {
    for (index, name) in ["wide", "other"].into_iter().enumerate() {
        let photo = image::open(fixture(format!("pictures/{name}.png"))).unwrap();
        desk.write(&format!("images/{index}.png"), "");
        let path = desk.path(&format!("images/{index}.png"));
        photo.resize_exact(50, 37, image::imageops::Nearest).save(path).unwrap();
    }
    let model = fixture("tiny");
    desk.run(&format!("extract --model {} {flags} --out d.safetensors", model.display()), 0);
    tensor(desk.path("d.safetensors"), "image.value")
}

#[test]
fn a_pose_is_its_box() {
    let of = |line: &str, flags: &str| {
        let desk = yolo("images", "labels", [line; 2]);
        desk.write("pose.yaml", "kpt_shape: [2, 2]\nnames: [dog]");
        directions(&desk, &format!("--images images --labels labels {flags}"))
    };
    let of_box = of("0 .5 .5 .4 .6", "");
    assert_eq!(of("0 .5 .5 .4 .6 .4 .3 2 0 0 0", ""), of_box);
    assert_eq!(of("0 .5 .5 .4 .6 .4 .3 .9 .1", "--names pose.yaml"), of_box);
    assert_ne!(of("0 .5 .5 .4 .6 .4 .3 .9 .1", ""), of_box);
    let unclear = yolo("images", "labels", ["0 .5 .5 .4 .6 .4 .3 .9 .1 .2 .2"; 2]);
    (0..2).for_each(|photo| {
        _ = unclear.write(
            &format!("images/{photo}.png"),
            std::fs::read(fixture("pictures/wide.png")).unwrap(),
        )
    });
    let refusal = unclear.run("extract --model absent --images images --labels labels --out d", 1);
    assert_has(&refusal, "may be polygons or keypoints");
}

#[test]
fn cocos_dialects_cover_the_same_pixels() {
    let of = |labels: String| {
        directions(desk().write("coco.json", labels), "--images images --instances coco.json")
    };
    let clean = of(coco().to_string());
    for (place, value) in [
        ("/annotations/2/bbox", json!(["5", "4.0", "20", "9"])),
        ("/annotations/2/image_id", json!(1.0)),
        ("/images/0/file_name", json!("images\\0.png")),
        ("/images/0/file_name", json!("C:\\Users\\a\\0.png")),
        ("/images/0/height", json!("37")),
    ] {
        assert_eq!(of(coco_with(place, value.clone())), clean, "{value}");
    }
    assert_ne!(of(coco_with("/annotations/2/bbox", json!([9, 9, 20, 9]))), clean);
}

#[test]
fn sizes_may_be_swapped_only_where_the_photo_is_stored_on_its_side() {
    let desk = desk();
    let flags = "--images images --instances coco.json";
    let clean = directions(desk.write("coco.json", coco().to_string()), flags);
    let swapped = json!({"id": 0, "file_name": "0.png", "width": 37, "height": 50});
    desk.write("coco.json", coco_with("/images/0", swapped));
    let extract =
        format!("extract --model {} {flags} --out e.safetensors", fixture("tiny").display());
    assert_has(&desk.run(&extract, 1), "its labels swap them");

    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    let turn_clockwise = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    encoder.set_exif_metadata(turn_clockwise.into()).unwrap();
    let on_its_side = image::open(desk.path("images/0.png")).unwrap().rotate270();
    on_its_side.write_with_encoder(encoder).unwrap();
    assert_has(
        &desk.write("images/0.png", file).run(&extract, 0),
        "before they were turned upright",
    );
    assert_eq!(tensor(desk.path("e.safetensors"), "image.value"), clean);
}

#[test]
fn an_id_that_stands_for_two_things_is_refused() {
    let desk = desk();
    for (place, id, cause) in [
        ("/categories/2/id", 1, "two categories have the id 1"),
        ("/images/1/id", 0, "two photos have the id 0"),
    ] {
        desk.write("coco.json", coco_with(place, id.into()));
        assert_refuses(&desk, "--instances coco.json", &format!("in coco.json, {cause}"));
    }
}

#[test]
fn yolos_files_are_found_in_any_case_and_with_any_line_ends_but_must_mostly_be_there() {
    let desk = yolo("images/{}", "labels/{}", YOLO);
    std::fs::remove_file(desk.path("labels/train/0.txt")).unwrap();
    desk.write("labels/train/0.TXT", YOLO[0].replace('\n', "\r"))
        .write("names.txt", NAMES.replace('\n', "\r"));
    assert_read(&desk, FOLDERS);
    for name in ["a", "b", "c"] {
        desk.write(&format!("images/val/{name}.png"), "");
    }
    assert_refuses(&desk, FOLDERS, "3 of a folder's 4 photos have no labels");
}

#[test]
fn answers_that_name_their_photos_are_matched_by_that() {
    let desk = desk();
    desk.write("coco.json", coco().to_string());
    let texts = ["Animals: a dog at the traffic light.", "A dog and a cat, two animals."];
    for (key, name) in [("file", "week/{}.png"), ("image_path", r"C:\week\{}.jpg")] {
        let record = |(row, photo): (usize, usize)| json!({"id": row, key: name.replace("{}", &photo.to_string()), "caption": texts[photo]});
        let failed = json!({"file": "cut.png", "caption": "", "error": "it is cut short"});
        desk.lines("a", [1, 0].into_iter().enumerate().map(record).chain([failed]));
        assert_read(&desk, "--instances coco.json");
    }
    for (record, cause) in [
        (json!({"file": "9.png"}), "0 questions are about 9.png"),
        (json!({"file": "1.png", "image_id": 0}), "answers `0`, which is not about 1.png"),
    ] {
        desk.lines(
            "a",
            [with(&record, json!({"caption": "A dog."})), json!({"file": "0.png", "caption": ""})],
        );
        assert_refuses(&desk, "--instances coco.json", cause);
    }
}
