import openai
import pytest

from forms import Cups, Scene
from servers import serve


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url, api_key="secret", _strict_response_validation=True)


def chat(case):
    fields = {"messages": case.messages, "max_tokens": case.tokens, "extra_body": case.extra}
    return {"model": "tiny", "temperature": 0, **fields}


def response(case):
    image = {"type": "input_image", "image_url": case.image["url"], "detail": case.image["detail"]}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": case.question}]}
    fields = {"input": [turn], "max_output_tokens": case.tokens, "extra_body": case.extra}
    return {"model": "tiny", "temperature": 0, **fields}


def test_chat(client, case):
    answer = client.chat.completions.create(**chat(case), logprobs=True, top_logprobs=2)
    assert answer.choices[0].message.content == case.text
    assert answer.usage.prompt_tokens == case.prompt_tokens
    assert answer.pti["directions"] == "first"


def test_streamed_chat(client, case):
    chunks = list(
        client.chat.completions.create(
            **chat(case), stream=True, stream_options={"include_usage": True}
        )
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == case.text
    assert chunks[-1].usage.completion_tokens == case.tokens


def test_response(client, case):
    answer = client.responses.create(**response(case))
    assert (answer.output_text, answer.status) == (case.text, "incomplete")


def test_streamed_response(client, case):
    events = list(client.responses.create(**response(case), stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == case.text


def test_a_streamed_thought():
    asked = {"model": "default", "input": "Hi", "temperature": 0, "max_output_tokens": 9}
    with serve("", model="families/qwen3.5") as server:
        client = openai.OpenAI(
            base_url=f"{server.origin}/v1", api_key="unused", _strict_response_validation=True
        )
        events = list(client.responses.create(**asked, reasoning={"effort": "low"}, stream=True))
    deltas = [event.delta for event in events if event.type == "response.reasoning_text.delta"]
    [thought] = events[-1].response.output
    assert deltas
    assert "".join(deltas) == thought.content[0].text
    assert thought.status == "incomplete"


def test_structured_output(client, case):
    asked = {"model": "tiny", "messages": case.messages, "response_format": Scene}
    assert client.chat.completions.parse(**asked).choices[0].message.parsed.items
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed.items
    asked = {"model": "tiny", "input": "What is there?", "text_format": Scene}
    assert client.responses.parse(**asked).output_parsed.items
    with client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed.items


def test_a_tool_loop_in_a_chat(client, case):
    asked = {"model": "tiny", "tools": [openai.pydantic_function_tool(Cups)], "temperature": 0}
    forced = {"messages": case.messages, "tool_choice": "required", "parallel_tool_calls": False}
    message = client.chat.completions.parse(**asked, **forced).choices[0].message
    with client.chat.completions.stream(**asked, **forced) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Cups)
    assert streamed.function == call.function

    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    messages = [*case.messages, message, result]
    answer = client.chat.completions.create(**asked, messages=messages, max_tokens=9)
    assert answer.choices[0].message.content


def test_a_tool_loop_in_responses(client):
    asked = {"model": "tiny", "tools": [openai.pydantic_function_tool(Cups)], "temperature": 0}
    question = {"role": "user", "content": "How many?"}
    forced = {"input": [question], "tool_choice": {"type": "function", "name": "Cups"}}
    [call] = client.responses.parse(**asked, **forced).output
    with client.responses.stream(**asked, **forced) as stream:
        [streamed] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Cups)
    assert streamed.parsed_arguments == call.parsed_arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    answer = client.responses.create(**asked, input=[question, call, result], max_output_tokens=9)
    assert answer.output_text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_text_completion(client):
    asked = {"model": "tiny", "prompt": "Once", "temperature": 0, "logprobs": 2}
    [choice] = client.completions.create(**asked).choices
    assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) > 0
    # OpenAI's own chunks have a null `finish_reason`, which its type does not allow.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="secret")
    chunks = lenient.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_models(client):
    assert [model.id for model in client.models.list()][:2] == ["tiny", "tiny:off"]
    assert client.models.retrieve("tiny:off").id == "tiny:off"


def test_errors(client, case):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**chat(case) | {"temperature": 3}, stream=True)
    assert refusal.value.param == "temperature"
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        client.responses.create(**response(case), previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError) as refusal:
        client.models.retrieve("absent")
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
