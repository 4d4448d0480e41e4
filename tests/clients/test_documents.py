"""The tools that send us documents, and those that read our sidecars."""

import json
import shutil
import subprocess

import datasets
from docling.backend.pypdfium2_backend import PyPdfiumDocumentBackend
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.models.inference_engines.vlm.base import VlmEngineType
from docling.pipeline.vlm_pipeline import VlmPipeline
from PIL import Image, ImageDraw, ImageFont

from servers import FIXTURES, ROOT, find_program, serve

TITLE = "Harbour Report"
LINE = "The ferry leaves at noon, and takes two hours to reach the island."


def test_docling_turns_a_pdf_into_markdown(tmp_path):
    page = Image.new("RGB", (1240, 1754), "white")
    ImageDraw.Draw(page).text((120, 120), TITLE, "black", ImageFont.load_default(48))
    ImageDraw.Draw(page).text((120, 240), LINE, "black", ImageFont.load_default(26))
    page.save(tmp_path / "report.pdf", resolution=150)
    with serve("", model="ibm-granite/granite-docling-258M") as server:
        engine = ApiVlmEngineOptions(
            engine_type=VlmEngineType.API,
            url=f"{server.origin}/v1/chat/completions",
            params={"model": "default", "skip_special_tokens": False, "max_tokens": 300},
            timeout=900,
        )
        options = VlmPipelineOptions(
            vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
            enable_remote_services=True,
        )
        pdf = PdfFormatOption(
            pipeline_cls=VlmPipeline, pipeline_options=options, backend=PyPdfiumDocumentBackend
        )
        converted = DocumentConverter(format_options={InputFormat.PDF: pdf}).convert(
            tmp_path / "report.pdf"
        )
    markdown = converted.document.export_to_markdown()
    assert f"# {TITLE}" in markdown
    assert LINE in markdown


def test_exiftool_and_datasets_read_the_sidecars(tmp_path):
    (tmp_path / "set/train").mkdir(parents=True)
    shutil.copy(FIXTURES / "pictures/wide.png", tmp_path / "set/train")
    caption = 'A <red> "café" & a dog/cat 🐕'
    objects = [{"text": name, "supported": name != "cat"} for name in ["café", "dog", "cat"]]
    row = {"file": "set/train/wide.png", "caption": caption, "objects": objects}
    row |= {"removed": [], "error": None}
    (tmp_path / "out.jsonl").write_text(json.dumps(row))
    command = [ROOT / "target/release/pti", "caption", "set", "--model", FIXTURES / "tiny"]
    subprocess.run(
        [*command, "--sidecar=xmp,metadata", "--out=out.jsonl"], cwd=tmp_path, check=True
    )

    read = [find_program("exiftool"), "-json", tmp_path / "set/train/wide.png.xmp"]
    [tags] = json.loads(subprocess.check_output(read))
    assert (tags["Description"], tags["Subject"]) == (caption, ["café", "dog"])
    folder = datasets.load_dataset(
        "imagefolder", data_dir=tmp_path / "set", cache_dir=tmp_path / "cache", split="train"
    )
    assert (folder[0]["text"], folder[0]["image"].size) == (caption, (50, 37))
