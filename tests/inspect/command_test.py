import json
import os
import pty
import re
import signal
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.inspect.workspace import LAYERS, TROUPE, Workspace


def test_prints_a_report_as_text_and_as_json(space: Workspace) -> None:
    text = space.troupe("trace", "data.json").stdout
    assert f"{LAYERS} gradients are synchronised once a step." in text
    assert "FLOP/s" in text
    assert "w39" not in text.partition("Gradients")[2]
    assert "w39" in space.troupe("trace", "data.json", "--top=0").stdout.partition("Gradients")[2]

    report = json.loads(space.troupe("trace", "data.json", "--json").stdout)
    assert (report["first_step"], report["last_step"], len(report["ranks"])) == (2, 6, 2)
    assert {gradient["name"] for gradient in report["gradients"]} == {
        f"w{index}" for index in range(LAYERS)
    }
    one = json.loads(space.troupe("trace", "data.json", "--json", "--actor", "layer7").stdout)
    assert ["layer7" in actor["ops"] for actor in one["actors"]] == [True, True]


def test_compares_two_runs(space: Workspace) -> None:
    assert re.search(
        r"B's step is \d+% (longer|shorter)",
        space.troupe("trace", "data.json", "pipeline.json").stdout,
    )
    both = json.loads(space.troupe("trace", "data.json", "pipeline.json", "--json").stdout)
    assert (both["before"]["stages"], both["after"]["stages"]) == (1, 2)
    bubble = both["changes"]["step_ms"][4]
    assert (bubble["name"], bubble["before"]) == ("bubble", 0)
    assert bubble["after"] > 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["trace", "cut.json"], "cut.json: the trace is truncated"),
        (["trace", "data.json", "job.txtpb"], "job.txtpb: this is not a trace"),
        (["trace", "data.json", "--html=data.json"], "would overwrite the trace"),
        (["trace", "data.json", "--actor=layre7"], "did you mean 'layer7'"),
        (["run", "job.txtpb", "--trace_ops"], "--trace_ops needs --trace"),
        (["run", "job.txtpb", "--tensorboard=text.txt"], "cannot make the folder text.txt"),
        (["run", "job.txtpb", "--crash_dir=text.txt"], "--crash_dir: text.txt"),
    ],
)
def test_refuses(space: Workspace, arguments: list[str], reason: str) -> None:
    (space.folder / "cut.json").write_bytes((space.folder / "data.json").read_bytes()[:50_000])
    assert reason in space.troupe(*arguments, status=2).stderr


def on_a_terminal(space: Workspace, command: list[str], interrupt_at: str) -> str:
    """What a long run prints until `interrupt_at` appears, and while it stops."""
    screen, terminal = pty.openpty()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(space.folder),
        "TERM": "xterm",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_memory": "^patcher",  # Its hooks overwrite AddressSanitizer's.
        "OMPI_MCA_pml": "ob1",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    flags = ["job.txtpb", "--device=cpu", "--threads=1", "--steps=500000"]
    with subprocess.Popen(
        [*command, TROUPE, "run", *flags],
        cwd=space.folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
    ) as process:
        os.close(terminal)
        text = ""
        try:
            while interrupt_at not in text:
                text += os.read(screen, 4096).decode()
            process.send_signal(signal.SIGUSR1)
            while chunk := os.read(screen, 4096):
                text += chunk.decode()
        except OSError:  # The run has closed the terminal.
            pass
    os.close(screen)
    return text


def test_draws_a_bar_on_a_terminal(space: Workspace) -> None:
    text = on_a_terminal(space, [], interrupt_at="\x1b[K[")
    assert re.search(
        r"\[[#.]+\] step +\d+/500000  loss \d\.\d+  [\d.]+ samples/s  [\d:]+ left", text
    )
    assert "\r\x1b[Ktroupe: note: stopped" in text


def test_prints_plain_lines_under_mpirun(space: Workspace) -> None:
    text = on_a_terminal(space, ["mpirun", "-n", "1"], interrupt_at=" left")
    assert re.search(r"\nstep +\d+/500000  loss .* samples/s  [\d:]+ left", text)
    assert "\x1b" not in text


def masked_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The numbers and values of a small protobuf, in which each varint is one byte."""
    while message:
        number, kind = divmod(message[0], 8)
        start, size = {0: (1, 1), 1: (1, 8), 2: (2, message[1]), 5: (1, 4)}[kind]
        yield number, message[start : start + size]
        message = message[start + size :]


def events(path: Path) -> Iterator[dict[int, bytes]]:
    data = path.read_bytes()
    while data:
        size, check = struct.unpack_from("<QI", data)
        event = data[12 : 12 + size]
        assert check == masked_crc32c(data[:8])
        assert struct.unpack_from("<I", data, 12 + size)[0] == masked_crc32c(event)
        yield dict(fields(event))
        data = data[16 + size :]


def test_writes_event_files_across_a_resume(space: Workspace) -> None:
    flags = ["--tensorboard=board/run", "--checkpoint_dir=saved", "--metrics=metrics.jsonl"]
    space.run("--steps=3", *flags)
    space.run("--steps=5", *flags)
    starts, scalars = [], {}
    for path in sorted((space.folder / "board/run").glob("events.out.tfevents.*")):
        version, session, *summaries = events(path)
        assert (version[3], session[7]) == (b"brain.Event:2", b"\x08\x01")
        starts.append(session[2][0])
        for event in summaries:
            for value in (dict(fields(entry)) for _, entry in fields(event[5])):
                scalars[value[1].decode(), event[2][0]] = struct.unpack("<f", value[2])[0]
    assert starts == [1, 4]
    tags = {
        "loss": "train/loss",
        "grad_norm": "train/grad_norm",
        "evaluation_loss": "evaluation/loss",
    }
    lines = map(json.loads, (space.folder / "metrics.jsonl").read_text().splitlines())
    wanted = {(tags[key], line["step"]): line[key] for line in lines for key in tags.keys() & line}
    assert len(wanted) == 2 * 5 + 2
    assert {key: scalars[key] for key in wanted} == pytest.approx(wanted)
