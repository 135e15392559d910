"""Trains the GPT of models.py in JAX, with one jitted step. JAX has its own environment.

Usage: jax_gpt.py FOLDER, which holds start.npz and settings.json, and gets run.json.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Weights = dict[str, Any]  # By PyTorch's names. Matrices are [inputs, outputs].


def linear(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def layer_norm(weights: Weights, name: str, x: Any) -> Any:
    normal = jax.nn.standardize(x, epsilon=1e-5)
    return normal * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def loss_of(settings: dict[str, Any], weights: Weights, ids: Any, labels: Any) -> Any:
    x = weights["tokens.weight"][ids] + weights["positions"][: ids.shape[1]]
    for block in (f"blocks.{layer}" for layer in range(settings["layers"])):
        joint = linear(weights, f"{block}.qkv", layer_norm(weights, f"{block}.norm1", x))
        heads = (part.reshape(*ids.shape, settings["heads"], -1) for part in jnp.split(joint, 3, 2))
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += linear(weights, f"{block}.out", attended.reshape(x.shape))
        wide = linear(weights, f"{block}.up", layer_norm(weights, f"{block}.norm2", x))
        x += linear(weights, f"{block}.down", jax.nn.gelu(wide, settings["gelu"] == "tanh"))
    logits = layer_norm(weights, "norm", x) @ weights["tokens.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main(folder: Path) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    arrays = dict(np.load(folder / "start.npz"))
    batches = zip(arrays.pop("ids"), arrays.pop("labels"), strict=True)
    weights = {
        name: jnp.asarray(each.T if name.startswith("blocks") else each)
        for name, each in arrays.items()
    }
    optimizer = optax.chain(
        optax.clip_by_global_norm(settings["clip_norm"]),
        optax.adamw(settings["rate"], weight_decay=0.01),
    )

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, state: Any, ids: Any, labels: Any) -> tuple[Weights, Any, Any]:
        loss, gradients = jax.value_and_grad(partial(loss_of, settings))(weights, ids, labels)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    state = optimizer.init(weights)
    losses, milliseconds = [], []
    for ids, labels in batches:
        start = time.perf_counter()
        weights, state, loss = jax.block_until_ready(step(weights, state, ids, labels))
        milliseconds.append(1000 * (time.perf_counter() - start))
        losses.append(float(loss))
    (folder / "run.json").write_text(json.dumps([losses, milliseconds]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
