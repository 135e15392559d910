"""Runs the code and the commands of the manual's first pages, on tiny models of the same names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

import troupe

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.MULTILINE | re.DOTALL)
TEXT = "the quick brown fox jumps over the lazy dog\n" * 800


def save_tiny(folder, config):
    words = {word: number for number, word in enumerate(["?", *sorted(set(TEXT.split()))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.vocab_size, config.bos_token_id, config.eos_token_id = len(words), 0, 0
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.fixture
def follow(tmp_path):
    """Saves a page's files and runs its blocks in turn. Gives what each block printed."""
    folders = [Path(sys.executable).parent, os.environ["PATH"]]
    variables = os.environ | {
        "PATH": ":".join(map(str, folders)),
        "PYTHONPATH": str(Path(troupe.__file__).parents[1]),
        "HF_HUB_OFFLINE": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_pml": "ob1",
    }

    def run(page):
        printed = []
        for name, language, code in BLOCK.findall((ROOT / page).read_text()):
            if name:
                (tmp_path / name).write_text(code)
                continue
            command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
            done = subprocess.run(
                [*command, code], cwd=tmp_path, env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
            printed.append(done.stdout)
        return printed

    return run


def test_the_readme(follow, tmp_path):
    save_tiny(
        tmp_path / "distilbert/distilgpt2", transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)
    )
    (tmp_path / "data").mkdir()
    for name in ("README.md", "data/input.txt"):
        (tmp_path / name).write_text(TEXT)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    losses, _ = follow("README.md")
    assert len(losses.splitlines()) == 5
    assert (tmp_path / "tuned/model.safetensors").exists()
    assert (tmp_path / "trace.html").exists()


def test_the_concepts(follow):
    (plan,) = follow("docs/concepts.md")
    assert plan.count("all_reduce") == 3
    assert plan.count("the gradient of table is P") == 1


def test_the_tutorial(follow, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    save_tiny(tmp_path / "HuggingFaceTB/SmolLM2-135M", config)
    (tmp_path / "text.txt").write_text(TEXT)
    plan, first, _, resumed, generated = follow("docs/tutorial.md")
    assert "Memory of each rank" in plan
    assert re.findall(r"^step (\d+)", first + resumed, re.MULTILINE) == [
        str(n) for n in range(1, 13)
    ]
    assert (tmp_path / "trace.html").exists()
    assert "generated_text" in generated
