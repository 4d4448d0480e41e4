//! `pti eval` and `pti tune` with a model that answers.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_refused, finish, fixture, pti, tokens_of, with,
};
use crate::scoring::{Desk, assert_scores};

const PICTURES: [&str; 6] = ["wide", "other", "tall", "one", "two", "three"];
const CHAIR: &str = "chair --instances instances.json --detail low --max-tokens 40";

fn desk() -> Desk {
    let desk = Desk::new();
    for (index, name) in PICTURES.iter().enumerate() {
        desk.write(
            &format!("{index}.png"),
            std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap(),
        );
    }
    desk.write(
        "first.safetensors",
        std::fs::read(fixture("directions/first.safetensors")).unwrap(),
    );
    std::os::unix::fs::symlink(fixture("tiny"), desk.path("tiny")).unwrap();
    desk.label(&vec![vec!["dog"]; PICTURES.len()]);
    desk
}

const MODEL: &str = "--model tiny --dtype f32 --directions first.safetensors";

/// By arm and id.
fn answers(desk: &Desk, folder: &str) -> BTreeMap<[String; 2], String> {
    let entry = |line: &str| {
        let entry = line.parse::<Value>().unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        ([text(&entry["arm"]), text(&entry["id"])], text(&entry["answer"]))
    };
    desk.read(&format!("{folder}/answers.jsonl")).lines().map(entry).collect()
}

#[test]
fn an_arm_gets_pytorchs_answer_and_two_controls() {
    let desk = desk();
    let case = &CASES["low"];
    desk.lines("questions", [json!({"question_id": 7, "image": "0.png", "text": "What is in this image?", "label": "no"})]);
    desk.eval(&format!(
        "pope --questions questions --detail low --max-tokens 9 {MODEL} --arm all={}",
        case.request()["pti"]
    ));
    assert_eq!(
        answers(&desk, "run")[&["all", "7"].map(String::from)],
        String::from_utf8_lossy(&case.bytes[..9].concat())
    );

    let arms = r#"--arm a={"value":3} --arm b={"value":3,"layers":[0,1]} --arm c={"value":3,"layers":[1,1]}"#;
    let printed = desk.run(&format!("eval {CHAIR} {MODEL} {arms} --out chair"), 0);
    for part in ["a: no verdict", "a/cut", "c/random", "Looping", "PSH", "42/42 answers"] {
        assert_has(&printed, part);
    }
    let steering = r#"c has directions "first", image_key 0.0, image_value 3.0, text_key 0.0, text_value 3.0, layers [1,1]."#;
    assert_has(&printed, steering);
    assert_has(&desk.read("chair/report.html"), "text_value 3.0, layers [1,1].");
    let report: Value = desk.read("chair/report.json").parse().unwrap();
    assert_eq!(report["arms"][1]["steering"]["directions"], "first");
    assert_eq!(report["gaps"][1]["control"]["name"], "a/random");
    let all = answers(&desk, "chair");
    let of = |arm: &str| {
        Vec::from_iter(all.iter().filter(|([name, _], _)| name == arm).map(|(_, text)| text))
    };
    assert_eq!(of("a"), of("b"));
    assert!(["unsteered", "c", "a/random"].iter().all(|other| of(other) != of("a")));
}

#[test]
fn layers_mean_the_same_in_an_arm_a_request_and_a_preset() {
    let desk = desk();
    desk.write("pti.toml", "presets.late = { value = 3, layers = [1, 1] }");
    let mut serve = pti(&format!("serve {MODEL} --config pti.toml --port 0"));
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    let arm = r#"--arm late={"value":3,"layers":[1,1]}"#;
    desk.run(&format!("eval {CHAIR} {MODEL} {arm} --out here"), 0);
    desk.run(&format!("eval {CHAIR} --url {} {arm} --out there", server.url("")), 0);
    let mut here = answers(&desk, "here");
    here.retain(|[arm, _], _| arm != "late/random");
    assert_eq!(here, answers(&desk, "there"));

    let request = |model: &str, pti: Value| {
        with(&CASES["low"].request(), json!({"model": model, "pti": pti}))
    };
    let tokens = |model, pti| tokens_of(&server.chat(&request(model, pti)));
    let late = tokens("tiny:late", Value::Null);
    assert_eq!(late, tokens("tiny", json!({"value": 3, "layers": [1, 1]})));
    let all = tokens("tiny:late", json!({"layers": [0, 1]}));
    assert_eq!(all, tokens("tiny", json!({"value": 3})));
    assert_ne!(all, late);
    assert_eq!(server.chat(&request("tiny:late", Value::Null))["pti"]["layers"], json!([1, 1]));
    for layers in [json!([1, 0]), json!([0, 2]), json!([1]), json!(1)] {
        let answer = server.ask(&request("tiny", json!({"layers": layers})));
        assert_refused(answer, 400, "the first and the last");
    }
}

