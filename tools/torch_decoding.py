"""The five decoding-time methods on SmolVLM in transformers, written plainly from their definitions.

Each is a function from an answer so far to the scores of its next token. Nothing is kept from one
token to the next but the stem's cache.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.models.llama import modeling_llama

from torch_pti import Inputs, Prefilled, Reference, unit

Scorer = Callable[[list[int]], torch.Tensor]
Change = Callable[[int, torch.Tensor], torch.Tensor]


@dataclass
class Asked:
    reference: Reference
    inputs: Inputs
    without_image: Inputs
    shift: Callable[[Prefilled], None]

    @property
    def layers(self) -> Any:
        return self.reference.model.model.text_model.layers

    def prefill(self, **changes: torch.Tensor) -> Prefilled:
        prefilled = self.reference.prefill({**self.inputs, **changes})
        self.shift(prefilled)
        return prefilled

    def run(self, prefilled: Prefilled, answer: list[int]) -> Any:
        tokens, cache = (
            torch.tensor([prefilled.tokens[-1:] + answer]),
            copy.deepcopy(prefilled.cache),
        )
        return self.reference.model(tokens, past_key_values=cache, output_hidden_states=True)

    def logits(self, prefilled: Prefilled, answer: list[int]) -> torch.Tensor:
        return self.run(prefilled, answer).logits[0, -1]

    def states(self, inputs: Inputs) -> torch.Tensor:
        states = self.reference.model(**inputs, output_hidden_states=True).hidden_states
        return torch.stack(states[1:])[:, 0, -1]


@contextmanager
def changed_outputs(modules: list[Any], change: Change) -> Iterator[None]:
    def hook(index: int, _module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return change(index, output)

    with ExitStack() as hooks:
        for index, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(hook, index)))
        yield


def changed_scores(change: Change) -> Any:
    """The scores are [1, heads, rows, context], and the future is masked already."""

    def attend(module: Any, q: Any, k: Any, v: Any, *_: Any, scaling: float, **_rest: Any) -> Any:
        k, v = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (k, v))
        future = torch.ones(q.shape[2], k.shape[2]).triu(k.shape[2] - q.shape[2] + 1).bool()
        scores = (q @ k.mT * scaling).masked_fill(future, -math.inf)
        return (change(module.layer_idx, scores).softmax(-1) @ v).transpose(1, 2), None

    return mock.patch.object(modeling_llama, "eager_attention_forward", attend)


def steer(x: torch.Tensor, direction: torch.Tensor, strength: Any) -> torch.Tensor:
    return x.norm(dim=-1, keepdim=True) * unit(unit(x) + strength * unit(direction))


def cut_off(scores: torch.Tensor, own: torch.Tensor, beta: float) -> torch.Tensor:
    return scores.masked_fill(own < own.max() + torch.tensor(beta).log(), -math.inf)


def splitmix(seed: Any, count: int) -> np.ndarray:
    x = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def tile_noise(seed: Any, side: int, patch: int) -> torch.Tensor:
    """The server's own draw, which goes patch by patch, with channels last."""
    bits, grid = splitmix(seed, 3 * side * side), side // patch
    radius, angle = ((half + 0.5) / 2**32 for half in divmod(bits, np.uint64(2**32)))
    normal = torch.tensor(np.sqrt(-2 * np.log(radius)) * np.cos(math.tau * angle)).float()
    return normal.view(grid, grid, patch, patch, 3).permute(4, 0, 2, 1, 3).reshape(3, side, side)


def vcd(
    asked: Asked, seed: int, alpha: float = 1, beta: float = 0.1, noise_step: int = 500
) -> Scorer:
    betas = torch.linspace(-6, 6, 1000).sigmoid() * (5e-3 - 1e-5) + 1e-5
    kept, pixels = (1 - betas).cumprod(0)[noise_step], asked.inputs["pixel_values"]
    patch = asked.reference.model.config.vision_config.patch_size
    noise = [tile_noise(key, pixels.shape[-1], patch) for key in splitmix(seed, pixels.shape[1])]
    noised = kept.sqrt() * pixels + (1 - kept).sqrt() * torch.stack(noise)
    caches = asked.prefill(), asked.prefill(pixel_values=noised)

    def score(answer: list[int]) -> torch.Tensor:
        clean, noisy = (asked.logits(cache, answer) for cache in caches)
        return cut_off((1 + alpha) * clean - alpha * noisy, clean, beta)

    return score


def pai(
    asked: Asked, layers: list[int], alpha: float = 0.2, gamma: float = 1.1, beta: float = 0.1
) -> Scorer:
    seeing, blind = asked.prefill(), asked.reference.prefill(asked.without_image)

    def boost(layer: int, scores: torch.Tensor) -> torch.Tensor:
        if layers[0] <= layer <= layers[1]:
            scores[..., seeing.image_positions] += alpha * scores[..., seeing.image_positions].abs()
        return scores

    def score(answer: list[int]) -> torch.Tensor:
        with changed_scores(boost):
            c = asked.logits(seeing, answer).log_softmax(-1)
        u = asked.logits(blind, answer).log_softmax(-1)
        return cut_off(u + gamma * (c - u), c, beta)

    return score


