"""The peers that run in this process: PyTorch, and OpenVINO for the vision tower."""

import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from work import CLIENTS, MODEL, QUESTION, TOKENS, Figures, Photos, Side, Work


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def prepare(processor: Any, photos: list[Path], splits: bool) -> Any:
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": parts}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(
        text=[prompt for _ in photos],
        images=[[Image.open(photo).convert("RGB")] for photo in photos],
        do_image_splitting=splits,
        return_tensors="pt",
    )


def load(dtype: torch.dtype) -> tuple[Any, Any]:
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    return transformers.AutoProcessor.from_pretrained(MODEL), model


def pytorch(warm_up: Path, has_bf16: bool, threads: int) -> Side:
    """In bf16 only where the CPU multiplies it, since it is the slower type elsewhere."""
    torch.set_num_threads(threads)
    processor, model = load(torch.bfloat16 if has_bf16 else torch.float32)

    def answer(photos: list[Path], splits: bool, tokens: int) -> None:
        inputs = prepare(processor, photos, splits).to(model.dtype)
        model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)

    def first_token(photos: Photos) -> Figures:
        return {Work.FIRST_TOKEN: seconds(lambda: answer([next(photos)], True, 1))}

    def batch(photos: Photos) -> Figures:
        chosen = list(itertools.islice(photos, CLIENTS))
        return {Work.TOTAL: CLIENTS * TOKENS / seconds(lambda: answer(chosen, False, TOKENS))}

    answer([warm_up], False, 2)
    trials = {Work.FIRST_TOKEN: first_token, Work.TOTAL: batch}
    return Side("PyTorch", "bf16" if has_bf16 else "f32", dict(trials))


class WholeTile(torch.nn.Module):
    """The tower and its connector for a tile with no padding, which needs no mask to be traced."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower = model.model.vision_model
        self.connector = model.model.connector

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patches = self.tower.embeddings.patch_embedding(pixels)
        rows = patches.flatten(start_dim=2).transpose(1, 2)
        rows = rows + self.tower.embeddings.position_embedding.weight
        rows = self.tower.encoder(inputs_embeds=rows).last_hidden_state
        return self.connector(self.tower.post_layernorm(rows))


def openvino(samples: list[Path], threads: int) -> list[Side]:
    """In the float type that it chooses, and in int8 calibrated on the samples."""
    # With this module ruled out, neither library reports its use to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import nncf
    import openvino as ov

    processor, model = load(torch.float32)

    def pixels(photo: Path) -> torch.Tensor:
        return prepare(processor, [photo], False)["pixel_values"][0]

    def side(dtype: str, graph: Any) -> Side:
        encode = ov.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": threads})

        def tile(photos: Photos) -> Figures:
            values = pixels(next(photos))
            return {Work.TILE: seconds(lambda: encode(values))}

        tile(iter(samples))
        return Side("OpenVINO", dtype, {Work.TILE: tile})

    tiles = [pixels(photo) for photo in samples]
    with torch.no_grad():
        floats = ov.convert_model(WholeTile(model), example_input=tiles[0], input=[tiles[0].shape])
    integers = nncf.quantize(floats, nncf.Dataset(tiles), model_type=nncf.ModelType.TRANSFORMER)
    return [side("float", floats), side("int8", integers)]
