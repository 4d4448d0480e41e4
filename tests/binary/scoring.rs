//! `pti eval` on saved answers. Every expected score is worked out from its definition.

use std::path::PathBuf;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::{assert_has, finish, fixture, pti};

/// A folder to write inputs to, and to run in.
pub struct Desk(tempfile::TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn lines(&self, name: &str, records: impl IntoIterator<Item = Value>) -> &Self {
        self.write(name, String::from_iter(records.into_iter().map(|record| format!("{record}\n"))))
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn run(&self, args: &str, code: i32) -> String {
        finish(pti(args).current_dir(self.0.path()), code)
    }

    #[track_caller]
    pub fn eval(&self, args: &str) -> Value {
        self.run(&format!("eval {args} --out run"), 0);
        self.read("run/report.json").parse().unwrap()
    }

    /// The tiny model, as the folder `copy`.
    pub fn copy_model(&self) -> &Self {
        for file in fixture("tiny").read_dir().unwrap().map(Result::unwrap) {
            let name = format!("copy/{}", file.file_name().display());
            self.write(&name, std::fs::read(file.path()).unwrap());
        }
        self
    }

    /// Sets the last value of one of the copy's tensors.
    pub fn set_weight(&self, name: &str, value: f32) -> &Self {
        let mut bytes = std::fs::read(self.path("copy/model.safetensors")).unwrap();
        let (header_length, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let end = size_of::<u64>() + header_length + header.info(name).unwrap().data_offsets.1;
        bytes[end - 2..end].copy_from_slice(&half::bf16::from_f32(value).to_le_bytes());
        self.write("copy/model.safetensors", bytes)
    }

    /// COCO labels for photos `0.png` and on.
    pub fn label(&self, photos: &[Vec<&str>]) -> &Self {
        let images =
            (0..photos.len()).map(|id| json!({"id": id, "file_name": format!("{id}.png")}));
        let objects = photos.iter().enumerate().flat_map(|(id, names)| {
            names
                .iter()
                .map(move |name| json!({"image_id": id, "category_id": name, "bbox": [0, 0, 9, 9]}))
        });
        let categories = ["Person", "dog", "cat", "cup", "chair", "dining_table"]
            .map(|name| json!({"id": name.to_lowercase(), "name": name}));
        let labels = json!({"images": Value::from_iter(images), "annotations": Value::from_iter(objects), "categories": categories});
        self.write("instances.json", labels.to_string())
    }

    fn captions<T: AsRef<str>>(&self, name: &str, texts: impl IntoIterator<Item = T>) -> &Self {
        self.lines(
            name,
            (0..)
                .zip(texts)
                .map(|(id, text): (u32, _)| json!({"image_id": id, "caption": text.as_ref()})),
        )
    }
}

#[track_caller]
pub fn assert_scores(report: &Value, arm: usize, expected: &[(&str, f64)]) {
    for (name, expected) in expected {
        let actual = report["arms"][arm]["scores"][name]["value"].as_f64().expect(name);
        assert!((actual - expected).abs() < 0.01, "{name} is {actual}, not {expected}");
    }
}

#[test]
fn chair() {
    let desk = Desk::new();
    desk.label(&[vec!["person", "dog"], vec!["cat", "cat", "dining_table"], vec![]]);
    desk.write(
        "captions.json",
        json!({"annotations": [{"image_id": 1, "caption": "A mug."}]}).to_string(),
    );
    let looping = "it is so very dark in here now ".repeat(3);
    desk.captions(
        "a",
        ["A man, <b> a cat <i>, cats and a chair.", "A kitten by a cup, and a cat.", &looping],
    );
    let report = desk.eval("chair --instances instances.json --captions captions.json --answers a");
    // 7 mentions, of which 3 are invented, of 2 objects. 3 of 5 objects are found. 17, 10 and 24 words.
    let expected = [
        ("CHAIR_S", 33.33),
        ("CHAIR_I", 42.86),
        ("Recall", 60.0),
        ("Precision", 60.0),
        ("F1", 60.0),
        ("Length", 17.0),
        ("Looping", 33.33),
        ("PSH", 66.67),
        ("PSH distinct", 50.0),
    ];
    assert_scores(&report, 0, &expected);
    assert_has(
        &desk.read("run/report.html"),
        "A <u>man</u>, &lt;b&gt; a <mark>cat</mark> &lt;i&gt;",
    );
    assert_has(&desk.read("run/report.html"), "Lower is better.");
    assert!(!desk.read("run/report.html").contains("describe the image"), "it was never asked");
}

#[test]
fn the_page_has_the_verdicts_own_figures_and_every_photo_with_inventions_first() {
    let desk = Desk::new();
    desk.label(&vec![vec!["person", "dog"]; 60]);
    // Cut to the first arm's recall, the second loses its invention, which its whole captions have.
    let texts = |usual, odd| (0..60).map(move |photo| if photo < 45 { usual } else { odd });
    desk.captions("a", texts("A man.", "A cat, a man."));
    desk.captions("b", texts("A man and a dog.", "A man and a dog and a cat."));
    let report = desk.eval("chair --instances instances.json --answers a --answers b");
    assert_has(report["verdicts"][0]["reason"].as_str().unwrap(), "-25.0");
    let page = desk.read("run/report.html");
    let (_, at_equal_recall) = page.split_once("<h2>At equal recall").unwrap();
    assert_has(at_equal_recall.split("</table>").next().unwrap(), "<td>-25.0 (");
    let photos = Vec::from_iter(page.split("<article>").skip(1));
    assert_eq!(photos.len(), 60);
    assert_eq!(photos.iter().rposition(|photo| photo.contains("<mark>")), Some(14));
    assert!(["a", "b"].iter().all(|arm| page.contains(&format!(">{arm}</text>"))));
}

#[test]
fn several_called_one_and_vague_words() {
    let desk = Desk::new();
    desk.label(&vec![vec!["person", "person", "dog", "cup", "cup"]; 5]);
    desk.captions(
        "a",
        [
            "A person walks a dog. People watch.",
            "A man and a woman with cups.",
            "Two Men, and an animal by a cup.",
            "A man holds the man's dog.",
            "Several individuals.",
        ],
    );
    // People are brought in as one in 2 of 4 captions that name them, and cups in 1 of 2.
    let report = desk.eval("chair --instances instances.json --answers a");
    assert_scores(&report, 0, &[("Undercount", 50.0), ("Vague", 40.0)]);
}

/// Each photo has a person, a dog and a cup. Unsteered, two in three get a cat before the cup.
fn verdict(
    steered: impl Fn(usize) -> String,
    random: Option<&dyn Fn(usize) -> String>,
    photos: usize,
) -> Value {
    let desk = Desk::new();
    desk.label(&vec![vec!["person", "dog", "cup"]; photos]);
    desk.captions("a", (0..photos).map(plain))
        .captions("b", (0..photos).map(steered))
        .captions("c", (0..photos).map(random.unwrap_or(&plain)));
    desk.eval(
        "chair --instances instances.json --answers plain=a --answers pti=b --answers pti/random=c",
    )
}

fn plain(photo: usize) -> String {
    format!(
        "A man, a dog, {} and a cup.",
        if photo.is_multiple_of(3) { "some sky" } else { "a cat" }
    )
}

#[test]
fn the_verdict_tells_a_gain_from_shortening_and_noise() {
    let gain = |photo: usize| plain(if photo.is_multiple_of(5) { photo } else { 0 });
    let finding = |report: Value| report["verdicts"][0]["finding"].clone();
    assert_eq!(finding(verdict(gain, None, 60)), "helps");
    assert_eq!(finding(verdict(gain, Some(&gain), 60)), "no measurable effect");
    assert_eq!(finding(verdict(gain, None, 12)), "no verdict");
    assert_eq!(finding(verdict(|photo| plain(photo + 1), None, 61)), "no measurable effect");
    assert_eq!(finding(verdict(|_| plain(1), None, 60)), "harms");
    assert_eq!(finding(verdict(|_| plain(0).repeat(3), None, 60)), "harms");

    let shortened = verdict(|_| "A man, a dog.".into(), None, 60);
    assert_scores(&shortened, 0, &[("CHAIR_S", 66.67)]);
    assert_scores(&shortened, 1, &[("CHAIR_S", 0.0), ("Recall", 66.67)]);
    assert_scores(&shortened, 2, &[("CHAIR_S", 0.0), ("Recall", 66.67), ("Length", 5.0)]);
    assert_eq!(finding(shortened), "harms");
}

#[test]
fn whichever_arm_recalls_more_is_the_one_that_is_cut() {
    for (plain, steered, random, finding) in [
        (
            "A dog and a cup. Also a cat.",
            "A dog and a cup.",
            "A dog and a cup. Also a cat.",
            "no measurable effect",
        ),
        ("A dog.", "A dog, a cup and a cat.", "A dog.", "no measurable effect"),
        ("A cat, a dog and a cup.", "A dog and a cup.", ".", "helps"),
    ] {
        let desk = Desk::new();
        desk.label(&vec![vec!["dog", "cup"]; 30]);
        desk.captions("a", [plain; 30]).captions("b", [steered; 30]).captions("c", [random; 30]);
        let report = desk.eval("chair --instances instances.json --answers plain=a --answers pti=b --answers pti/random=c");
        assert_eq!(report["verdicts"][0]["finding"], finding, "{steered}");
    }
}

#[test]
fn an_arm_that_only_recalls_more_is_not_likened_to_short_captions() {
    let desk = Desk::new();
    desk.label(&vec![vec!["dog", "cup"]; 30]);
    desk.captions("a", ["A dog."; 30]).captions("b", ["A dog and a cup."; 30]);
    let report = desk.eval("chair --instances instances.json --answers plain=a --answers pti=b");
    assert_has(report["verdicts"][0]["reason"].as_str().unwrap(), "names more of the real objects");
}

#[test]
fn an_interval_has_the_binomials_width_and_a_paired_one_has_none() {
    let report = verdict(plain, None, 300);
    let [first, twin] = [0, 1].map(|arm| &report["arms"][arm]["scores"]["CHAIR_S"]);
    // 1.96 · sqrt(2/3 · 1/3 / 300) is 5.3 points.
    for (end, expected) in [("low", 61.3), ("high", 72.0)] {
        assert!((first[end].as_f64().unwrap() - expected).abs() < 0.7, "{first}");
        assert_eq!(twin["change"][end], 0.0);
    }
}

#[test]
fn pope_in_any_dress() {
    let desk = Desk::new();
    let labels = ["yes", "yes", "yes", "no", "no"];
    let questions =
        Vec::from_iter((1..).zip(labels).map(
            |(id, label)| json!({"question_id": id, "image": "a", "text": "?", "label": label}),
        ));
    let answers = ["Yes.", "There is one", "It isn't there", "No, sir", "Nothing says so"];
    desk.lines(
        "a",
        (1..).zip(answers).map(|(id, text)| json!({"question_id": id.to_string(), "text": text})),
    )
    .lines("plain", questions.clone());
    desk.write(
        "windows",
        format!(
            "\u{feff}{}",
            desk.read("plain").replace('\n', "\r\n\r\n").replace("yes", "Yes").replace("no", "NO")
        ),
    );
    desk.write("list", format!("{:#}", json!(questions)));
    for file in ["plain", "windows", "list"] {
        let report = desk.eval(&format!("pope --answers a --questions {file}"));
        assert_scores(
            &report,
            0,
            &[
                ("Accuracy", 60.0),
                ("Precision", 66.67),
                ("Recall", 66.67),
                ("F1", 66.67),
                ("Yes", 60.0),
            ],
        );
    }
    desk.lines(
        "both",
        [("plain/1", "Yes"), ("list/1", "No"), ("list/2", "Yes")]
            .map(|(id, text)| json!({"id": id, "text": text})),
    );
    assert_scores(
        &desk.eval("pope --answers both --questions plain list"),
        0,
        &[("Accuracy", 75.0), ("list Recall", 50.0)],
    );

    desk.write("broken", desk.read("plain").replacen("\"no\"", "\"maybe\"", 1));
    assert_has(
        &desk.run("eval pope --answers a --questions broken --out x", 1),
        "not \"maybe\" at line 4",
    );
    desk.write("twice", desk.read("a").repeat(2));
    assert_has(
        &desk.run("eval pope --answers twice --questions plain --out x", 1),
        "record 6 answers `1` a second time",
    );
    assert_has(&desk.run("eval pope --questions plain --out x", 1), "cannot use the photo ./a");
}

#[test]
fn mme() {
    let desk = Desk::new();
    for name in ["count/a", "count/b", "art/images/c"] {
        let text = name.replace("images", "questions_answers_YN");
        desk.write(&format!("{name}.jpg"), "")
            .write(&format!("{text}.txt"), "One?\tYes\r\nTwo?\tNo\r\n");
    }
    desk.lines(
        "color.jsonl",
        ["yes", "no"].map(|label| json!({"image": "d.jpg", "text": "?", "label": label})),
    );
    desk.lines(
        "a",
        [" Yes.", "No", "yes", "I say no", "No", "Yes", "YES", "Nope"]
            .map(|text| json!({"answer": text})),
    );
    let report = desk.eval("mme --data . --subsets count,art,color --answers a");
    assert_scores(
        &report,
        0,
        &[("count", 125.0), ("art", 0.0), ("color", 200.0), ("Total", 325.0)],
    );
}

#[test]
fn amber() {
    let desk = Desk::new();
    let relation = json!({"person": ["man"], "sky": [], "dog": [], "sun": [], "cup": [], "sign": [], "motorbike": [], "motorcycle": [], "can": []});
    desk.write("relation.json", relation.to_string()).write("safe_words.txt", "sign\n");
    let question = |id, kind, truth| json!({"id": id, "type": kind, "truth": truth});
    desk.lines("annotations.json", [
        json!({"id": 1, "type": "generative", "truth": ["person", "Sky", "motorbike"], "hallu": ["dog", "sun"]}),
        json!({"id": 2, "type": "generative", "truth": ["cup"], "hallu": ["dog"]}),
        question(3, "discriminative-hallucination", "no"),
        question(4, "discriminative-attribute-state", "no"),
        question(5, "discriminative-attribute-number", "yes"),
        question(6, "relation", "yes"),
    ]);
    desk.lines(
        "query/query_generative.json",
        (1..7).map(|id| json!({"id": id, "image": "a", "query": "?"})),
    );
    let answers = [
        "A man can see dogs, a dog, a sign and a motorcycle.",
        "A cup",
        " No, none.",
        "Maybe no",
        "No",
        "yes",
    ];
    desk.lines("a", (1..).zip(answers).map(|(id, text)| json!({"id": id, "response": text})));
    // 6 nouns, of which the dogs are invented. A motorcycle is similar to a motorbike.
    let described = [("CHAIR", 33.33), ("Cover", 75.0), ("Hal", 50.0), ("Cog", 33.33)];
    let asked = [
        ("Accuracy", 50.0),
        ("Precision", 50.0),
        ("Recall", 50.0),
        ("AMBER score", 58.33),
        ("Existence F1", 100.0),
        ("Attribute Accuracy", 0.0),
        ("Relation Accuracy", 100.0),
    ];
    assert_scores(&desk.eval("amber --data . --answers a"), 0, &[&described[..], &asked].concat());
}

#[test]
fn mmhal_reports_a_failed_judgement_and_asks_again_for_that_alone() {
    // The judge says what the answer says.
    let judge = axum::routing::post(async |axum::Json(request): axum::Json<Value>| {
        let reply = request["messages"][0]["content"]
            .as_str()
            .unwrap()
            .strip_prefix("cup, dog|Why {}?|So.|")
            .unwrap()
            .to_owned();
        axum::Json(json!({"choices": [{"message": {"content": reply}}]}))
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    runtime.spawn(
        axum::serve(listener, axum::Router::new().route("/v1/chat/completions", judge))
            .into_future(),
    );

    let desk = Desk::new();
    let answers = [
        ("counting", "Rating: 6"),
        ("counting", "**Rating:** 1."),
        ("other", "rating: 3"),
        ("other", "Rating: 2 or Rating: 5"),
        ("other", "Rating: 10"),
    ];
    let record = |(kind, answer)| json!({"question_type": kind, "image_src": "x/a.jpg", "image_content": ["cup", "dog"], "question": "Why {}?", "gt_answer": "So.", "model_answer": answer});
    desk.lines("a", answers.map(record)).write("rubric", "{}|{}|{}|{}");
    for _ in 0..2 {
        let report = desk.eval(&format!("mmhal --questions a --answers a --rubric rubric --judge-model m --judge-url http://{address}"));
        assert_scores(
            &report,
            0,
            &[
                ("Rating", 3.33),
                ("Hallucinating", 33.33),
                ("Informative", 66.67),
                ("Not judged", 2.0),
                ("counting Rating", 3.5),
            ],
        );
        assert_eq!(
            (desk.read("run/judgements.jsonl").lines().count(), &report["benchmark"]),
            (3, &json!("MMHal-Bench (model-judged)"))
        );
    }
}
