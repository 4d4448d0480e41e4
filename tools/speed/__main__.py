"""Times pti-server beside its peers on this CPU, and prints the manual's table.

All sides stay loaded and take turns, since a shared machine's speed drifts within minutes.
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import sys
from pathlib import Path

from PIL import Image

import machine
import servers
import table
from work import CLIENTS, SHORT_PROMPTS, Side, Work

# The model cuts a photo of this size into 13 tiles.
PHOTO_SIZE = (640, 480)
EARLIER_PHOTOS = 40
CALIBRATION_PHOTOS = 2
PHOTOS_IN_A_TRIAL = {
    Work.FIRST_TOKEN: 1,
    Work.SHORT_DECODE: SHORT_PROMPTS,
    Work.TILE: 1,
    Work.TOTAL: CLIENTS,
    Work.PAUSE: 2,
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, help="a folder with 40 JPEGs of 640 x 480, and 15 more a round")
    add("--pti", type=Path, default=Path("target/release/pti"))
    add("--dtype", nargs="+", default=["int8"])
    add("--kernels", default="auto", help="forces one of our paths")
    add("--pytorch", action="store_true", help="needs torch, torchvision and transformers")
    add("--openvino", action="store_true", help="needs those, and openvino and nncf")
    files = "the folder has a model and an mmproj in q8_0 for 13 tiles, and in q4_0 for one"
    add("--llama", type=Path, nargs=2, metavar=("SERVER", "GGUFS"), help=files)
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def find_photos(folder: Path, count: int) -> list[Path]:
    photos = [path for path in sorted(folder.glob("*.jpg")) if Image.open(path).size == PHOTO_SIZE]
    if len(photos) < count:
        raise SystemExit(f"{folder} has {len(photos)} photos of 640 x 480, and this needs {count}")
    return photos[:count]


def start(args: argparse.Namespace, earlier: list[Path], stack: contextlib.ExitStack) -> list[Side]:
    samples = earlier[:CALIBRATION_PHOTOS]
    command = [str(args.pti), "serve", "--kernels", args.kernels, "--threads", str(args.threads)]
    ours = itertools.product(args.dtype, [earlier, None])
    served = [servers.ours(command, dtype, photos) for dtype, photos in ours]
    if args.llama:
        binary, files = args.llama
        served += [servers.llama(binary, files, dtype, args.threads) for dtype in ["q8_0", "q4_0"]]
    sides = [stack.enter_context(server) for server in served]
    if args.pytorch or args.openvino:
        import libraries
    if args.pytorch:
        sides.append(libraries.pytorch(samples[0], machine.has_bf16(), args.threads))
    if args.openvino:
        sides += libraries.openvino(samples, args.threads)
    return sides


def main() -> None:
    args = arguments()
    count = EARLIER_PHOTOS + args.rounds * sum(PHOTOS_IN_A_TRIAL.values())
    photos = iter(find_photos(args.photos, count))
    results: table.Results = {}
    limits = []
    with contextlib.ExitStack() as stack:
        # Only the table belongs on standard output, and some peers print as they load.
        with contextlib.redirect_stdout(sys.stderr):
            sides = start(args, list(itertools.islice(photos, EARLIER_PHOTOS)), stack)
        for _ in range(args.rounds):
            limits.append(machine.measure(args.threads))
            for turn, needed in PHOTOS_IN_A_TRIAL.items():
                # All sides get the same photos, since the gain from drafts depends on the caption.
                chosen = list(itertools.islice(photos, needed))
                for side in [side for side in sides if turn in side.trials]:
                    for work, figure in side.trials[turn](iter(chosen)).items():
                        results.setdefault((work, side.name), []).append(figure)
                        print(f"{side.name}: {work.value}: {figure:.3g}", file=sys.stderr)
    highest = machine.Limits(*map(max, zip(*map(dataclasses.astuple, limits), strict=True)))
    table.show(sides, results, highest)


if __name__ == "__main__":
    main()
