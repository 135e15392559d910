"""Keeps true what docs/python.md says of model families and of PyTorch's core ops."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch._decomp import decomposition_table

import troupe
from troupe.importing.converters import CONVERTERS
from troupe.importing.decompositions import DECOMPOSITIONS
from troupe.importing.randomness import DRAWS
from troupe.importing.tracer import NUMBERS, QUERIES

MANUAL = Path("docs/python.md").read_text()
# Each configuration takes those of these settings that it has.
SMALL = {
    32: "hidden_size d_model n_embd dim embedding_size encoder_ffn_dim decoder_ffn_dim",
    24: "intermediate_size d_ff ffn_dim hidden_dim moe_intermediate_size",
    50: "vocab_size",
    16: "image_size max_source_positions kv_lora_rank q_lora_rank",
    8: "head_dim d_kv num_mel_bins qk_rope_head_dim qk_nope_head_dim v_head_dim projection_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts patch_size sliding_window",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id "
    "decoder_start_token_id",
}
SPECIAL = {
    "llama4_text": {"intermediate_size_mlp": 16},
    "opt": {"word_embed_proj_dim": 32},
    "t5": {"decoder_start_token_id": 1},
    "modernbert": {"local_attention": 4},
    "swin": {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2},
    "convnext": {"hidden_sizes": [8], "depths": [1], "num_stages": 1},
    "resnet": {"hidden_sizes": [8, 8], "depths": [1, 1]},
    "wav2vec2": {
        "conv_dim": [8],
        "conv_stride": [4],
        "conv_kernel": [8],
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
        "mask_time_prob": 0.0,
    },
}


def section(title):
    return MANUAL.partition(f"# {title}\n")[2].partition("\n#")[0]


def families():
    for head, kinds in re.findall(
        r"^\| `(AutoModel\w*)` \| (.*) \|$", section("Model families"), re.MULTILINE
    ):
        yield from ((head, kind) for kind in re.findall(r"`([\w-]+)`", kinds))


def small(kind):
    def settings(defaults):
        chosen = {
            name: size
            for size, names in SMALL.items()
            for name in names.split()
            if name in defaults
        }
        return chosen | {
            name: settings(defaults[name])
            for name in ("text_config", "vision_config")
            if name in defaults
        }

    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    return transformers.AutoConfig.for_model(kind, **settings(defaults) | SPECIAL.get(kind, {}))


def example(head):
    ids = torch.randint(2, 50, (3, 10))
    mask = torch.arange(10) < torch.tensor([[10], [7], [4]])
    text = {"input_ids": ids, "attention_mask": mask.long()}
    tokens, classes = {"labels": ids.masked_fill(~mask, -100)}, {"labels": torch.tensor([0, 1, 1])}
    images = {"pixel_values": torch.randn(3, 3, 16, 16)}
    return {
        "AutoModelForSpeechSeq2Seq": {"input_features": torch.randn(3, 8, 32)} | tokens,
        "AutoModelForAudioClassification": {"input_values": torch.randn(3, 64)} | classes,
        "AutoModelForImageClassification": images | classes,
        "AutoModelForSequenceClassification": text | classes,
        "AutoModelForZeroShotImageClassification": text | images | {"return_loss": True},
    }.get(head, text | tokens)


@pytest.mark.parametrize(("head", "kind"), families())
def test_a_training_step_matches_pytorchs(head, kind):
    model = getattr(transformers, head).from_config(small(kind)).train()
    job = troupe.from_torch(model, example(head), check=True)
    assert len(job.model.changing) > len(list(model.parameters())) // 2


def test_the_table_of_families_is_read():
    assert len(list(families())) > 30


def test_every_core_op_has_a_way_in_or_is_listed_as_a_limit():
    names = {
        name.partition("::")[2].partition(".")[0]
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    }
    lacking = set()
    for name in names - {*CONVERTERS, *DECOMPOSITIONS, *DRAWS, *QUERIES, *NUMBERS}:
        packet = getattr(torch.ops.aten, name, None)
        for op in (
            getattr(packet, overload) for overload in (packet.overloads() if packet else ())
        ):
            # A forward pass calls no backward op.
            if torch.Tag.core in op.tags and "backward" not in name:
                is_composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
                lacking |= set() if is_composite or op in decomposition_table else {name}
    assert lacking == set(re.findall(r"`aten\.(\w+)`", section("Limits")))
