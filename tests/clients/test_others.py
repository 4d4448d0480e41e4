"""Clients and frameworks besides OpenAI's own for Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import instructor
import openai
import pydantic_ai
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

from forms import Cups, Scene
from servers import find_program

HERE = Path(__file__).parent


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(url, case, use_responses_api):
    def model(**fields):
        return ChatOpenAI(
            base_url=url, api_key="secret", use_responses_api=use_responses_api, **fields
        )

    greedy = model(model="tiny", temperature=0, max_tokens=case.tokens, extra_body=case.extra)
    assert greedy.invoke(case.messages).text == case.text
    assert "".join(chunk.text for chunk in greedy.stream(case.messages)) == case.text
    assert model(model="tiny").with_structured_output(Scene).invoke(case.messages).items
    with pytest.raises(openai.NotFoundError):
        model(model="absent").invoke("Hi")


@pytest.fixture
def environment(agent_url, monkeypatch):
    """All that most clients are told."""
    monkeypatch.setenv("OPENAI_BASE_URL", agent_url)
    monkeypatch.setenv("OPENAI_API_KEY", "secret")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_with_tools(environment, use_responses_api):
    model = ChatOpenAI(model="tiny", use_responses_api=use_responses_api)
    first, *rest = model.bind_tools([Cups], tool_choice="Cups").stream("How many?")
    message = sum(rest, first)
    [call] = message.tool_calls
    assert Cups(**call["args"])
    result = ToolMessage("3", tool_call_id=call["id"])
    assert model.bind_tools([Cups]).invoke(["How many?", message, result]).text


def test_instructor(environment, case):
    client = instructor.from_provider("openai/tiny")
    assert isinstance(client.create(messages=case.messages, response_model=Cups), Cups)


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
def test_pydantic_ai(environment, provider):
    agent = pydantic_ai.Agent(f"{provider}:tiny", output_type=Cups)
    first = agent.run_sync("How many?")
    assert isinstance(first.output, Cups)
    assert isinstance(agent.run_sync("And now?", message_history=first.all_messages()).output, Cups)


def test_llm(agent_url, tmp_path):
    model = {"model_id": "pti", "model_name": "tiny", "api_base": agent_url, "api_key_name": "pti"}
    models = [model | {"supports_tools": True, "supports_schema": True}]
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps(models))

    def llm(*arguments):
        command = [sys.executable, "-m", "llm", "-m", "pti", "--key", "secret", *arguments]
        settings = {**os.environ, "LLM_USER_PATH": str(tmp_path)}
        return subprocess.check_output(command, env=settings, stdin=subprocess.DEVNULL)

    assert llm("--tool", "llm_time", "What time is it?") == llm("What time is it?")
    assert Cups.model_validate_json(llm("--schema", json.dumps(Cups.model_json_schema()), "Where?"))


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(url, case, provider):
    """It pins other clients' versions, so it runs in the Python that it is installed in."""
    python = Path(find_program("litellm")).resolve().with_name("python")
    given = json.dumps({"url": url, "provider": provider, **vars(case)})
    subprocess.run([python, HERE / "with_litellm.py"], input=given, text=True, check=True)


def test_node(url, case):
    given = json.dumps({"url": url, "schema": Scene.model_json_schema(), **vars(case)})
    subprocess.run(["node", HERE / "openai.mjs"], input=given, text=True, check=True)


@pytest.mark.parametrize("script", ["ai_sdk.mjs", "zod.mjs"])
def test_node_with_its_defaults(environment, script):
    subprocess.run(["node", HERE / script], check=True)
