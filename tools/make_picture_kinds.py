"""Write tests/fixtures/kinds: a small picture in each form that its format allows.

usage: python tools/make_picture_kinds.py

ImageMagick and libtiff's tiffcp write the files.
ImageMagick says which colour it shows in each quarter.
The HEIC files, which only the binary can read, are from libheif by way of pillow-heif.
"""

import itertools
import json
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pillow_heif
from PIL import Image, ImageCms

OUT = Path(__file__).resolve().parents[1] / "tests/fixtures/kinds"
QUARTERS = "-size 16x16 ( xc:{} xc:{} +append ) ( xc:{} xc:{} +append ) -append +repage -strip"
COLOUR = QUARTERS.format("#c81e28", "#14b43c", "#283cdc", "#e6dc50")
GREY = QUARTERS.format("#000", "#555", "#aaa", "#fff") + " -colorspace Gray"
TWO_TONE = QUARTERS.format("#000", "#fff", "#fff", "#fff") + " -type Bilevel"
CLEAR = QUARTERS.format("#c81e2800", "#14b43c80", "#283cdc", "#e6dc50")
KEYED = QUARTERS.format("#c81e2800", "#14b43c", "#283cdc", "#e6dc50")
GREY_CLEAR = QUARTERS.format("#0000", "#5558", "#aaa", "#222") + " -colorspace Gray"


def png(source: str, colour_type: int, depth: int) -> str:
    return f"{source} -depth {depth} -define png:color-type={colour_type} -define png:bit-depth={depth}"


KINDS = {
    "baseline.jpg": f"{COLOUR} -sampling-factor 4:4:4",
    "subsampled.jpg": f"{COLOUR} -sampling-factor 4:2:0",
    "progressive.jpg": f"{COLOUR} -interlace JPEG",
    "grey.jpg": GREY,
    "cmyk.jpg": f"{COLOUR} -colorspace CMYK",
    "grey-1.png": png(TWO_TONE, 0, 1),
    **{f"grey-{depth}.png": png(GREY, 0, depth) for depth in (2, 4, 8, 16)},
    **{f"rgb-{depth}.png": png(COLOUR, 2, depth) for depth in (8, 16)},
    **{f"palette-{depth}.png": png(COLOUR, 3, depth) for depth in (2, 4, 8)},
    **{f"grey-alpha-{depth}.png": png(GREY_CLEAR, 4, depth) for depth in (8, 16)},
    **{f"rgba-{depth}.png": png(CLEAR, 6, depth) for depth in (8, 16)},
    "keyed.png": png(KEYED, 2, 8),
    "interlaced.png": f"{COLOUR} -interlace PNG",
    "lossy.webp": COLOUR,
    "lossless-alpha.webp": f"{CLEAR} -define webp:lossless=true",
    "lossy-alpha.webp": CLEAR,
    "two-frames.webp": f"{COLOUR} ( +clone -negate ) -define webp:lossless=true",
    "two-frames.gif": f"{COLOUR} ( +clone -negate )",
    "keyed.gif": KEYED,
    "interlaced.gif": f"{COLOUR} -interlace GIF",
    "rgb.bmp": f"{COLOUR} -type TrueColor",
    "alpha.bmp": f"{CLEAR} -type TrueColorAlpha",
    "palette.bmp": f"{COLOUR} -type Palette",
    "two-tone.bmp": TWO_TONE,
    "rgb565.bmp": f"{COLOUR} -type TrueColor -define bmp:subtype=RGB565",
    **{
        f"{method}.tiff": f"{COLOUR} -type TrueColor -depth 8 -compress {method}"
        for method in ("lzw", "zip", "rle", "jpeg")
    },
    "rgb-16.tiff": f"{COLOUR} -type TrueColor -depth 16 -compress zip",
    "planar.tiff": f"{COLOUR} -type TrueColor -depth 8 -interlace Plane -compress zip",
    "float.tiff": f"{COLOUR} -type TrueColor -depth 32 -compress zip"
    " -define quantum:format=floating-point",
    "alpha.tiff": f"{CLEAR} -type TrueColorAlpha -depth 8 -compress zip",
    "cmyk.tiff": f"{COLOUR} -colorspace CMYK -depth 8 -compress zip",
    **{f"grey-{depth}.tiff": f"{GREY} -depth {depth} -compress zip" for depth in (4, 8, 16)},
    "grey-alpha.tiff": f"{GREY_CLEAR} -depth 8 -compress zip",
    "fax.tiff": f"{TWO_TONE} -compress Group4",
    "palette.tiff": f"{COLOUR} -type Palette -depth 8 -compress zip",
    "turned.tiff": f"{COLOUR} -type TrueColor -depth 8 -compress zip -orient RightTop",
    "fax-3.tiff": f"{TWO_TONE} -compress Fax",
    "two-pages.tiff": f"{COLOUR} -type TrueColor ( {GREY} ) -depth 8 -compress zip",
}

