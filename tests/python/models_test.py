"""Models that others wrote, at small sizes and with random weights."""

import math

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from safetensors.torch import load_file, save_file

import troupe
from comparing import ROWS, attributes, check, kinds, rows

TIME = 11
VOCABULARY = 53
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
EVERY_LAYOUT = ("data=2", "tensor=2", "pipeline=2")


def text(padded=False):
    ids = torch.randint(2, VOCABULARY, (ROWS, TIME))
    if not padded:
        return {"input_ids": ids, "labels": ids}
    # The example's rows have no padding, which must not pass for having no mask.
    lengths = torch.tensor([TIME, TIME, *range(2, ROWS)])
    mask = (torch.arange(TIME) < lengths[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gpt2(**settings):
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    settings = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} | settings
    ends = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends, **settings))


def llama(**settings):
    sizes = SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings))


def assert_only_fused(job):
    assert kinds(job)["attention"] == 2
    assert not kinds(job).keys() & {"softmax", "tanh", "rsqrt", "pow", "cos"}
    assert all(math.prod(each["shape"]) < TIME * TIME for each in attributes(job, "literal"))


def test_gpt2_in_every_layout_with_one_tensor_as_ids_and_labels():
    data = text()
    one_row = data["input_ids"][:1]
    model = gpt2()
    job = check(
        model, data, layouts=EVERY_LAYOUT, example={"input_ids": one_row, "labels": one_row}
    )
    assert_only_fused(job)
    assert [entry["name"] for entry in job.model.inputs] == ["input_ids", "labels"]
    assert attributes(job, "gelu") == [{"tanh": True}] * 2
    assert all(each["causal"] and not each["key_mask"] for each in attributes(job, "attention"))
    assert {"name": "lm_head.weight", "tied_to": "transformer.wte.weight"} in job.model.variables

    job.train(data).load_into(model)
    assert model.lm_head.weight is model.transformer.wte.weight


def test_a_causal_mask_made_of_each_samples_positions_is_not_stored():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.Linear(4, 4)

        def forward(self, x):
            positions = torch.arange(x.shape[2])[None].expand(x.shape[0], -1)
            seen = positions[:, None, None, :] <= positions[:, None, :, None]
            q = self.heads(x)
            return torch.nn.functional.scaled_dot_product_attention(q, x, x, seen).square().mean()

    (attention,) = attributes(troupe.from_torch(Model(), torch.randn(3, 2, 5, 4)), "attention")
    assert attention["causal"]
    assert not attention.get("bias")


def test_gpt2_with_its_attention_written_out_and_dropout():
    model = gpt2(attn_implementation="eager", attn_pdrop=0.25, resid_pdrop=0.5)
    job = troupe.from_torch(model, text(padded=True))
    assert_only_fused(job)
    for each in attributes(job, "attention"):
        assert (each["causal"], each["key_mask"], each["dropout"]) == (True, True, 0.25)
    assert attributes(job, "dropout") == [{"rate": 0.5}] * 4


def test_llama_keeps_its_heads_grouped():
    job = check(llama(rope_theta=500000.0), text(padded=True), layouts=EVERY_LAYOUT)
    assert_only_fused(job)
    assert attributes(job, "rotary") == [{"base": 500000.0, "interleaved": False}] * 4
    assert attributes(job, "rms_norm") == [{"eps": 1e-6}] * 5
    assert not kinds(job)["expand"]


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama", "mistral", "vit"])
def test_attention_with_masks_and_dropout_is_planned_on_tensor_cores(family):
    sizes = SIZES | {"vocab_size": VOCABULARY, "attention_probs_dropout_prob": 0.1}
    sizes |= {"num_key_value_heads": 2, "sliding_window": 4, "image_size": 32}
    config = transformers.AutoConfig.for_model(family, **sizes)
    if family == "vit":
        model = transformers.AutoModelForImageClassification.from_config(config)
        data = {"pixel_values": torch.randn(ROWS, 3, 32, 32), "labels": torch.randint(2, (ROWS,))}
    else:
        model, data = transformers.AutoModelForCausalLM.from_config(config), text(padded=True)
    plan = troupe.from_torch(model.train(), data, check=False).plan(device="cuda", precision="bf16")
    kernels = {each["kind"]: each["tensor_cores"] for each in plan.report["kernels"]}
    assert kernels["attention"] and kernels["attention_backward"]
    assert not any("softmax" in kind for kind in kernels)


def test_memory_grows_in_proportion_to_the_time():
    def activations(time):
        ids = torch.zeros(2, time, dtype=torch.long)
        example = {"input_ids": ids, "attention_mask": ids + 1, "labels": ids}
        plan = troupe.from_torch(llama(), example, check=False).plan(device="cpu")
        return plan.report["memory"]["activations"][0]

    assert activations(2048) < 4.1 * activations(512)


def test_packed_sequences_become_segments():
    positions = torch.stack([torch.arange(TIME) % (3 + row) for row in range(ROWS)])
    model = llama(use_cache=False)
    job = check(model, text() | {"position_ids": positions})
    assert_only_fused(job)
    assert all(each["segment_ids"] for each in attributes(job, "attention"))


def test_rotary_of_another_kind_is_computed_from_its_unsaved_buffer():
    model = llama(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0})
    assert not any("inv_freq" in name for name in model.state_dict())
    job = check(model, text())
    assert (kinds(job)["rotary"], kinds(job)["cos"], kinds(job)["literal"]) == (0, 1, 1)


