//! `pti caption`.

use serde_json::{Value, json};

use crate::harness::{
    Server, assert_has, fixture, image_part, pti, text_of, user, wait_until, with,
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
    let flags = format!("{MODEL} --verify-objects letters.txt");
    let server =
        Server::start(pti(&format!("serve {flags} --port 0")).current_dir(desk.path(""))).unwrap();
    let command =
        format!("caption photos gone.png {flags} --prompt Well? --max-tokens 200 --threshold 1");
    for action in ["mark", "rewrite"] {
        assert_has(
            &desk.run(&format!("{command} --verify {action} --out out.jsonl"), 0),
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

    let printed = desk.run(&command, 0);
    assert_has(&printed, "Doubted: ");
    assert!(!printed.contains('\u{1b}'));
    let coloured =
        pti(&command).current_dir(desk.path("")).env("CLICOLOR_FORCE", "1").output().unwrap();
    assert_has(&String::from_utf8_lossy(&coloured.stdout), "\u{1b}[31m");
    assert!(!desk.run(&format!("{command} --verify off"), 0).contains("Doubted"));

    let mistyped = desk.run(&format!("caption fotos {MODEL} --out out.jsonl"), 1);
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
        desk.run(&format!("{command} --pti {pti} --out out.jsonl"), 0);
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
    wait_until(|| journal().ends_with('\n'));
    drop(first);

    let mut entry: Value = journal().parse().unwrap();
    entry["row"]["caption"] = json!(" =HYPERLINK(\"x\"),\né");
    std::fs::remove_file(desk.path("slow.png")).unwrap();
    desk.write("slow.png", picture("two"));
    for (flags, is_resumed) in [("", true), ("--prompt Other?", false)] {
        desk.write("out.csv.partial", format!("{entry}\n{{\"input\": \"cut"));
        desk.run(&format!("{command} {flags}"), 0);
        let expected = "\u{feff}file,caption,objects,doubted,removed,error\n\
                        '=1+1.png,\"'=HYPERLINK(\"\"x\"\"),\né\",,,,\nslow.png,";
        assert_eq!(
            desk.read("out.csv").starts_with(expected),
            is_resumed,
            "{}",
            desk.read("out.csv")
        );
        assert!(!desk.path("out.csv.partial").exists());
    }
}
