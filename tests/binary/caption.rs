//! `pti caption`.

use serde_json::{Value, json};

use crate::harness::{
    Server, assert_has, finish, fixture, image_part, pti, text_of, user, wait_until, with,
};
use crate::scoring::Desk;

const MODEL: &str = "--model tiny --dtype f32 --directions first.safetensors";

fn picture(name: &str) -> Vec<u8> {
    std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap()
}

fn desk() -> Desk {
    let desk = Desk::new();
    std::os::unix::fs::symlink(fixture("tiny"), desk.path("tiny")).unwrap();
    desk.write(
        "first.safetensors",
        std::fs::read(fixture("directions/first.safetensors")).unwrap(),
    );
    desk.write("photos/b.PNG", picture("wide")).write("photos/deep/c.png", picture("tall"));
    desk.write("photos/a.jpg", "<html>").write("photos/._b.PNG", "").write("photos/notes.txt", "");
    // The tiny model says single letters, so those are its objects.
    desk.write("letters.txt", String::from_iter(('a'..='z').map(|letter| format!("{letter}\n"))));
    desk
}

fn rows(desk: &Desk, name: &str) -> Vec<Value> {
    desk.read(name).lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_folder_gets_the_servers_answers_and_a_bad_file_stops_nothing() {
    let desk = desk();
    let folder = crate::opinions::opinionated("tiny");
    let model = MODEL.replace("tiny", folder.path().to_str().unwrap());
    let flags = format!("{model} --verify-objects letters.txt");
    let server =
        Server::start(pti(&format!("serve {flags} --port 0")).current_dir(desk.path(""))).unwrap();
    let command =
        format!("caption photos gone.png {flags} --prompt Well? --max-tokens 200 --threshold 1");
    for action in ["mark", "rewrite"] {
        assert_has(
            &desk.run(&format!("{command} --verify {action} --out out.jsonl --overwrite"), 3),
            "2 of 4 files",
        );
        let rows = rows(&desk, "out.jsonl");
        let files = Value::from_iter(rows.iter().map(|row| row["file"].clone()));
        assert_eq!(files, json!(["photos/a.jpg", "photos/b.PNG", "photos/deep/c.png", "gone.png"]));
        assert_has(rows[0]["error"].as_str().unwrap(), "a web page");
        assert_has(rows[3]["error"].as_str().unwrap(), "No such file");

        let question =
            user(json!([image_part(&picture("wide"), "auto"), {"type": "text", "text": "Well?"}]));
        let fields = json!({"max_tokens": 200, "verify": {"action": action, "threshold": 1}});
        let served = server.chat(&with(&question, fields));
        assert_eq!(rows[1]["caption"], text_of(&served));
        let key = if action == "mark" { "objects" } else { "removed" };
        assert_eq!(rows[1][key], served["choices"][0]["verification"][key]);
        assert_ne!(rows[1][key], json!([]));
    }

    let printed = desk.run(&command, 3);
    assert_has(&printed, "Doubted: ");
    assert!(!printed.contains('\u{1b}'));
    let coloured =
        pti(&command).current_dir(desk.path("")).env("CLICOLOR_FORCE", "1").output().unwrap();
    assert_has(&String::from_utf8_lossy(&coloured.stdout), "\u{1b}[31m");
    assert!(!desk.run(&format!("{command} --verify off"), 3).contains("Doubted"));

    let mistyped =
        desk.run(&format!("{} --out out.jsonl --overwrite", command.replace("photos", "fotos")), 1);
    assert_has(&mistyped, "no photo could be described. fotos: ");
    assert_eq!(rows(&desk, "out.jsonl").len(), 4);
    assert_has(&desk.run("caption photos --out out.xlsx", 1), "must end in .csv or .jsonl");
    assert_has(&desk.run("caption tiny", 1), "there are no photos");
}

#[test]
fn the_shift_is_set_as_in_a_request() {
    let desk = desk();
    let server = Server::tiny("");
    let question =
        user(json!([image_part(&picture("wide"), "auto"), {"type": "text", "text": "Well?"}]));
    let command = format!("caption photos/b.PNG {MODEL} --prompt Well? --max-tokens 30");
    let [off, strong] = [json!(false), json!({"value": 3})].map(|pti| {
        desk.run(&format!("{command} --pti {pti} --out out.jsonl --overwrite"), 0);
        let served = server.chat(&with(&question, json!({"max_tokens": 30, "pti": pti})));
        assert_eq!(rows(&desk, "out.jsonl")[0]["caption"], text_of(&served));
        text_of(&served).to_owned()
    });
    assert_ne!(off, strong);
    assert_has(&desk.run(&format!("{command} --pti off"), 2), "true, false or an object");
    assert_has(
        &desk.run(&format!(r#"{command} --pti {{"directions":"x"}}"#), 1),
        "no directions named `x`",
    );
}

#[test]
fn a_killed_run_resumes_and_a_formula_stays_text() {
    let desk = desk();
    desk.write("=1+1.png", picture("one"));
    // Reading a pipe that nobody writes to holds the run until it is killed.
    assert!(
        std::process::Command::new("mkfifo").arg(desk.path("slow.png")).status().unwrap().success()
    );
    let command = format!("caption =1+1.png slow.png {MODEL} --max-tokens 9 --out out.csv");
    let first = Server::spawn(pti(&command).current_dir(desk.path("")));
    let journal = || std::fs::read_to_string(desk.path("out.csv.partial")).unwrap_or_default();
    wait_until(|| journal().matches('\n').count() == 2);
    drop(first);

    let [settings, mut entry] = <[Value; 2]>::try_from(rows(&desk, "out.csv.partial")).unwrap();
    entry["caption"]["row"]["caption"] = json!(" =HYPERLINK(\"x\"),\né");
    std::fs::remove_file(desk.path("slow.png")).unwrap();
    desk.write("slow.png", picture("two"));
    let cut_off = format!("{settings}\n{entry}\n{{\"caption\": {{\"cut");
    desk.write("out.csv.partial", &cut_off);
    let other = desk.run(&format!("{command} --prompt Other?"), 1);
    assert_has(
        &other,
        "prompt was \"Please help me describe the image in detail.\", and now it is \"Other?\"",
    );
    assert_eq!(journal(), format!("{settings}\n{entry}\n"));

    desk.run(&command, 0);
    let expected = "\u{feff}file,caption,objects,doubted,removed,error,status,finish_reason,page\n\
                    '=1+1.png,\"'=HYPERLINK(\"\"x\"\"),\né\",,,,,unchecked,length,\nslow.png,";
    assert!(desk.read("out.csv").starts_with(expected), "{}", desk.read("out.csv"));
    assert!(!desk.path("out.csv.partial").exists());
    assert_has(&desk.run(&command, 0), "2 photos had their captions already");
}

#[test]
fn only_new_and_changed_photos_are_described_and_the_users_edits_stay() {
    let desk = desk();
    desk.write("week/a.png", picture("one")).write("week/b.png", picture("two"));
    let caption = |paths: &str, out: &str, code| {
        desk.run(&format!("caption {paths} {MODEL} --max-tokens 5 --verify off --out {out}"), code)
    };
    caption("week", "c.csv", 0);
    caption("week", "c.jsonl", 0);
    // As a spreadsheet in German saves it, sorted, and with a column added and one deleted.
    desk.write("c.csv", "stars;File;caption;error\r\n2;week/b.png;Old;\r\n5;week/a.png;\"Mine; all mine\";\r\n;;A note\r\n");
    let kept = r#"{"file": "week/a.png",  "caption": "Mine", "price": 1.10}"#;
    desk.write(
        "c.jsonl",
        format!("{kept}\n{}\n", json!({"stars": 2, "file": "week/b.png", "caption": "Old"})),
    );

    desk.write("week/b.png", picture("three"))
        .write("week/c.png", picture("wide"))
        .write("new.png", picture("tall"));
    for out in ["c.csv", "c.jsonl"] {
        assert_has(&caption("./week", out, 0), "1 photos had their captions already");
        caption("new.png", out, 0);
    }
    caption("week new.png", "fresh.jsonl", 0);
    let fresh = Vec::from_iter(
        rows(&desk, "fresh.jsonl").iter().map(|row| row["caption"].as_str().unwrap().to_owned()),
    );

    assert!(desk.read("c.jsonl").starts_with(kept));
    let lines = rows(&desk, "c.jsonl");
    assert_eq!(lines[1]["stars"], 2);
    assert_eq!(Vec::from_iter(lines[1..].iter().map(|row| row["caption"].clone())), fresh[1..]);
    let mut reader = csv::ReaderBuilder::new();
    let table = reader.delimiter(b';').flexible(true).from_path(desk.path("c.csv")).unwrap();
    let table = Vec::from_iter(table.into_deserialize::<Vec<String>>().map(Result::unwrap));
    assert_eq!(table[0][0], "2");
    assert_has(&table[0][2], fresh[1].trim());
    assert_eq!(table[1], ["5", "week/a.png", "Mine; all mine", ""]);
    assert_eq!(table[2], ["", "", "A note"]);
    assert_eq!([&table[3][1], &table[4][1]], ["./week/c.png", "new.png"]);
    assert_eq!(table.len(), 5);
}

#[test]
fn a_row_belongs_to_a_photo_from_whichever_folder_it_is_named() {
    let desk = desk();
    desk.write("monday/1.png", picture("one")).write("tuesday/1.png", picture("two"));
    let caption = |folder: &str, paths: &str| {
        let mut command = pti(&format!("caption {paths} --max-tokens 5 --model"));
        command.arg(fixture("tiny")).arg("--out").arg(desk.path("c.jsonl"));
        finish(command.current_dir(desk.path(folder)), 0)
    };
    caption("monday", ".");
    let monday = desk.read("c.jsonl");
    caption("tuesday", ".");
    assert!(desk.read("c.jsonl").starts_with(&monday));
    assert_has(&caption("", "monday tuesday/../tuesday"), "2 photos had their captions already");
    assert_eq!(rows(&desk, "c.jsonl").len(), 2);
}

#[test]
fn a_file_that_is_not_ours_or_has_other_settings_is_replaced_only_with_the_flag() {
    let desk = desk();
    let command = format!("caption photos/b.PNG {MODEL} --max-tokens 5");
    for (name, contents) in [
        ("a.csv", "file,caption\nx.jpg,Mine"),
        ("a.jsonl", r#"{"file": "x.jpg", "caption": "Mine"}"#),
        ("b.jsonl", "Mine"),
    ] {
        desk.write(name, contents);
        assert_has(&desk.run(&format!("{command} --out {name}"), 1), "replace it with --overwrite");
        assert_eq!(desk.read(name), contents);
        desk.run(&format!("{command} --out {name} --overwrite"), 0);
        assert!(!desk.read(name).contains("Mine"));
        assert_has(
            &desk.run(&format!("{command} --out {name} --detail low"), 1),
            r#"detail was "auto""#,
        );
    }
}

#[test]
fn photos_that_could_not_be_read_are_tried_again_and_lose_no_caption() {
    let desk = desk();
    let command = format!("caption a.png b.png c.png {MODEL} --max-tokens 5 --out c.jsonl");
    desk.write("a.png", picture("one")).write("b.png", picture("two"));
    assert_has(&desk.run(&command, 3), "1 of 3 files or pages could not be described");
    let before = rows(&desk, "c.jsonl");
    assert_has(before[2]["error"].as_str().unwrap(), "No such file");

    std::fs::rename(desk.path("b.png"), desk.path("c.png")).unwrap();
    assert_has(&desk.run(&command, 3), "1 photos had their captions already");
    let after = rows(&desk, "c.jsonl");
    assert_eq!(after[..2], before[..2]);
    assert_eq!(after[2], with(&before[1], json!({"file": "c.png"})));
}

#[test]
fn a_version_1_record_tells_which_photo_has_changed() {
    let desk = desk();
    desk.write("a.png", picture("one")).write("b.png", picture("three"));
    desk.write("c.csv", "file,caption\na.png,First\nb.png,Second\n");
    desk.write("c.csv.record", std::fs::read(fixture("formats/caption-record-1.json")).unwrap());
    desk.run(&format!("caption a.png b.png {MODEL} --max-tokens 5 --verify off --out c.csv"), 0);
    let table = desk.read("c.csv");
    assert!(table.contains("a.png,First") && !table.contains("Second"), "{table}");
}
