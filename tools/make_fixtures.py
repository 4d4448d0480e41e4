"""Write tests/fixtures: tiny random checkpoints, and what PyTorch, NumPy and pycocotools expect.

usage: python tools/make_fixtures.py

Two things there are never remade. `formats` holds one file of each stored format as it was
released. `families/qwen-vl.json` holds the answers of that model's own published code.
"""

from fixtures import (
    authors,
    decoding,
    deepseek,
    extraction,
    fitting,
    llava,
    quantized,
    qwen2_vl,
    qwen3_5,
    qwen_vl,
    smolvlm,
    smolvlm2,
)
from fixtures.common import make_pictures, seeded

if __name__ == "__main__":
    make_pictures()
    tiny = smolvlm.make()
    extraction.make_extraction(tiny)
    fitting.make(tiny)
    extraction.make_masks(seeded("masks"))
    extraction.make_aggregates(seeded("aggregates"))
    for module in (authors, decoding, deepseek, llava, qwen_vl, qwen2_vl, qwen3_5, smolvlm2):
        module.make()
    quantized.make()