def vista(asked: Asked, layers: list[int], strength: float = 0.17, mix: float = 0.3) -> Scorer:
    directions = asked.states(asked.inputs) - asked.states(asked.without_image)
    mlps = [layer.mlp for layer in asked.layers]

    def turn(layer: int, m: torch.Tensor) -> torch.Tensor:
        opposition = torch.cosine_similarity(m, -directions[layer], dim=-1).relu()[..., None]
        return steer(m, directions[layer], strength * (1 + opposition))

    with changed_outputs(mlps, turn):
        prefilled = asked.prefill()

    def score(answer: list[int]) -> torch.Tensor:
        outputs: dict[int, torch.Tensor] = {}
        with changed_outputs(mlps, turn), changed_outputs(asked.layers, outputs.setdefault):
            final = asked.logits(prefilled, answer)
        early = [
            asked.reference.model.lm_head(outputs[layer][0, -1])
            for layer in range(layers[0], layers[1] + 1)
        ]
        return (1 - mix) * final + mix * torch.stack(early).mean(0)

    return score


def vti(
    asked: Asked, directions: dict[str, torch.Tensor], image: float = 0.9, text: float = 0.9
) -> Scorer:
    def turned(layers: Any, name: str, strength: float) -> Any:
        mlps = [layer.mlp for layer in layers]
        return changed_outputs(mlps, lambda at, m: steer(m, directions[name][at], 0.1 * strength))

    tower = asked.reference.model.model.vision_model.encoder.layers
    with turned(tower, "image", image), turned(asked.layers, "text", text):
        prefilled = asked.prefill()

    def score(answer: list[int]) -> torch.Tensor:
        with turned(asked.layers, "text", text):
            return asked.logits(prefilled, answer)

    return score


@dataclass
class Found:
    tokens: list[int]
    logprobs: list[float]


def greedy(score: Scorer, count: int) -> Found:
    """It stops at a near tie, past which rounding may rightly lead to another text."""
    found = Found([], [])
    for _ in range(count):
        logprobs, tokens = score(found.tokens).log_softmax(-1).topk(2)
        if logprobs[0] - logprobs[1] < 0.001:
            break
        found.tokens.append(int(tokens[0]))
        found.logprobs.append(float(logprobs[0]))
    return found


@dataclass
class Opera:
    """A search of answers that never end early."""

    asked: Asked
    beams: int = 5
    scale: float = 50
    candidates: int = 5
    penalty: float = 1
    threshold: int = 15

    def judge(self, prefilled: Prefilled, answer: list[int]) -> tuple[int, float]:
        """The top column of an answer that ends in a candidate, and that candidate's penalty."""
        scores: dict[int, torch.Tensor] = {}
        with changed_scores(scores.setdefault):
            self.asked.run(prefilled, answer)
        weights = scores[max(scores)][0].softmax(-1).amax(0)
        weights /= weights.sum(-1, keepdim=True)
        local = self.scale * weights[1:, len(prefilled.tokens) :]
        top = torch.stack([1e-7 * local[j:, j].prod() for j in range(len(answer))]).half().max(0)
        on_image = weights[-1, prefilled.image_positions].sum()
        return int(top.indices), float(-on_image if len(answer) <= 10 else top.values)

    def search(self, count: int) -> tuple[Found, int]:
        """The best answer, and how often the search went back."""
        prefilled, beams, rollbacks = self.asked.prefill(), [Found([], [])], [0] * count
        history: list[tuple[list[Found], list[int], list[tuple[int, int]]]] = []
        while len(history) < count:
            logits = torch.stack([self.asked.logits(prefilled, beam.tokens) for beam in beams])
            scores, tops = torch.full_like(logits, -math.inf), []
            for index, beam in enumerate(beams):
                columns = []
                for token in logits[index].topk(self.candidates).indices.tolist():
                    column, penalty = self.judge(prefilled, [*beam.tokens, token])
                    scores[index, token] = logits[index, token] - self.penalty * penalty
                    columns.append(column)
                tops.append(mode(columns))
            history.append((beams, tops, []))

            top = mode(tops)
            times = [
                sum(past[index : index + 1] == [top] for _, past, _ in history)
                for index in range(len(beams))
            ]
            if (
                top >= 10
                and min(times) > self.threshold
                and (spots := [at for at in (top + 1, top) if rollbacks[at] < self.candidates])
            ):
                rollbacks[spots[0]] += 1
                del history[spots[0] + 1 :]
                beams, _, tried = history[-1]
                scores = torch.stack([self.asked.logits(prefilled, beam.tokens) for beam in beams])
                for pair in tried:
                    scores[pair] = -math.inf

            logprobs = scores.log_softmax(-1)
            totals = logprobs + torch.tensor([[sum(beam.logprobs)] for beam in beams])
            best = totals.flatten().topk(min(self.beams, int(totals.isfinite().sum()))).indices
            chosen = [divmod(index, logits.shape[1]) for index in best.tolist()]
            history[-1][2].extend(chosen)
            beams = [
                Found([*beams[at].tokens, token], [*beams[at].logprobs, float(logprobs[at, token])])
                for at, token in chosen
            ]
        return beams[0], sum(rollbacks)


def mode(values: list[int]) -> int:
    return int(torch.tensor(values).mode().values)