# Each is zip.tiff, copied with these flags.
TIFF_COPIES = {
    "big.tiff": "-8",
    "big-endian.tiff": "-8 -B",
    "ycbcr.tiff": "-c jpeg:100 -r 16",
    "tiled-planar.tiff": "-c none -p separate -t -w 48 -l 48",
}


def convert(*args: str | Path) -> bytes:
    return subprocess.run(["convert", *args], check=True, stdout=subprocess.PIPE).stdout


def with_orientation(jpeg: bytes, orientation: int) -> bytes:
    entry = b"\x01\x12\0\x03\0\0\0\x01\0" + bytes([orientation, 0, 0])
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01" + entry + bytes(4)
    return jpeg[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + jpeg[2:]


def with_prefixed_exif(webp: bytes, jpeg: bytes) -> bytes:
    """Copy a JPEG's first segment into a WebP, prefix and all, as some programs do."""
    exif = jpeg[6 : 4 + int.from_bytes(jpeg[4:6])]
    has_exif_and_sides = bytes([8, 0, 0, 0]) + 2 * (31).to_bytes(3, "little")
    chunks = chunk(b"VP8X", has_exif_and_sides) + webp[12:] + chunk(b"EXIF", exif)
    return chunk(b"RIFF", b"WEBP" + chunks)


def chunk(name: bytes, contents: bytes) -> bytes:
    return name + len(contents).to_bytes(4, "little") + contents


def ink_profile() -> bytes:
    """A profile for a made-up press, whose inks are duller than CMYK's plain formula has them."""
    lab_changes = [(-35, -25, -35), (-40, 50, -5), (-8, -5, 60), (-70, 0, 0)]
    table = b""
    for inks in itertools.product([0, 1], repeat=4):
        changes = [change for ink, change in zip(inks, lab_changes, strict=True) if ink]
        light, green_red, blue_yellow = map(sum, zip((100, 0, 0), *changes, strict=True))
        table += bytes([max(light, 5) * 255 // 100, green_red + 128, blue_yellow + 128])
    identity = struct.pack(">9i", *(65536 * (index % 4 == 0) for index in range(9)))
    ramp = bytes(range(256))
    tag = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + table + 3 * ramp
    start = 128 + 4 + 12
    header = struct.pack(">I4xI12s12x4s", start + len(tag), 0x02100000, b"prtrCMYKLab ", b"acsp")
    daylight = struct.pack(">3i", 63190, 65536, 54061)
    header = (header.ljust(68, b"\0") + daylight).ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", start, len(tag)) + tag


def write_printed(folder: Path) -> dict[str, list[list[int]]]:
    """CMYK files with a profile, and their colours by way of Little CMS."""
    inks, screen = folder / "inks.icc", folder / "srgb.icc"
    inks.write_bytes(ink_profile())
    screen.write_bytes(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    names = {"printed.jpg": "cmyk.jpg", "printed.tiff": "cmyk.tiff"}
    for name, plain in names.items():
        convert(OUT / plain, "-profile", inks, OUT / name)
    return {name: quarters(OUT / name, "-profile", screen) for name in names}


def write_heic(folder: Path) -> None:
    """Each has a PNG file beside it, with what libheif shows."""
    pillow_heif.register_heif_opener()
    for name, source in {"turned": "orientation-6.jpg", "clear": "rgba-8.png"}.items():
        picture = Image.open(OUT / source)
        picture.save(folder / f"{name}.heic", quality=90, chroma=444, exif=picture.getexif())
        Image.open(folder / f"{name}.heic").save(folder / f"{name}-heic.png", exif=b"")


def quarters(path: Path, *first: str | Path) -> list[list[int]]:
    as_shown = "-auto-orient -colorspace sRGB -background white -alpha remove -depth 8 rgb:-"
    pixels = convert(f"{path}[0]", *first, *as_shown.split())
    return [list(pixels[3 * (32 * y + x) :][:3]) for y in (8, 24) for x in (8, 24)]


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    for name, recipe in KINDS.items():
        convert(*recipe.split(), OUT / name)
    for name, flags in TIFF_COPIES.items():
        subprocess.run(["tiffcp", *flags.split(), OUT / "zip.tiff", OUT / name], check=True)
    for orientation in range(2, 9):
        turned = with_orientation((OUT / "baseline.jpg").read_bytes(), orientation)
        (OUT / f"orientation-{orientation}.jpg").write_bytes(turned)
    shown = {path.name: quarters(path) for path in sorted(OUT.iterdir())}
    # ImageMagick does not turn this one, so it is to look as the JPEG with the same EXIF does.
    webp, jpeg = ((OUT / name).read_bytes() for name in ("lossy.webp", "orientation-6.jpg"))
    (OUT / "prefixed-exif.webp").write_bytes(with_prefixed_exif(webp, jpeg))
    shown["prefixed-exif.webp"] = shown["orientation-6.jpg"]
    with tempfile.TemporaryDirectory() as folder:
        shown |= write_printed(Path(folder))
    write_heic(OUT.with_name("pictures"))
    OUT.with_suffix(".json").write_text(json.dumps(shown) + "\n")