def test_lora_trains_and_saves_only_the_adapters(tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), settings)
    job = check(model, text(padded=True), layouts=("data=2", "tensor=2"))
    assert_only_fused(job)
    job.train().save(tmp_path / "adapters")
    assert load_file(tmp_path / "adapters").keys() == peft.get_peft_model_state_dict(model).keys()


def test_dora():
    settings = peft.LoraConfig(
        r=2, target_modules=["q_proj"], init_lora_weights=False, use_dora=True
    )
    check(peft.get_peft_model(llama(), settings), text())


def test_eager_attention_with_left_padding():
    data = {name: each.flip(1) for name, each in text(padded=True).items()}
    assert_only_fused(check(llama(attn_implementation="eager"), data))


def test_a_window_a_soft_cap_and_sinks_need_no_dense_scores():
    sizes = SIZES | {
        "vocab_size": VOCABULARY,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "sliding_window": 4,
    }
    gemma = transformers.Gemma2Config(
        **sizes, attn_logit_softcapping=0.5, attn_implementation="eager"
    )
    found = attributes(check(transformers.Gemma2ForCausalLM(gemma), text(padded=True)), "attention")
    assert [(each.get("window_left"), each["soft_cap"]) for each in found] == [
        (3, 0.5),
        (None, 0.5),
    ]

    config = transformers.GptOssConfig(
        **sizes, num_local_experts=4, num_experts_per_tok=2, initializer_range=0.2
    )
    job = check(transformers.GptOssForCausalLM(config), text(padded=True), layouts=EVERY_LAYOUT)
    assert [each["sinks"] for each in attributes(job, "attention")] == [True, True]
    assert kinds(job)["routed_matmul"] == 4


def test_a_16_bit_base_on_the_meta_device_stays_in_its_files(tmp_path):
    (model := llama().bfloat16()).save_pretrained(tmp_path / "model", max_shard_size="20KB")
    with torch.device("meta"):
        empty = llama().bfloat16()
    empty.model.requires_grad_(False)
    data = text()
    job = troupe.from_torch(empty, data, weights=tmp_path / "model")
    assert {(each["frozen"], each["dtype"]) for each in job.model.variables} == {
        (True, "BF16"),
        (False, "F32"),
    }
    assert (
        job.plan(sizes={"time": 512}, device="cpu").report["peak_bytes"]
        > job.plan(device="cpu").report["peak_bytes"]
    )
    wanted = model.float()(**data).loss.item()
    assert job.train(ranks=2, layout="tensor=2").losses == pytest.approx([wanted], rel=1e-3)


def test_weights_that_are_mapped_from_a_file_are_not_copied_but_kept(tmp_path):
    llama().save_pretrained(tmp_path)
    model, data = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train(), text()
    for shared in (True, False):
        wanted = model(**data).loss.item()
        job = troupe.from_torch(model, data)
        storage = job.model.weights["lm_head.weight"].untyped_storage()
        assert (storage.nbytes() == (tmp_path / "model.safetensors").stat().st_size) == shared
        model.lm_head.weight.data.mul_(2)
        assert job.train().losses == pytest.approx([wanted], rel=1e-5)


def with_biases(model):
    """The keys' bias has no gradient in theory, so from zero it would hold only rounding errors."""
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def test_bert_with_a_padding_mask():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, initializer_range=0.2, **SIZES, **NO_DROPOUT
    )
    job = check(
        with_biases(transformers.BertForMaskedLM(config)), text(padded=True), layouts=EVERY_LAYOUT
    )
    assert_only_fused(job)
    assert all(each["key_mask"] and not each["causal"] for each in attributes(job, "attention"))


def test_vit():
    config = transformers.ViTConfig(
        image_size=12, patch_size=4, num_labels=5, **SIZES, **NO_DROPOUT
    )
    data = {"pixel_values": torch.randn(ROWS, 3, 12, 12), "labels": torch.randint(5, (ROWS,))}
    job = check(
        with_biases(transformers.ViTForImageClassification(config)), data, layouts=EVERY_LAYOUT
    )
    assert_only_fused(job)
    # The class token is copied for each row, which must hold for any batch.
    whole = job.train(data, batch_size=4, evaluation_data=rows(data, 0, 7))
    parts = job.train(data, batch_size=4, evaluation_data=rows(data, 0, 7), micro_batches=2)
    assert parts.losses == pytest.approx(whole.losses, rel=1e-4)
    assert parts.evaluations[0] == pytest.approx(whole.evaluations[0], rel=1e-4)
    assert parts.evaluations[0]["evaluation_samples"] == 7


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnet(name):
    model = torchvision.models.get_model(name, num_classes=10)
    # With full-size branches a deep ResNet magnifies rounding, in PyTorch against itself too.
    for block in model.modules():
        last = getattr(block, "bn3", getattr(block, "bn2", None))
        if last is not None:
            torch.nn.init.constant_(last.weight, 0.1)
    data = {"x": torch.randn(ROWS, 3, 64, 64), "target": torch.randint(10, (ROWS,))}
    check(model, data, F.cross_entropy, lr=1e-3, tolerance=1e-3)


def test_a_buffer_on_the_meta_device_that_no_file_holds_is_refused_by_name(tmp_path):
    class Scaled(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("scale", torch.rand(4), persistent=False)

        def forward(self, x):
            return (super().forward(x) * self.scale).mean()

    save_file(Scaled().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = Scaled()
    with pytest.raises(troupe.RefusedError, match=r"no file has a value for .*scale"):
        troupe.from_torch(empty, (torch.ones(2, 4),), weights=tmp_path / "model.safetensors")
