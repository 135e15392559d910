"""A folder with a job, in which tests run troupe."""

import subprocess
from pathlib import Path

TROUPE = Path("launcher/troupe").absolute()
# It would run, if the page ever took a name for markup.
HOSTILE = "</script><img src=x onerror=document.title=1>"
LAYERS = 40


def write_job(folder: Path) -> None:
    """A chain of small layers, which has many ops and quick steps."""
    (folder / "text.txt").write_text("abcdefg" * 200)
    tokens = 'dtype: I32 shape: [8, 4] file: "text.txt" tokens { format: CHARACTERS'
    lines = [
        f'input {{ name: "ids" {tokens} }} }}',
        f'input {{ name: "labels" {tokens} next: true }} }}',
    ]
    names = [f"layer{index}" for index in range(LAYERS - 1)] + [HOSTILE]
    for index, name in enumerate(names):
        lines.append(f'variable {{ name: "w{index}" shape: [8, 8] init {{ constant: 0.1 }} }}')
        if index == 0:
            lines.append(f'op {{ output: "{name}" input: ["w0", "ids"] embedding {{}} }}')
        else:
            inputs = f'["{names[index - 1]}", "w{index}"]'
            lines.append(f'op {{ output: "{name}" input: {inputs} matmul {{}} }}')
    lines += [
        f'op {{ output: "loss" input: ["{HOSTILE}", "labels"] cross_entropy {{}} }}',
        'train { loss: "loss" steps: 6 clip_norm: 1 sgd { lr: 0.001 } }',
        "evaluation { held_out_fraction: 0.1 }",
    ]
    (folder / "job.txtpb").write_text("\n".join(lines))


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        write_job(folder)

    def troupe(self, *arguments: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            [TROUPE, *arguments], cwd=self.folder, capture_output=True, text=True, timeout=200
        )
        assert result.returncode == status, result.stderr
        return result

    def run(self, *flags: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        return self.troupe("run", "job.txtpb", "--device=cpu", "--threads=1", *flags, status=status)
