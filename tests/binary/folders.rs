//! Folders as people keep them, and sidecars.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use crate::documents::{BLUE, RED_TOP, pdf};
use crate::harness::{assert_has, fixture};
use crate::scoring::Desk;

fn caption(desk: &Desk, arguments: &str, code: i32) -> String {
    let model = fixture("tiny").canonicalize().unwrap();
    desk.run(&format!("caption --model {} --max-tokens 9 {arguments}", model.display()), code)
}

fn rows(desk: &Desk, name: &str) -> Vec<Value> {
    desk.read(name).lines().map(|line| line.parse().unwrap()).collect()
}

fn photo(name: &str) -> Vec<u8> {
    std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap()
}

#[test]
fn every_picture_and_page_gets_a_row_and_a_systems_own_files_none() {
    let desk = Desk::new();
    for name in ["a.jpe", "@eaDir/a.jpg", "#recycle/b.jpg", "$Recycle.Bin/c.jpg", "notes.md"] {
        desk.write(&format!("box/{name}"), photo("one"));
    }
    for name in [b"box/caf\xe8.png", b"box/caf\xe9.png"] {
        std::fs::write(desk.path("").join(OsStr::from_bytes(name)), photo("two")).unwrap();
    }
    desk.write("box/new.jxl", b"\xff\x0a")
        .write("box/scan.pdf", pdf(&[("", RED_TOP), ("", BLUE)], &[], ""));
    let printed = caption(&desk, "box --out out.jsonl", 3);
    assert_has(&printed, "skipped 1 files");
    assert_has(&printed, "5 captions were cut short");
    let rows = rows(&desk, "out.jsonl");
    let listed = rows.iter().map(|row| json!([row["file"], row["page"], row["finish_reason"]]));
    let expected = json!([
        ["box/a.jpe", null, "length"],
        [r"box/caf\xE8.png", null, "length"],
        [r"box/caf\xE9.png", null, "length"],
        ["box/new.jxl", null, null],
        ["box/scan.pdf", 1, "length"],
        ["box/scan.pdf", 2, "length"],
    ]);
    assert_eq!(Value::from_iter(listed), expected);
    assert_has(rows[3]["error"].as_str().unwrap(), "JPEG XL");
    assert_ne!(rows[4]["caption"], rows[5]["caption"]);

    desk.lines("out.jsonl", rows[..5].iter().cloned());
    assert_has(&caption(&desk, "box --out out.jsonl", 3), "4 photos had their captions already");
    assert_eq!(self::rows(&desk, "out.jsonl"), rows);
}

#[test]
fn sidecars_are_written_and_only_our_own_are_replaced() {
    let desk = Desk::new();
    desk.write("set/a.png", photo("one"))
        .write("set/deep/b.png", photo("two"))
        .write("set/c.png", photo("wide"));
    desk.write("set/c.txt", "Mine").write("set/c.xmp", "Mine");
    let command = "set --sidecar txt,xmp,metadata --out out.jsonl";
    assert_has(&caption(&desk, command, 0), "c.txt is kept");
    let captions = Vec::from_iter(
        rows(&desk, "out.jsonl")
            .iter()
            .map(|row| row["caption"].as_str().unwrap().trim().to_owned()),
    );
    assert_eq!(desk.read("set/a.txt"), format!("{}\n", captions[0]));
    assert_eq!(
        rows(&desk, "set/deep/metadata.jsonl")[0],
        json!({"file_name": "b.png", "text": captions[2]})
    );
    assert!(desk.path("set/deep/b.png.xmp").exists() && !desk.path("set/c.png.xmp").exists());

    desk.write("set/deep/b.txt", "Corrected");
    let mut edited = rows(&desk, "out.jsonl");
    edited[0]["caption"] = json!("A <b> & \u{7}\"c\"");
    desk.lines("out.jsonl", edited);
    caption(&desk, command, 0);
    assert_has(&desk.read("set/a.txt"), "A <b> &");
    assert_has(&desk.read("set/a.png.xmp"), ">A &lt;b&gt; &amp;  &quot;c&quot;<");
    assert_eq!(
        ["c.txt", "c.xmp", "deep/b.txt"].map(|name| desk.read(&format!("set/{name}"))),
        ["Mine", "Mine", "Corrected"]
    );
}

#[test]
fn a_stored_rows_keywords_are_the_supported_objects_that_its_caption_still_has() {
    let desk = Desk::new();
    let header = "file,caption,objects,doubted,removed,error";
    let row = r#"a.png,A Hot dog and a cup,"hot dog 0.91, cup 0.20, fork 0.95",cup 0.20,,"#;
    desk.write("a.png", photo("one")).write("out.csv", format!("{header}\n{row}\n"));
    caption(&desk, "a.png --sidecar xmp --out out.csv", 0);
    assert_has(&desk.read("a.png.xmp"), "<rdf:Bag><rdf:li>hot dog</rdf:li></rdf:Bag>");
}

#[test]
fn a_replaced_pdf_has_rows_for_its_pages_alone() {
    let desk = Desk::new();
    desk.write("box/a.png", photo("one"));
    let pages_after = |file: Vec<u8>, code| {
        caption(desk.write("box/b.pdf", file), "box --out out.jsonl", code);
        Value::from_iter(rows(&desk, "out.jsonl")[1..].iter().map(|row| row["page"].clone()))
    };
    assert_eq!(pages_after(b"%PDF-1.7".into(), 3), json!([null]));
    assert_eq!(pages_after(pdf(&[("", BLUE); 3], &[], ""), 0), json!([1, 2, 3]));
    let undrawn = "/Annots[<</Subtype/Ink/Rect[0 0 9 9]>>]";
    for _ in 0..2 {
        assert_eq!(pages_after(pdf(&[("", RED_TOP), (undrawn, BLUE)], &[], ""), 3), json!([1, 2]));
    }
}
