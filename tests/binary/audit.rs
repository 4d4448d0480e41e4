//! `pti verify`.

use serde_json::{Value, json};

use crate::claims::verified;
use crate::harness::{assert_has, fixture, tuned_dtype};
use crate::opinions::{asking, opinionated, picture, rounded, with_opinions};
use crate::scoring::Desk;

const CAPTIONS: [(&str, &str); 4] = [
    ("wide", "Un cavallo."),
    ("tall", "A dog, and a cat."),
    ("one", "A red bus."),
    ("two", "A cow."),
];

#[test]
fn captions_from_any_source_are_listed_with_the_most_doubtful_first() {
    let (desk, model) = (Desk::new(), opinionated("tiny"));
    let mut csv = String::from("\u{feff}Text;File_Name\r\n");
    for (name, caption) in CAPTIONS {
        let photo = std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap();
        desk.write(&format!("set/{name}.png"), photo);
        desk.write(&format!("set/{name}.txt"), format!("{caption}\r\n"));
        csv += &format!("{caption};{name}.png\r\n");
    }
    desk.write("table.csv", csv + ";\r\n");
    let line = |(name, caption)| json!({"image": format!("{name}.png"), "caption": [caption]});
    desk.lines("set/metadata.jsonl", CAPTIONS.into_iter().map(line));
    let flags = format!(
        "--model {} --dtype {} --detail low --threshold 1",
        model.path().display(),
        tuned_dtype()
    );

    let server = with_opinions("");
    for source in ["set", "table.csv --images set", "set/metadata.jsonl"] {
        desk.run(&format!("verify {source} {flags} --out out.jsonl --overwrite"), 0);
        let rows: Vec<Value> =
            desk.read("out.jsonl").lines().map(|line| line.parse().unwrap()).collect();
        let mut lowest = Vec::new();
        for row in &rows {
            let (name, caption) =
                CAPTIONS.into_iter().find(|(_, caption)| row["caption"] == *caption).unwrap();
            assert!(row["file"].as_str().unwrap().ends_with(&format!("{name}.png")));
            let mut request = asking(&picture(name), "");
            request["verify"] = json!({"threshold": 1});
            let served = verified(&server, &request, caption);
            for key in ["status", "objects", "details"] {
                assert_eq!(rounded(&row[key]), rounded(&served[key]));
            }
            let claims =
                ["objects", "details"].into_iter().flat_map(|key| row[key].as_array().unwrap());
            lowest.push(
                claims.map(|claim| claim["confidence"].as_f64().unwrap()).fold(1.0, f64::min),
            );
        }
        assert!(lowest.len() == 4 && lowest.is_sorted(), "{lowest:?}");
    }

    desk.write("set/two.txt", b"Caf\xe9");
    let printed = desk.run(&format!("verify set {flags}"), 3);
    assert_has(&printed, "two.txt");
    assert_has(&printed, "Doubted: ");
    desk.write("commas.csv", "file,caption\nwide.png,A dog, and a cat\n")
        .write("other.csv", "a,b\n");
    for (arguments, cause) in [
        ("table.csv", "no caption could be checked. wide.png"),
        ("set --out out.jsonl", "--overwrite"),
        ("commas.csv", "needs quotes"),
        ("other.csv", "one of file, file_name"),
    ] {
        assert_has(&desk.run(&format!("verify {arguments} {flags}"), 1), cause);
    }
}
