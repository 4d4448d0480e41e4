//! Colours, quoted text, premises, which picture, the status, and `POST /verify`.

use serde_json::{Value, json};

use crate::harness::{Server, assert_refused, status_and_json, text_of, user, with};
use crate::opinions::{
    asking, assert_confidence, log_odds_of, logistic, picture, rounded, with_opinions, words_of,
};
use crate::verify::{checked, saying};

/// Sends `message` to `/verify`, as the answer to `request`.
pub fn submit(server: &Server, request: &Value, message: &Value) -> (u16, Value) {
    let mut request = request.clone();
    request["messages"].as_array_mut().unwrap().push(message.clone());
    status_and_json(server.post_to("/verify", &request.to_string()))
}

pub fn verified(server: &Server, request: &Value, text: &str) -> Value {
    let (status, mut body) =
        submit(server, request, &json!({"role": "assistant", "content": text}));
    assert_eq!((status, &body["usage"]["completion_tokens"]), (200, &json!(0)), "{body}");
    body["verification"].take()
}

#[test]
fn details_and_premises_are_the_answers_to_their_questions() {
    let server = with_opinions("");
    let wide = picture("wide");
    let text = "🐕 A dark red car. Its door is blue.\nThe sign reads \"Café 24,\" in é.";
    let request = checked(&saying(&asking(&wide, "Is the dog in a cart?"), text), json!(true));
    let verification = server.chat(&request)["choices"][0]["verification"].take();

    let details = verification["details"].as_array().unwrap();
    let expected = [
        ("colour", "dark red car", "Is the car dark red? Answer yes or no."),
        ("colour", "door is blue", "Is the door blue? Answer yes or no."),
        ("text", "Café 24", "Is \"Café 24\" written in the image? Answer yes or no."),
    ];
    assert_eq!(details.len(), expected.len());
    for (detail, (kind, words, question)) in details.iter().zip(expected) {
        assert_eq!([&detail["kind"], &detail["text"]], [kind, words]);
        assert_eq!(words_of(detail, text), words);
        assert_confidence(
            detail,
            Some(logistic(0.5 * log_odds_of(&server, &wide, question).unwrap() + 1.4)),
        );
    }
    let [premise] = &verification["premises"].as_array().unwrap()[..] else {
        panic!("{verification}")
    };
    assert_eq!(premise["text"], "dog");
    let log_odds = log_odds_of(&server, &wide, "Does the image contain a dog?").unwrap();
    assert_confidence(premise, Some(logistic(0.5 * log_odds + 1.4)));
    assert_eq!(rounded(&verified(&server, &request, text)), rounded(&verification));
    assert_eq!(server.metric("pti:tiles_encoded_total"), 1.0);
}

#[test]
fn a_claim_is_judged_on_the_picture_that_it_names_or_else_the_best() {
    let server = with_opinions("");
    let pictures = [picture("wide"), picture("tall")];
    let text = "A horse is in the first photo. Image 2 has a horse. There is a horse.";
    let objects = verified(&server, &user(json!(pictures)), text)["objects"].take();
    let log_odds = pictures
        .map(|picture| log_odds_of(&server, &picture, "Does the image contain a horse?").unwrap());
    assert!((log_odds[0] - log_odds[1]).abs() > 0.01);
    for (index, image) in [0, 1, usize::from(log_odds[1] > log_odds[0])].into_iter().enumerate() {
        assert_eq!(objects[index]["image"], image);
        assert_confidence(&objects[index], Some(logistic(0.5 * log_odds[image])));
    }
    let alone = verified(&server, &asking(&picture("wide"), ""), "A horse");
    assert!(alone["objects"][0].get("image").is_none());
}

#[test]
fn nothing_checked_never_looks_like_all_is_well() {
    let server = with_opinions("");
    for (question, text, threshold, expected) in [
        ("", "A dog.", 0, "supported"),
        ("", "A dog.", 1, "doubted"),
        ("", "Un cavallo nero.", 0, "unchecked"),
        ("", r#"{"dog": false}"#, 1, "unchecked"),
        ("", &format!("A dog. It reads \"{}\".", "a".repeat(257)), 0, "unchecked"),
        ("Where is the dog?", "Qui.", 0, "unchecked"),
        ("Where is the dog?", "Qui.", 1, "doubted"),
    ] {
        let request = checked(&asking(&picture("wide"), question), json!({"threshold": threshold}));
        assert_eq!(verified(&server, &request, text)["status"], expected, "{text}");
    }

    // Each of 128 choices may have 8 claims checked.
    let many = saying(&asking(&picture("wide"), ""), &" dog.".repeat(9));
    let response = server.chat(&checked(&with(&many, json!({"n": 128})), json!({"threshold": 0})));
    let verification = &response["choices"][127]["verification"];
    assert_eq!(verification["status"], "unchecked");
    assert_eq!(
        [7, 8].map(|at| verification["objects"][at]["supported"].as_bool()),
        [Some(true), None]
    );
}

#[test]
fn a_model_that_says_neither_yes_nor_no_doubts_nothing() {
    let server = Server::tiny("");
    let wide = picture("wide");
    let things = ["dog", "cat", "cow", "bus", "cup", "kite", "horse", "bird", "boat", "fork"];
    let is_unanswered = |thing: &&str| {
        log_odds_of(&server, &wide, &format!("Does the image contain a {thing}?")).is_none()
    };
    let thing = things.into_iter().find(is_unanswered).expect("the tiny model babbles");
    let request = checked(&asking(&wide, ""), json!({"threshold": 1}));
    let verification = verified(&server, &request, &format!("A {thing}."));
    assert_confidence(&verification["objects"][0], None);
    assert_eq!(verification["status"], "unchecked");
}

#[test]
fn a_rewritten_answer_begins_by_denying_a_doubted_premise() {
    let server = with_opinions("");
    let request =
        with(&asking(&picture("wide"), "What do the Dogs eat?"), json!({"max_tokens": 40}));
    let rewrite =
        |threshold: u8| checked(&request, json!({"action": "rewrite", "threshold": threshold}));
    let denied = server.chat(&rewrite(1));
    assert!(text_of(&denied).starts_with(" I see no dogs in the picture."), "{denied}");
    assert_eq!(denied["choices"][0]["verification"]["status"], "doubted");
    assert_eq!(server.metric("pti:tiles_encoded_total"), 1.0);
    assert_eq!(text_of(&server.chat(&rewrite(0))), text_of(&server.chat(&request)));
    let short = server.chat(&with(&rewrite(1), json!({"max_tokens": 2})));
    assert_eq!(short["usage"]["completion_tokens"], 2);
}

#[test]
fn what_cannot_be_verified_is_refused_with_the_reason() {
    let server = with_opinions("");
    let about = asking(&picture("wide"), "");
    let as_json = with(&about, json!({"response_format": {"type": "json_object"}}));
    let said = |content: Value| json!({"role": "assistant", "content": content});
    for (request, message, cause) in [
        (&about, json!({"role": "user", "content": "A dog."}), "must be the assistant's"),
        (&user(json!("Hello")), said(json!("A dog.")), "no image to check"),
        (&about, said(json!([picture("one")])), "must have no image"),
        (&about, said(json!("A dog. ".repeat(9999))), "tokens"),
        (&as_json, said(json!("```json\n{}\n```")), "should be JSON"),
    ] {
        assert_refused(submit(&server, request, &message), 400, cause);
    }
}
