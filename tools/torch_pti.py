"""PTI on transformers, one request at a time: the source of the server's expected values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    DynamicCache,
)

NAMES = ("image.key", "image.value", "text.key", "text.value")
Directions = dict[str, torch.Tensor]
Inputs = dict[str, torch.Tensor]
Message = dict[str, Any]


@dataclass
class Prefilled:
    """The cache of every prompt token but the last."""

    tokens: list[int]
    image_positions: list[int]
    cache: DynamicCache

    @property
    def layers(self) -> list[Any]:
        """Those with keys and values. A recurrent layer has none, and is never shifted."""
        return [one for one in self.cache.layers if getattr(one, "keys", None) is not None]

    def select(self, name: str, layer: int) -> tuple[torch.Tensor, list[int]]:
        """The [kv_heads, tokens, head_dim] tensor that a direction acts on, and where."""
        modality, part = name.split(".")
        stored = self.layers[layer]
        positions = self.image_positions if modality == "image" else [len(self.tokens) - 2]
        return (stored.keys if part == "key" else stored.values)[0], positions

    def mean(self, name: str) -> torch.Tensor:
        layers = (self.select(name, layer) for layer in range(len(self.layers)))
        return torch.stack([tensor[:, positions].mean(1) for tensor, positions in layers])

    def shift(
        self, directions: Directions, strengths: dict[str, float], is_weighted: bool = False
    ) -> None:
        for name in reversed(NAMES):
            for layer, direction in enumerate(directions[name]):
                tensor, positions = self.select(name, layer)
                strength = strengths.get(name.replace(".", "_"), 0.0)
                x, d = tensor[:, positions], unit(direction[:, None])
                push = strength * (1 + torch.relu(-(unit(x) * d).sum(-1, keepdim=True)))
                if is_weighted:
                    push = push * direction.norm(dim=-1)[:, None, None]
                tensor[:, positions] = x.norm(dim=-1, keepdim=True) * unit(unit(x) + push * d)


def unit(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(x, dim=-1)


def question(picture: Image.Image, text: str) -> list[Message]:
    content = [{"type": "image", "image": picture}, {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


class Reference:
    def __init__(self, model: Any, processor: Any) -> None:
        torch.set_grad_enabled(False)
        self.model, self.processor = model.float().eval(), processor

    @classmethod
    def load(cls, name: str) -> "Reference":
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        processor = AutoProcessor.from_pretrained(name)
        # The server resizes as Pillow does. A processor's part for video has no such backend.
        processor.image_processor = AutoImageProcessor.from_pretrained(name, backend="pil")
        return cls(model, processor)

    def prepare(self, messages: list[Message], **image_options: Any) -> Inputs:
        parts = [part for message in messages for part in message["content"]]
        pictures = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(
            text=text, images=pictures or None, return_tensors="pt", **image_options
        )

    def prefill(self, inputs: Inputs) -> Prefilled:
        tokens = inputs["input_ids"][0].tolist()
        cache = DynamicCache(config=self.model.config)
        per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
        stem = {name: x[:, :-1] if name in per_token else x for name, x in inputs.items()}
        # Qwen's models remember the last prompt's positions.
        self.model.model.rope_deltas = None
        self.model.model(**stem, past_key_values=cache)
        image_token = self.model.config.image_token_id
        return Prefilled(tokens, [i for i, t in enumerate(tokens) if t == image_token], cache)

    def decode(self, prefilled: Prefilled, count: int) -> torch.Tensor:
        """The log-probabilities of `count` greedy steps, [count, vocabulary]. Uses up the cache."""
        token, steps = prefilled.tokens[-1], []
        for _ in range(count):
            output = self.model(torch.tensor([[token]]), past_key_values=prefilled.cache)
            steps.append(output.logits[0, -1].log_softmax(-1))
            token = int(steps[-1].argmax())
        return torch.stack(steps)

    def difference(self, modality: str, pair: Sequence[list[Message]]) -> Directions:
        """The first prompt's cache less the second's, at low detail."""
        first, second = (
            self.prefill(self.prepare(messages, do_image_splitting=False)) for messages in pair
        )
        names = [name for name in NAMES if name.startswith(modality)]
        return {name: first.mean(name) - second.mean(name) for name in names}

    def image_difference(self, picture: Image.Image, mask: np.ndarray) -> Directions:
        views = [np.asarray(picture) * shown[..., None] for shown in (mask, ~mask)]
        text = "Describe this image in detail."
        return self.difference("image", [question(Image.fromarray(view), text) for view in views])


def aggregate(rows: np.ndarray, components: int) -> np.ndarray:
    """One layer's direction from its [samples, width] differences."""
    direction = rows.mean(0)
    centred = rows - direction
    _, spreads, axes = np.linalg.svd(centred, full_matrices=False)
    for axis in axes[spreads > 1e-4][:components]:
        direction = direction + axis * np.sign(max(centred @ axis, key=abs))
    return direction
