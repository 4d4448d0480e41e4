"""What every side is asked to do, and what it reports."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
QUESTION = "Please help me describe the image in detail."
CLIENTS = 8
TOKENS = 128
SHORT_PROMPTS = 3

# Each photo is new to the side that gets it, so that neither a cache nor its own caption helps.
Photos = Iterator[Path]


class Work(enum.Enum):
    FIRST_TOKEN = "First token, 13 tiles, seconds"
    DECODE = "Decode after that prompt, tokens/s"
    SHORT_DECODE = "Decode after one tile, tokens/s"
    TILE = "One tile of the tower, seconds"
    TOTAL = f"{CLIENTS} clients, one tile each, total tokens/s"
    PAUSE = "A stream's longest pause while a photo arrives, seconds"

    @property
    def is_rate(self) -> bool:
        return self in (Work.DECODE, Work.SHORT_DECODE, Work.TOTAL)


Figures = dict[Work, float]


@dataclass(frozen=True)
class Side:
    program: str
    dtype: str
    # Each by the first figure that it gives. Trials of the same work run one after another.
    trials: dict[Work, Callable[[Photos], Figures]]

    @property
    def name(self) -> str:
        return f"{self.program}, {self.dtype}"