#[test]
fn a_method_is_an_arm_here_and_on_a_server() {
    let desk = desk();
    let server =
        Server::start(pti(&format!("serve {MODEL} --port 0")).current_dir(desk.path(""))).unwrap();
    let arms = r#"--arm a={"pti":false,"decoding":{"vcd":{"beta":0.11}}} --arm b={"decoding":{"vcd":{}},"value":2} --arm c={"pti":false,"decoding":{"opera":{}}}"#;
    assert_has(
        &desk.run(&format!("eval {CHAIR} {MODEL} {arms} --samples 2 --out here"), 0),
        "b/random",
    );
    assert_has(
        &desk.run(&format!("eval {CHAIR} {MODEL} {arms} --samples 2 --out here"), 0),
        "and 0 remain",
    );
    desk.run(&format!("eval {CHAIR} --url {} {arms} --samples 2 --out there", server.url("")), 0);
    let mut here = answers(&desk, "here");
    let there = answers(&desk, "there");
    here.retain(|[arm, _], _| arm != "b/random");
    assert_eq!(here, there);
    assert_eq!(std::collections::BTreeSet::from_iter(here.values()).len(), 8);
}

#[test]
fn a_method_alone_is_shifted_unless_pti_is_false() {
    let desk = desk();
    desk.write(
        "pti.toml",
        "[presets]\non.decoding.pai = {}\nalone = { pti = false, decoding.pai = {} }",
    );
    let mut serve = pti(&format!("serve {MODEL} --config pti.toml --port 0"));
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    let url = format!("--url {}", server.url(""));
    let arms =
        r#"--arm on={"decoding":{"pai":{}}} --arm alone={"pti":false,"decoding":{"pai":{}}}"#;
    for (folder, source) in [("here", MODEL), ("there", &url)] {
        desk.run(&format!("eval {CHAIR} {source} {arms} --out {folder}"), 0);
        let arms = &desk.read(&format!("{folder}/run.json")).parse::<Value>().unwrap()["arms"];
        assert!(arms["alone"]["directions"].is_null() && arms["on"]["directions"].is_string());
    }
    let mut here = answers(&desk, "here");
    here.retain(|[arm, _], _| arm != "on/random");
    assert_eq!(here, answers(&desk, "there"));

    let applied = |model: &str| {
        let request = with(&CASES["low"].request(), json!({"model": model, "pti": null}));
        server.chat(&request)["pti"]["directions"].clone()
    };
    assert_eq!([applied("tiny:on"), applied("tiny:alone")], [json!("first"), Value::Null]);
}

