"""LiteLLM's SDK, against the server and the case that standard input describes."""

import json
import os
import sys
from types import SimpleNamespace

from forms import Scene

# Or it would fetch its list of prices as it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
import litellm

case = SimpleNamespace(**json.load(sys.stdin))


def ask(**fields):
    model = f"{case.provider}/tiny"
    return litellm.completion(model, case.messages, api_base=case.url, api_key="secret", **fields)


greedy = {"temperature": 0, "max_tokens": case.tokens, "extra_body": case.extra}
assert ask(**greedy).choices[0].message.content == case.text
chunks = ask(**greedy, stream=True)
assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == case.text
assert Scene.model_validate_json(ask(response_format=Scene).choices[0].message.content).items
try:
    ask(max_tokens=9999)
except litellm.ContextWindowExceededError:
    pass
else:
    sys.exit("an answer longer than the context was not refused")
