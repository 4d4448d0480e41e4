//! No command destroys what it did not write for the same job.

use std::os::unix::fs::symlink;
use std::process::Stdio;

use crate::fit::{desk, direction_file};
use crate::harness::{assert_has, fixture, pti};

const PHOTOS: &str = "--model tiny --images photos --detail low --max-tokens 1";

#[test]
fn a_file_that_is_there_is_replaced_only_with_the_flag() {
    let desk = desk(40);
    desk.write("given.safetensors", direction_file("1"));
    symlink(fixture("extract"), desk.path("extract")).unwrap();
    symlink(fixture("pictures"), desk.path("pictures")).unwrap();
    for (command, is_confirmed) in [
        (
            "extract --model tiny --images pictures --instances extract/instances.json --out"
                .into(),
            true,
        ),
        ("directions random given.safetensors --out".into(), true),
        (format!("fit {PHOTOS} --rounds 1 --out"), false),
        (
            format!(
                "tune {PHOTOS} --directions given.safetensors --keys 0 --values 1 --out search --save"
            ),
            false,
        ),
    ] {
        desk.write("good", "mine");
        let refusal = desk.run(&format!("{command} good"), 1);
        assert_has(&refusal, "good exists. Choose another name, or replace it with --overwrite");
        assert!(!refusal.contains("loading"), "{refusal}");
        let printed = desk.run(&format!("{command} good --overwrite"), 0);
        assert_eq!(std::fs::read(desk.path("good")).unwrap() != b"mine", is_confirmed, "{command}");
        assert_eq!(printed.contains("good is as it was"), !is_confirmed);
    }
}

#[test]
fn a_finished_job_can_be_given_again_until_its_file_is_another() {
    let desk = desk(40);
    let fit = format!("fit {PHOTOS} --rounds 1 --out mine");
    desk.run(&fit, 0);
    assert_has(&desk.run(&fit, 0), "1 of 1 rounds are saved");
    desk.write("mine", direction_file("2"));
    assert_has(&desk.run(&fit, 1), "mine exists");
}

#[test]
fn a_folder_with_someone_elses_files_is_no_place_for_a_run() {
    let desk = desk(2);
    for (index, name) in
        ["answers.jsonl", "run.json", "report.json", "report.html"].iter().enumerate()
    {
        for (kind, contents) in [r#"{"answer": "mine"}"#, "mine"].iter().enumerate() {
            let folder = format!("{index}{kind}");
            desk.write(&format!("{folder}/{name}"), contents);
            assert_has(&desk.run(&format!("eval chair {PHOTOS} --out {folder}"), 1), name);
            assert_eq!(desk.read(&format!("{folder}/{name}")), *contents);
        }
    }
    desk.run(&format!("eval chair {PHOTOS} --out run"), 0);
    desk.write("run/answers.jsonl", r#"{"answer": "mine"}"#);
    assert_has(
        &desk.run(&format!("eval chair {PHOTOS} --out run"), 1),
        "not a file that this command wrote",
    );
    assert_eq!(desk.read("run/answers.jsonl"), r#"{"answer": "mine"}"#);
}

#[test]
fn a_links_target_is_written_even_if_it_is_not_there_yet() {
    let desk = desk(1);
    std::fs::create_dir_all(desk.path("store/deep")).unwrap();
    symlink("deep/c.csv", desk.path("store/second")).unwrap();
    symlink("store/second", desk.path("c.csv")).unwrap();
    symlink("store/random", desk.path("random")).unwrap();
    symlink("store/run", desk.path("run")).unwrap();
    desk.run("caption photos --model tiny --max-tokens 2 --out c.csv", 0);
    desk.run("directions random smolvlm-256m --out random", 0);
    desk.run(&format!("eval chair {PHOTOS} --out run"), 0);
    assert!(
        ["c.csv", "store/second", "random", "run"].iter().all(|link| desk.path(link).is_symlink())
    );
    assert_has(&desk.read("store/deep/c.csv"), "photos/0.png");
    assert_has(&desk.run("directions show store/random", 0), "SmolVLM-256M");
    assert_has(&desk.read("store/run/report.json"), "CHAIR");
}

#[test]
fn a_command_whose_pipe_has_closed_ends_quietly() {
    let desk = desk(1);
    for command in [
        "completions bash",
        "directions show smolvlm-256m",
        "caption photos --model tiny --max-tokens 2",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = pti(command);
        command.current_dir(desk.path("")).env("RUST_LOG", "warn").stderr(Stdio::piped());
        let output = command.stdout(writer).output().unwrap();
        assert_eq!(
            (output.status.code(), &*String::from_utf8_lossy(&output.stderr)),
            (Some(141), "")
        );
    }
}
