"""Models that others wrote, at small sizes and with random weights."""

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from safetensors.torch import load_file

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
    assert not kinds(job).keys() & {"softmax", "tanh", "rsqrt", "pow", "expand", "cos"}
    assert all(
        value.numel() <= TIME for name, value in job.model.weights.items() if "folded" in name
    )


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
    assert not kinds(job)["constant"] > 1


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


def test_rotary_of_another_kind_is_folded_from_its_unsaved_buffer():
    model = llama(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0})
    assert not any("inv_freq" in name for name in model.state_dict())
    job = check(model, text())
    assert not kinds(job).keys() & {"rotary", "cos"}


def test_lora_trains_and_saves_only_the_adapters(tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), settings)
    job = check(model, text(padded=True), layouts=("data=2", "tensor=2"))
    assert_only_fused(job)
    job.train().save(tmp_path / "adapters")
    adapters = {name for name, _ in model.named_parameters() if "lora_" in name}
    assert load_file(tmp_path / "adapters").keys() == adapters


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
