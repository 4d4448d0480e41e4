"""Compare the server with PyTorch on a real model. Exits with 1 if they disagree.

`answers` needs `pti serve --dtype f32 --model MODEL --directions FILE` to be running.
`directions` needs a FILE from `pti extract --components 0 --model MODEL`.
"""

import argparse
import base64
import copy
import io
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pycocotools.coco import COCO
from safetensors import safe_open
from safetensors.torch import load_file

from torch_pti import Reference, question

QUESTION = "Describe this image in detail."
TOKENS, MOST_ERROR, LEAST_COSINE = 24, 0.05, 0.97
STRONG = {"image_key": 0.5, "image_value": 0.8, "text_key": 2.0, "text_value": 2.0}
ARMS = {"unsteered": {}, **{key: {key: STRONG[key]} for key in STRONG}, "all four": STRONG}


def ask(url: str, picture: Image.Image, detail: str, strengths: dict[str, float]) -> list[Any]:
    png = io.BytesIO()
    picture.save(png, "PNG")
    data = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    image = {"type": "image_url", "image_url": {"url": data, "detail": detail}}
    body = {
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}],
        "pti": {"key": 0, "value": 0} | strengths,
        "temperature": 0,
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "logprobs": True,
    }
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        return json.load(reply)["choices"][0]["logprobs"]["content"]


def compare(served: list[Any], expected: torch.Tensor, tokenizer: Any) -> tuple[int, float]:
    """How many tokens are the same, and the largest error in a log-probability."""
    error = 0.0
    for same, (entry, step) in enumerate(zip(served, expected, strict=True)):
        logprobs, tokens = step.topk(2)
        error = max(error, abs(entry["logprob"] - float(logprobs[0])))
        # Only a near tie excuses another token. What follows it cannot be compared.
        if entry["token"] != tokenizer.decode(tokens[0]):
            return same, max(error, float(logprobs[0] - logprobs[1]))
    return len(served), error


def check_answers(args: argparse.Namespace, reference: Reference) -> bool:
    picture, directions = Image.open(args.photo).convert("RGB"), load_file(args.file)
    with safe_open(args.file, "pt") as file:
        metadata = file.metadata()
        is_weighted = metadata["format_version"] == "2" or metadata.get("weighted") == "true"
    agree = True
    print("detail  arm          same tokens  largest error  effect of the shift")
    for detail in ("low", "high"):
        inputs = reference.prepare(question(picture, QUESTION), do_image_splitting=detail == "high")
        prompt = reference.prefill(inputs)
        unsteered = reference.decode(copy.deepcopy(prompt), TOKENS).max(-1).values
        for arm, strengths in ARMS.items():
            prefilled = copy.deepcopy(prompt)
            prefilled.shift(directions, strengths, is_weighted)
            expected = reference.decode(prefilled, TOKENS)
            served = ask(args.url, picture, detail, strengths)
            same, error = compare(served, expected, reference.processor.tokenizer)
            effect = float((expected.max(-1).values - unsteered).abs().max())
            print(f"{detail:7} {arm:12} {same:8}/{TOKENS} {error:14.4f} {effect:20.2f}", flush=True)
            # A shift that is smaller than the tolerance would prove nothing.
            agree &= error <= MOST_ERROR and (effect > 2 * MOST_ERROR or not strengths)
    return agree


def check_directions(args: argparse.Namespace, reference: Reference) -> bool:
    coco, differences = COCO(args.instances), []
    for image_id, entry in coco.imgs.items():
        if objects := coco.imgToAnns[image_id]:
            mask = sum(coco.annToMask(item).astype(int) for item in objects) > 0
            picture = Image.open(args.images / entry["file_name"]).convert("RGB")
            differences.append(reference.image_difference(picture, mask))
    worst = 1.0
    for name in ("image.key", "image.value"):
        mean = torch.stack([sample[name] for sample in differences]).mean(0)
        cosines = torch.cosine_similarity(mean.flatten(1), load_file(args.file)[name].flatten(1))
        print(f"{name}: {len(differences)} photos, lowest cosine of any layer {cosines.min():.5f}")
        worst = min(worst, float(cosines.min()))
    return worst >= LEAST_COSINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    commands = parser.add_subparsers(required=True)
    answers, directions = commands.add_parser("answers"), commands.add_parser("directions")
    for command, check in ((answers, check_answers), (directions, check_directions)):
        command.add_argument("file", type=Path, help="the direction file")
        command.set_defaults(check=check)
    answers.add_argument("--photo", type=Path, required=True)
    answers.add_argument("--url", default="http://127.0.0.1:8000")
    directions.add_argument("--images", type=Path, required=True)
    directions.add_argument("--instances", type=Path, required=True)
    args = parser.parse_args()
    sys.exit(0 if args.check(args, Reference.load(args.model)) else 1)


if __name__ == "__main__":
    main()
