"""Trains the examples for a few steps at small sizes, on one rank and on two."""

import json
import os
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

# Bazel starts a test at the root of its data.
TROUPE = Path("launcher/troupe").absolute()
EXAMPLES = Path("examples").absolute()


def print_job(folder: Path, program: str, *arguments: str) -> Path:
    command = [str(EXAMPLES / program), *arguments]
    job = folder / "job.txtpb"
    job.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return job


def train(job: Path, folder: Path, *flags: str) -> list[float]:
    """Gives the loss of each step, then that of the evaluation."""
    metrics = folder / "metrics.jsonl"
    settings = ["--device=cpu", "--threads=1", f"--data_dir={folder}", f"--metrics={metrics}"]
    subprocess.run([str(TROUPE), "run", str(job), *settings, *flags], check=True)
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    return [record.get("loss", record.get("evaluation_loss")) for record in records]


def noisy_pixels(count: int, label: int, draws: random.Random) -> bytes:
    """Dark for class 0, and light for class 1."""
    return bytes(128 * label + draws.randrange(128) for _ in range(count))


def grey_png(side: int, pixels: bytes) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + pixels[start : start + side] for start in range(0, len(pixels), side))
    header = struct.pack(">II5B", side, side, 8, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def idx(shape: list[int], values: bytes) -> bytes:
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape) + values


@pytest.mark.parametrize("example", ["mlp", "convolutional"])
def test_a_classifier_learns_alike_on_two_ranks(tmp_path: Path, example: str) -> None:
    draws = random.Random(1)
    for part, count in (("train", 128), ("t10k", 10)):
        labels = bytes(row % 2 for row in range(count))
        pixels = b"".join(noisy_pixels(28 * 28, label, draws) for label in labels)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(idx([count, 28, 28], pixels))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(idx([count], labels))
    job = EXAMPLES / f"{example}.txtpb"
    losses = train(job, tmp_path, "--steps=4")
    assert losses[3] < losses[0]
    assert train(job, tmp_path, "--steps=4", "--ranks=2") == pytest.approx(losses, rel=1e-3)


def test_resnet50_learns_alike_on_two_ranks(tmp_path: Path) -> None:
    draws = random.Random(1)
    for part, count in (("train", 8), ("val", 3)):
        for image in range(count):
            path = tmp_path / part / f"class{image % 2}" / f"{image}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            side = 40 + image
            path.write_bytes(grey_png(side, noisy_pixels(side * side, image % 2, draws)))
    sizes = ["--classes=2", "--size=32", "--width=4", "--batch=8", "--steps=4"]
    job = print_job(tmp_path, "resnet50", *sizes)
    losses = train(job, tmp_path)
    assert losses[3] < losses[0]
    assert train(job, tmp_path, "--ranks=2") == pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize(
    "layout", [["--micro_batches=2"], ["--layout=tensor=2"], ["--layout=pipeline=2"]]
)
def test_llama_learns_alike_on_two_ranks(tmp_path: Path, layout: list[str]) -> None:
    name = 'a "quoted" é.txt'
    (tmp_path / name).write_text("To be, or not to be. " * 50)
    sizes = ["--layers=2", "--width=32", "--hidden=48", "--context=16", "--batch=4", "--steps=6"]
    job = print_job(tmp_path, "llama", f"--file={name}", *sizes)
    losses = train(job, tmp_path)
    assert losses[-1] < losses[0]
    assert train(job, tmp_path, "--ranks=2", *layout) == pytest.approx(losses, rel=1e-4)


def test_llama_refuses_sizes_that_do_not_fit_together() -> None:
    result = subprocess.run([EXAMPLES / "llama", "--groups=3"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert "blocks.0.attention: attention:" in result.stderr


def test_a_captured_llama_generates(tmp_path: Path) -> None:
    (tmp_path / "input.txt").write_text("abcd" * 200)
    sizes = ["--layers=1", "--width=16", "--hidden=16", "--context=8", "--steps=60", "--lr=0.02"]
    job = print_job(tmp_path, "llama", *sizes)
    train(job, tmp_path, f"--save={tmp_path}/weights")
    flags = [f"--load={tmp_path}/weights", "--prompt=ab", "--tokens=6", "--temperature=0"]
    text = subprocess.check_output([TROUPE, "generate", job, "--device=cpu", *flags], text=True)
    assert "abcdabcd" in text


def test_gpt_learns_alike_under_mpirun(tmp_path: Path) -> None:
    (tmp_path / "text").write_text("To be, or not to be. " * 50)
    variables = os.environ | {
        "HOME": str(tmp_path),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^tcp",
        "OMPI_MCA_memory": "^patcher",
        "ASAN_OPTIONS": "detect_leaks=0",  # Open MPI is not built with the sanitizers.
    }

    def losses(*launcher: str) -> list[float]:
        command = [*launcher, str(EXAMPLES / "gpt"), str(tmp_path / "text"), "3"]
        lines = subprocess.check_output(command, env=variables, text=True).splitlines()
        return [float(line.split()[-1]) for line in lines]

    alone = losses()
    assert alone[1] < alone[0]
    assert losses("mpirun", "-n", "2", "--oversubscribe") == pytest.approx(alone, rel=1e-4)


if __name__ == "__main__":
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    scratch = f"--basetemp={os.environ['TEST_TMPDIR']}/pytest"
    sys.exit(pytest.main([__file__, report, scratch, "-p", "no:cacheprovider"]))
