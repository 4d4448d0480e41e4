//! The Responses API.

use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_refused, status_and_json, text_of, with};

pub fn respond(server: &Server, request: &Value) -> (u16, Value) {
    status_and_json(server.post_to("/v1/responses", &request.to_string()))
}

/// Those of the streamed response. Each must be named by its type, and numbered in order.
pub fn events(server: &Server, request: &Value) -> Vec<Value> {
    let request = with(request, json!({"stream": true})).to_string();
    let text = server.post_to("/v1/responses", &request).body_mut().read_to_string().unwrap();
    let event = |(number, lines): (usize, &str)| {
        let (name, data) = lines.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let event: Value = data.parse().unwrap();
        assert_eq!((&event["type"], &event["sequence_number"]), (&json!(name), &json!(number)));
        event
    };
    text.split_terminator("\n\n").enumerate().map(event).collect()
}

/// A chat request in the other API's spelling.
pub fn translated(chat: &Value) -> Value {
    let mut input = chat["messages"].clone();
    for message in input.as_array_mut().unwrap() {
        let kind = if message["role"] == "assistant" { "output_text" } else { "input_text" };
        for part in message["content"].as_array_mut().unwrap() {
            *part = match part.get("image_url") {
                Some(image) => {
                    json!({"type": "input_image", "image_url": image["url"], "detail": image["detail"]})
                }
                None => json!({"type": kind, "text": part["text"]}),
            };
        }
    }
    json!({
        "input": input, "pti": chat["pti"], "max_output_tokens": chat["max_tokens"],
        "temperature": 0, "ignore_eos": true, "include": ["message.output_text.logprobs"],
    })
}

#[test]
fn it_gives_pytorchs_answers() {
    let server = Server::tiny("");
    for (name, case) in CASES.iter() {
        let (_, response) = respond(&server, &translated(&case.request()));
        let as_chat = json!({
            "usage": {"prompt_tokens": response["usage"]["input_tokens"]},
            "choices": [{"logprobs": {"content": response["output"][0]["content"][0]["logprobs"]}}],
        });
        case.assert_agrees(&as_chat, 0.03, name);
        assert_eq!(response["pti"], server.chat(&case.request())["pti"]);
        assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    }
}

#[test]
fn instructions_are_a_system_message_and_a_string_is_the_users() {
    let server = Server::tiny("");
    let greedy = json!({"temperature": 0, "max_tokens": 9});
    let messages =
        json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    let chat = server.chat(&with(&greedy, json!({"messages": messages})));
    let (_, response) =
        respond(&server, &with(&greedy, json!({"instructions": "Be brief.", "input": "Hi"})));
    assert_eq!(response["output"][0]["content"][0]["text"], text_of(&chat));
    assert_eq!(response["usage"]["total_tokens"], chat["usage"]["total_tokens"]);
    // Its output can be sent back as input.
    let again = json!({"input": [response["output"][0], messages[1]], "max_output_tokens": 1});
    assert_eq!(respond(&server, &again).0, 200);
}

#[test]
fn a_stream_builds_up_the_same_response() {
    let server = Server::tiny("");
    let format =
        json!({"format": {"type": "json_schema", "name": "a", "schema": {"const": ["é"]}}});
    let stored = translated(&CASES["stored"].request());
    for (request, last) in [
        (with(&stored, json!({"text": format, "ignore_eos": null})), "completed"),
        (stored, "incomplete"),
    ] {
        let (_, whole) = respond(&server, &request);
        let events = events(&server, &request);
        let text = String::from_iter(events.iter().filter_map(|event| event["delta"].as_str()));
        let kinds = events.iter().map(|event| event["type"].as_str().unwrap());
        let mut kinds = Vec::from_iter(kinds.map(|kind| kind.strip_prefix("response.").unwrap()));
        kinds.dedup();
        let expected = "created in_progress output_item.added content_part.added output_text.delta \
                        output_text.done content_part.done output_item.done";
        assert_eq!(kinds.join(" "), format!("{expected} {last}"));
        for response in [&whole, &events.last().unwrap()["response"]] {
            assert_eq!(
                (&response["status"], &response["output"][0]["content"][0]["text"]),
                (&json!(last), &json!(text))
            );
        }
    }
}

#[test]
fn what_only_openai_hosts_is_refused() {
    let server = Server::tiny("");
    let file = json!([{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]);
    for (fields, param, cause) in [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id", "stores nothing"),
        (json!({"conversation": "conv_1"}), "conversation", "stores nothing"),
        (json!({"background": true}), "background", "stores nothing"),
        (json!({"prompt": {"id": "p"}}), "prompt", "stores no prompts"),
        (json!({"input": [{"type": "item_reference", "id": "m"}]}), "input[0]", "`store: false`"),
        (json!({"input": file}), "input[0].content[0].file_id", "stores no files"),
        (
            json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}),
            "tool_choice",
            "`function`",
        ),
        (
            json!({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}),
            "tool_choice",
            "`function`",
        ),
        (
            json!({"tools": [{"type": "fuction", "name": "a", "parameters": {}}]}),
            "tools[0]",
            "`function`",
        ),
        (json!({"input": null}), "input", "at least one"),
        (json!({"n": 2}), "n", "one answer"),
        (
            json!({"max_output_tokens": 9999, "stream": true}),
            "max_output_tokens",
            "maximum context length",
        ),
    ] {
        let refusal = respond(&server, &with(&json!({"input": "Hi"}), fields));
        assert_eq!(refusal.1["error"]["param"], param);
        assert_refused(refusal, 400, cause);
    }
}

#[test]
fn a_format_in_the_chats_place_is_refused() {
    let request = json!({"input": "Hi", "response_format": {"type": "json_object"}});
    assert_refused(
        status_and_json(Server::tiny("").post_to("/v1/responses", &request.to_string())),
        400,
        "`text.format`",
    );
}

#[test]
fn a_reference_stands_for_a_recent_item_of_the_same_key() {
    let server = Server::tiny("--api-key one,two --max-stored-bytes 2KiB");
    let ask = |key: &str, fields: Value| {
        let post = server.agent.post(server.url("/v1/responses"));
        let request =
            with(&json!({"input": "Hi", "temperature": 0, "max_output_tokens": 9}), fields);
        status_and_json(
            post.header("authorization", format!("Bearer {key}")).send_json(request).unwrap(),
        )
    };
    let after = |item: &Value| json!({"input": [item, {"role": "user", "content": "Why?"}], "store": false});
    let reference = |item: &Value| after(&json!({"type": "item_reference", "id": item["id"]}));

    let item = ask("one", json!({})).1["output"][0].take();
    let [referred, whole] = [reference(&item), after(&item)].map(|input| ask("one", input).1);
    assert_eq!(referred["output"][0]["content"], whole["output"][0]["content"]);
    assert_eq!(referred["usage"]["input_tokens"].as_u64().unwrap(), whole["usage"]["input_tokens"]);

    assert_refused(ask("two", reference(&item)), 400, "`store: false`");
    assert_refused(ask("one", reference(&whole["output"][0])), 400, "`store: false`");
    for _ in 0..4 {
        ask("one", json!({}));
    }
    assert_refused(ask("one", reference(&item)), 400, "no longer");
}
