"""What this machine can do at most, and so the best figure that any program could have."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from work import Work

# Counted from the model's shapes, with a multiplication and an addition as two operations.
TILE_OPERATIONS = 215e9
PROMPT_OPERATIONS = 3.4e12
# The weights that a decode step reads, and the cache of that prompt, which is always in bf16.
STEP_WEIGHTS = 362e6
STEP_CACHE_BYTES = 39e6


@dataclass(frozen=True)
class Limits:
    float_operations: float
    byte_operations: float
    bytes_read: float

    def best(self, work: Work, is_int8: bool) -> float | None:
        operations = self.byte_operations if is_int8 else self.float_operations
        weights = STEP_WEIGHTS * (1 if is_int8 else 2)
        return {
            Work.FIRST_TOKEN: PROMPT_OPERATIONS / operations,
            Work.TILE: TILE_OPERATIONS / operations,
            Work.DECODE: self.bytes_read / (weights + STEP_CACHE_BYTES),
            Work.SHORT_DECODE: self.bytes_read / weights,
        }.get(work)

    def __str__(self) -> str:
        return (
            f"{self.float_operations / 1e9:.0f} GFLOP/s in floats, "
            f"{self.byte_operations / 1e9:.0f} GOP/s in int8, "
            f"and {self.bytes_read / 1e9:.0f} GB/s read"
        )


def measure(threads: int) -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("limits.c")
        program = Path(folder, "limits")
        flags = ["-O2", "-march=native", "-fopenmp"]
        subprocess.run(["cc", *flags, str(source), "-o", str(program)], check=True)
        printed = subprocess.check_output(
            program, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
        )
    return Limits(*map(float, printed.split()))


def has_bf16() -> bool:
    flags = Path("/proc/cpuinfo").read_text().split()
    return "avx512_bf16" in flags or "bf16" in flags
