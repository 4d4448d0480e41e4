"""Times pti-server beside its peers on this CPU, and prints the manual's table.

All sides stay loaded and take turns, since a shared machine's speed drifts within minutes.
"""

import argparse
import contextlib
import dataclasses
import os
import sys
from pathlib import Path

from PIL import Image

import machine
import servers
import table
from work import CLIENTS, Side, Work

# The model cuts a photo of this size into 13 tiles.
PHOTO_SIZE = (640, 480)
PHOTOS_IN_A_ROUND = CLIENTS + 4
CALIBRATION_PHOTOS = 2


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("photos", type=Path, help=f"a folder with {PHOTOS_IN_A_ROUND} JPEGs of 640 x 480 a round")
    add("--pti", type=Path, default=Path("target/release/pti"))
    add("--kernels", default="auto", help="forces one of our paths")
    add("--pytorch", action="store_true", help="needs torch, torchvision and transformers")
    add("--openvino", action="store_true", help="needs those, and openvino and nncf")
    add("--llama", type=Path, nargs=2, metavar=("SERVER", "GGUFS"), help="files in f16 and q8_0")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser.parse_args()


def find_photos(folder: Path, count: int) -> list[Path]:
    photos = [path for path in sorted(folder.glob("*.jpg")) if Image.open(path).size == PHOTO_SIZE]
    if len(photos) < count:
        raise SystemExit(f"{folder} has {len(photos)} photos of 640 x 480, and this needs {count}")
    return photos[:count]


def start(args: argparse.Namespace, samples: list[Path], stack: contextlib.ExitStack) -> list[Side]:
    served = [servers.ours(args.pti, own, args.kernels, args.threads) for own in ["bf16", "int8"]]
    if args.llama:
        binary, files = args.llama
        served += [servers.llama(binary, files, own, args.threads) for own in ["f16", "q8_0"]]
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
    photos = find_photos(args.photos, CALIBRATION_PHOTOS + args.rounds * PHOTOS_IN_A_ROUND)
    results: table.Results = {}
    limits = []
    with contextlib.ExitStack() as stack:
        # Only the table belongs on standard output, and some peers print as they load.
        with contextlib.redirect_stdout(sys.stderr):
            sides = start(args, photos[:CALIBRATION_PHOTOS], stack)
        unseen = {side.name: iter(photos[CALIBRATION_PHOTOS:]) for side in sides}
        turns = [
            (side, side.trials[work]) for work in Work for side in sides if work in side.trials
        ]
        for _ in range(args.rounds):
            limits.append(machine.measure(args.threads))
            for side, trial in turns:
                for work, figure in trial(unseen[side.name]).items():
                    results.setdefault((work, side.name), []).append(figure)
                    print(f"{side.name}: {work.value}: {figure:.3g}", file=sys.stderr)
    highest = machine.Limits(*map(max, zip(*map(dataclasses.astuple, limits), strict=True)))
    table.show(sides, results, highest)


if __name__ == "__main__":
    main()