#[test]
fn a_check_is_an_arm_here_and_on_a_server() {
    let (desk, model) = (desk(), crate::opinions::opinionated("tiny"));
    std::fs::remove_file(desk.path("tiny")).unwrap();
    std::os::unix::fs::symlink(model.path(), desk.path("tiny")).unwrap();
    let server =
        Server::start(pti(&format!("serve {MODEL} --port 0")).current_dir(desk.path(""))).unwrap();
    let letters = Value::from_iter(('a'..='z').map(String::from));
    let rewrite =
        json!({"pti": false, "verify": {"action": "rewrite", "threshold": 1, "objects": letters}});
    let arms = format!(r#"--arm marked={{"pti":false,"verify":"mark"}} --arm rewritten={rewrite}"#);
    let printed = desk.run(&format!("eval {CHAIR} {MODEL} {arms} --out here"), 0);
    assert_has(&printed, "rewritten/cut");
    assert!(!printed.contains("marked/cut") && !printed.contains("/random"));
    desk.run(&format!("eval {CHAIR} --url {} {arms} --out there", server.url("")), 0);
    let all = answers(&desk, "here");
    assert_eq!(all, answers(&desk, "there"));
    let of = |arm: &str| {
        Vec::from_iter(all.iter().filter(|([name, _], _)| name == arm).map(|(_, text)| text))
    };
    assert_eq!(of("marked"), of("unsteered"));
    assert_ne!(of("rewritten"), of("unsteered"));

    // A run keeps the threshold that it began with, whatever the default is now.
    let resume = |verify: &str, code| {
        desk.run(&format!(r#"eval {CHAIR} {MODEL} --arm rewritten={{"pti":false,"verify":{verify}}} --out here"#), code)
    };
    resume(&json!({"action": "rewrite", "objects": letters}).to_string(), 0);
    resume(&json!({"action": "rewrite", "objects": letters, "threshold": 0.6}).to_string(), 1);
}

/// The tiny model names no labelled object, so its saved answers are replaced.
#[test]
fn marks_are_scored_and_calibrated_against_the_labels() {
    let desk = desk();
    for index in 0..40 {
        desk.write(&format!("{index}.png"), std::fs::read(fixture("pictures/one.png")).unwrap());
    }
    desk.label(&vec![vec!["dog", "cup"]; 40]);
    let chair = format!("chair --instances instances.json --detail low --max-tokens 1 {MODEL}");
    let eval = format!(r#"{chair} --arm marked={{"pti":false,"verify":"mark"}}"#);
    desk.eval(&eval);
    let mark = |text: &str, start: usize, confidence: f64| json!({"text": text, "start": start, "end": start + 3, "confidence": confidence, "supported": confidence > 0.5});
    let replace = |line: &str| {
        let mut entry: Value = line.parse().unwrap();
        // Every fourth photo has the check wrong about both. The cup is never checked.
        let is_wrong = entry["id"].as_str().unwrap().parse::<u32>().unwrap() % 4 == 0;
        let [dog, cat] = if is_wrong { [0.1, 0.9] } else { [0.9, 0.1] };
        entry["answer"] = json!("🐕 dog, cat, cup");
        entry["verification"] =
            json!({"objects": [mark("dog", 2, dog), mark("cat", 7, cat)], "removed": []});
        entry
    };
    desk.lines("run/answers.jsonl", desk.read("run/answers.jsonl").lines().map(replace));
    let marks = &desk.eval(&eval)["marks"][0];
    let expected = json!({"real": 40, "invented": 40, "auroc": 0.75, "caught": 75.0, "wrongly_doubted": 25.0, "caught_at_6": 0.0});
    assert_eq!(marks["checked"], expected);
    assert_eq!((&marks["all"]["real"], &marks["all"]["auroc"]), (&json!(80), &json!(0.875)));
    assert_eq!(marks["bands"][0]["share_real"], 0.25);
    assert_has(&desk.read("run/report.html"), "AUROC is 0.875");
    assert_has(&desk.read("run/report.html"), "The check doubted: ");

    let tune = chair.replace("chair", "tune") + " --calibrate --save fit.json --out run";
    assert_has(&desk.run(&format!("{tune} --samples 9"), 1), "Use more photos");
    desk.run(&tune, 0);
    // The default slope of 0.5 gave 0.9, where 0.75 was right: the square root of those odds.
    let fit: Value = desk.read("fit.json").parse().unwrap();
    assert!((fit["slope"].as_f64().unwrap() - 0.25).abs() < 0.02, "{fit}");
    assert!(fit["intercept"].as_f64().unwrap().abs() < 1e-6);
    assert_has(
        &desk.run(&format!("eval {eval} --calibration fit.json --out run"), 1),
        "the arm `marked` was",
    );
}

#[test]
fn a_bare_folder_is_scored_by_the_models_own_judgement() {
    let desk = desk();
    for name in ["a.png", "more/b.PNG"] {
        desk.write(&format!("photos/{name}"), std::fs::read(desk.path("0.png")).unwrap());
    }
    let bare = r#"chair --images photos --detail low --max-tokens 9 --arm a={"value":3}"#;
    let local = format!("{bare} {MODEL}");
    assert_eq!(desk.eval(&local)["benchmark"], "Model-judged CHAIR");
    assert!(desk.read("run/answers.jsonl").lines().all(|line| line.contains("verification")));
    let server =
        Server::start(pti(&format!("serve {MODEL} --port 0")).current_dir(desk.path(""))).unwrap();
    desk.run(&format!("eval {bare} --url {} --out there", server.url("")), 0);
    assert!(desk.read("there/answers.jsonl").lines().all(|line| line.contains("verification")));

    // The tiny model names no object, so its saved answers are replaced.
    let replace = |line: &str| {
        let mut entry: Value = line.parse().unwrap();
        let named = match (entry["arm"].as_str().unwrap(), entry["id"].as_str().unwrap()) {
            ("unsteered", "a.png") => [("Dogs", 0.9), ("cats", 0.4)],
            ("unsteered", _) => [("dog", 0.6), ("cup", 0.7)],
            _ => [("dog", 0.9), ("hat", 0.5)],
        };
        let mark = |at: usize| {
            let (text, confidence) = named[at];
            let start = 2 + at * (text.len() + 1);
            json!({"text": text, "start": start, "end": start + text.len(), "confidence": confidence, "supported": false})
        };
        entry["answer"] = json!(format!("🐕 {} {}", named[0].0, named[1].0));
        entry["verification"] = json!({"objects": [mark(0), mark(1)], "removed": []});
        entry
    };
    desk.lines("run/answers.jsonl", desk.read("run/answers.jsonl").lines().map(replace));
    // The truths are dog and hat, and dog, cup and hat.
    let report = desk.eval(&local);
    assert_scores(&report, 0, &[("CHAIR_S", 50.0), ("CHAIR_I", 25.0), ("Recall", 60.0)]);
    assert_scores(&report, 1, &[("CHAIR_S", 0.0), ("Recall", 80.0), ("Length", 3.0)]);
    assert_has(&desk.read("run/report.html"), "<u>Dogs</u> <mark>cats</mark>");

    for (command, code, cause) in [
        (format!(r#"eval {local} --arm {{"verify":true}}"#), 1, "cannot be an arm too"),
        ("eval chair --images photos --answers saved".into(), 1, "needs --instances or --labels"),
        (
            format!("eval {bare} --url {} --served-model-name tiny:verified", server.url("")),
            1,
            "its own judge",
        ),
        ("eval chair --images 0.png".into(), 1, "is not a folder"),
        ("tune --images photos --calibrate --save fit.json".into(), 2, "--instances"),
        ("extract --images photos".into(), 2, "--instances"),
    ] {
        assert_has(&desk.run(&format!("{command} --out other"), code), cause);
    }
}

#[test]
fn a_bare_folder_can_be_tuned_on() {
    let desk = desk();
    for index in 0..40 {
        let picture = std::fs::read(desk.path("3.png")).unwrap();
        desk.write(&format!("photos/{index}.png"), [&picture[..], &[index]].concat());
    }
    let tune =
        format!("tune --images photos --detail low --max-tokens 1 {MODEL} --keys 0 --values 1");
    assert_has(&desk.run(&format!("{tune} --out run"), 0), "The scores are model-judged.");
}

#[test]
fn a_server_gives_the_same_answers_in_every_decoding() {
    let desk = desk();
    desk.run("directions random first.safetensors", 0);
    let mut serve =
        pti(&format!("serve {MODEL} --directions random.safetensors --port 0 --api-key k"));
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    let mut seen = Vec::new();
    for decoding in ["greedy", "nucleus", "beam"] {
        desk.run(&format!("eval {CHAIR} --decoding {decoding} {MODEL} --out {decoding}"), 0);
        desk.run(
            &format!(
                "eval {CHAIR} --decoding {decoding} --url {} --api-key k --out {decoding}-url",
                server.url("")
            ),
            0,
        );
        let here = answers(&desk, decoding);
        assert_eq!(here, answers(&desk, &format!("{decoding}-url")));
        assert!(here.len() == 18 && !seen.contains(&here));
        seen.push(here);
    }
    assert_has(
        &desk.run(&format!("eval {CHAIR} --url {} --out x", server.url("/v1")), 1),
        "401 Unauthorized",
    );
}

#[test]
fn a_cut_run_resumes_and_a_changed_one_is_refused() {
    let desk = desk();
    let eval =
        |flags: &str, code| desk.run(&format!("eval {CHAIR} {MODEL} --out run {flags}"), code);
    eval("", 0);
    let whole = answers(&desk, "run");
    let report = desk.read("run/report.json");
    let text = desk.read("run/answers.jsonl");
    desk.write(
        "run/answers.jsonl",
        &text.as_bytes()[..text.match_indices('\n').nth(4).unwrap().0 + 9],
    );
    assert_has(&eval("", 0), "5 answers are saved, and 13 remain");
    assert_eq!((answers(&desk, "run"), desk.read("run/report.json")), (whole, report));

    assert_has(&eval("--decoding beam", 1), "decoding was {\"served");
    assert_has(&eval(r#"--arm steered={"key":1}"#, 1), "the arm `steered` was");
    assert_has(&eval("--prompt Well?", 1), "another photo or question");
    assert_has(&eval(r#"--arm {"key":1}"#, 0), "6 answers are saved, and 12 remain");
    desk.write("3.png", std::fs::read(desk.path("4.png")).unwrap());
    assert_has(&eval("", 1), "another photo or question for `3`");
}

#[test]
fn a_run_is_not_resumed_with_any_part_of_the_model_changed() {
    let desk = desk();
    let eval = |code| desk.run(&format!("eval {CHAIR} --model copy --samples 1 --out run"), code);
    desk.copy_model();
    eval(0);
    desk.set_weight("model.connector.modality_projection.proj.weight", 0.5);
    assert_has(&eval(1), "model_files was");
    let template = desk.copy_model().read("copy/chat_template.jinja");
    desk.write("copy/chat_template.jinja", template.replace("Assistant:", "Helper:"));
    assert_has(&eval(1), "model_files was");
    desk.copy_model().write("copy/README.md", "A note changes nothing.");
    assert_has(&eval(0), "and 0 remain");
}

#[test]
fn a_version_1_run_opens_whole() {
    let desk = desk();
    for name in ["run.json", "answers.jsonl"] {
        desk.write(
            &format!("run/{name}"),
            std::fs::read(fixture("formats/run-1").join(name)).unwrap(),
        );
    }
    assert_has(
        &desk.run(&format!("eval {CHAIR} {MODEL} --samples 1 --out run"), 0),
        "3 answers are saved, and 0 remain",
    );
    // Where a flag is left out, the run's own setting holds, and not today's default.
    let bare = "eval chair --instances instances.json --model tiny --directions first.safetensors";
    assert_has(&desk.run(&format!("{bare} --samples 1 --out run"), 0), "and 0 remain");
    let arms = r#"--arm pai={"decoding":{"pai":{}}} --arm late={"value":3,"layers":[1,1]}"#;
    let printed = desk.run(&format!("eval {CHAIR} {MODEL} {arms} --samples 1 --out run"), 0);
    assert_has(&printed, "`pai` is not shifted");
    assert_has(&printed, "4 answers are saved, and 0 remain");
}

#[test]
fn photos_that_the_directions_came_from_are_left_out() {
    let desk = desk();
    desk.run(r#"extract --model tiny --instances instances.json --samples 2 --strengths {"value":1} --out first.safetensors --overwrite"#, 0);
    assert_eq!(desk.eval(&format!("{CHAIR} {MODEL}"))["photos"], 4);
    let server =
        Server::start(pti(&format!("serve {MODEL} --port 0")).current_dir(desk.path(""))).unwrap();
    let remote = format!("eval {CHAIR} --url {} --out remote", server.url(""));
    assert_has(&desk.run(&remote, 0), "4 questions on 4 photos");
}

#[test]
fn a_search_that_finds_nothing_leaves_its_file_and_a_new_one_says_why() {
    let desk = desk();
    let tune = format!("tune {} {MODEL} --keys 0,0.5 --values -1,0 --out run", &CHAIR[6..]);
    let picture = std::fs::read(desk.path("0.png")).unwrap();
    desk.label(&vec![vec!["dog"]; 40]);
    (6..40).for_each(|index| _ = desk.write(&format!("{index}.png"), &picture));
    assert_has(&desk.run(&tune, 1), "and has 6 different ones");
    (6..40).for_each(|index| {
        _ = desk.write(&format!("{index}.png"), [&picture[..], &[index]].concat())
    });

    let before = std::fs::read(desk.path("first.safetensors")).unwrap();
    assert_has(&desk.run(&tune, 0), "Nothing beat the controls: of 3 arms on 20 photos");
    assert_eq!(std::fs::read(desk.path("first.safetensors")).unwrap(), before);

    desk.run(&format!("{tune} --save new.safetensors"), 0);
    let mut serve = pti("serve --model tiny --directions new.safetensors --port 0");
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    assert_has(&server.startup_log, "are zero. Nothing beat the controls");
}

/// The tiny model names no labelled object, so the answers that a first search saves are replaced.
#[test]
fn a_search_that_succeeds_is_served_and_scored_on_other_photos() {
    let desk = desk();
    let picture = std::fs::read(desk.path("3.png")).unwrap();
    for index in 0..40 {
        desk.write(&format!("{index}.png"), [&picture[..], &[index]].concat());
    }
    desk.label(&vec![vec!["dog"]; 40]);
    let photos = "--instances instances.json --detail low --max-tokens 1";
    let arms = r#"--arm good={"value":3,"layers":[1,1]} --arm poor={"key":1}"#;
    desk.run(&format!("eval chair {photos} {MODEL} {arms} --out run"), 0);
    let replace = |line: &str| {
        let mut entry: Value = line.parse().unwrap();
        entry["answer"] = json!(if entry["arm"] == "good" { "A dog." } else { "A cat and a dog." });
        entry
    };
    desk.lines("run/answers.jsonl", desk.read("run/answers.jsonl").lines().map(replace));
    let tune = format!("tune {photos} {MODEL} {arms} --save tuned.safetensors --out run");
    assert_has(&desk.run(&tune, 0), "The best of 2 arms on 20 photos beat the controls");

    let tuned = MODEL.replace("first", "tuned");
    let mut serve = pti(&format!("serve {tuned} --directions first.safetensors --port 0"));
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    let tokens = |pti| tokens_of(&server.chat(&with(&CASES["low"].request(), json!({"pti": pti}))));
    let chosen = json!({"directions": "first", "value": 3, "layers": [1, 1]});
    assert_eq!(tokens(Value::Null), tokens(chosen));

    let ids = |folder| Vec::from_iter(answers(&desk, folder).into_keys().map(|[_, id]| id));
    let printed = desk.run(&format!("eval chair {photos} {tuned} --samples 9 --out later"), 0);
    assert_has(&printed, "leaving out 9 photos that the strengths were chosen on");
    assert_has(&printed, "9 questions on 9 photos");
    // The search's report shows the photos that it did not choose on.
    let confirmation = desk.read("run/report.html");
    assert!(ids("later").iter().all(|id| confirmation.contains(&format!(">{id}.png<"))));

    let again = format!("tune {photos} {tuned} --keys 0 --values 1 --seed 2 --out again");
    assert_has(&desk.run(&again, 0), "Nothing beat the controls");
    assert_has(&desk.run("directions show tuned.safetensors", 0), "tuning_photos      20");
}

#[test]
fn flags_that_would_be_ignored_are_refused_and_variables_are_not() {
    let desk = desk();
    for (flags, refusal) in [
        ("--url http://127.0.0.1:1 --model tiny", "--served-model-name"),
        ("--answers saved --directions first.safetensors", "takes no --directions"),
        ("--model tiny --beams 3", "--decoding beam"),
        ("--model tiny --top-p 0.5", "--decoding nucleus"),
    ] {
        assert_has(&desk.run(&format!("eval {CHAIR} {flags} --out run"), 1), refusal);
    }
    desk.lines("saved", [json!({"image_id": 0, "caption": "A dog."})]);
    let mut eval = pti("eval chair --instances instances.json --answers saved --out run");
    eval.envs([("PTI_DTYPE", ""), ("PTI_DIRECTIONS", "first.safetensors")]);
    assert_has(&finish(eval.current_dir(desk.path("")), 0), "on 1 photos");
}

#[test]
fn the_random_control_is_not_a_folders_default() {
    let desk = desk();
    desk.run("directions random first.safetensors", 0);
    std::fs::rename(desk.path("first.safetensors"), desk.path("second.safetensors")).unwrap();
    let mut serve = pti("serve --model tiny --directions . --port 0");
    let server = Server::start(serve.current_dir(desk.path(""))).unwrap();
    assert_eq!(server.chat(&CASES["low"].request())["pti"]["directions"], "second");
}

#[test]
fn built_in_directions_open_by_name() {
    let desk = Desk::new();
    desk.run("directions random smolvlm-256m", 0);
    assert_has(&desk.run("directions show random.safetensors", 0), "SmolVLM-256M");
}

#[test]
fn a_resumed_arm_keeps_its_directions_when_another_file_is_the_default() {
    let desk = desk();
    let second = std::fs::read(fixture("directions/second.safetensors")).unwrap();
    desk.write("second.safetensors", second);
    let run = |directions: &str, out: &str| {
        let model = format!("--model tiny --dtype f32 --directions {directions}");
        let command = format!(r#"eval {CHAIR} {model} --arm a={{"value":2}} --out {out}"#);
        finish(pti(&command).current_dir(desk.path("")), 0);
        answers(&desk, out)
    };
    let begun = run("first.safetensors", "old");
    let journal = desk.read("old/answers.jsonl");
    desk.write("old/answers.jsonl", format!("{}\n", journal.lines().next().unwrap()));
    assert_eq!(run("second.safetensors,first.safetensors", "old"), begun);
    assert_ne!(run("second.safetensors,first.safetensors", "new"), begun);
}
