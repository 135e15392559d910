"""Draws small PyTorch programs, each of which must train as in PyTorch or be refused.

To try more than the tests do: ./dev python tests/python/random_programs.py FIRST_SEED COUNT
"""

import contextlib
import copy
import io
import random
import sys
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

import troupe

# Every tensor is [batch, 4, 4]. {a} and {b} are earlier ones, {p} is a
# parameter, and {i} and {j} are positions.
NEW_TENSORS = """
{a} + {b}
{a} * {b}.sigmoid()
({a} @ {p}).tanh()
{a} * {p}[{i}] + {p}.T
self.first({a}).sin() + self.tied({b})
{a}.clone()
{a}.detach()
{a}.data
{a}.mT
{a}.view({a}.shape[0], 2, 2, 4).flatten(1, 2) if {a}.is_contiguous() else {a}.contiguous()
{a}[:]
{a}.unsqueeze(1)[:, 0]
{a}[:, {i}, None].expand(-1, 4, -1) * 1
{a}[:, [{i}, {j}, 0, {i}]]
{a}[:, ids[0] * 0 + {i}].flip(2)
{a}.gather(1, ids[:, :, None].expand(-1, -1, 4))
{a}[torch.arange(len(ids))[:, None], ids]
{p}[ids]
{a}.scatter_add(2, ids[:, None].expand(-1, 4, -1), {b})
torch.cat([{a}[:, {i}:], {b}[:, :{i}]], 1)
torch.where(ids[:, None] > {i}, {a}, {b})
({a} - {a}).norm(dim=1, keepdim=True) + {b}
{a}.softmax(1) / len({a})
{a} - {a}.mean(0).detach()
{a}.tril().cumsum(2).roll({i}, 1)
F.relu({a} * 1.0 + 0.1, inplace=True)
""".strip().splitlines()
WRITES = """
{a}.add_({b})
{a}.mul_(0.5)
{a} += {p}
{a}.tanh_()
{a}[:, {i}] = {b}[:, {j}] * 2
{a}[:, {i}:, {j}] += 1
{a}[..., {i}].zero_()
{a}.mT[:, {i}].copy_({p}[{j}])
{a}.diagonal(0, 1, 2).mul_(3)
{a}.masked_fill_(ids[:, None] == {i}, 0.5)
{a}[torch.arange(len(ids)), ids[:, {i}]] = 0.25
{a}.chunk(2, 1)[1].sub_({b}[:, :2].cos())
{a}.detach().mul_(2)
""".strip().splitlines()


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.own, self.frozen = (
            nn.Parameter(torch.randn(4, 4)),
            nn.Parameter(torch.randn(4, 4), False),
        )
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        draw = random.Random(seed)
        names, lines = ["t0", "t1"], ["t0 = x * 1", "t1 = self.first(x)"]
        for _ in range(draw.randint(3, 9)):
            parameter = draw.choice(["self.own", "self.frozen", "self.tied.weight"])
            fields = {"a": draw.choice(names), "b": draw.choice(names), "p": parameter}
            fields |= {"i": draw.randrange(4), "j": draw.randrange(4)}
            if draw.random() < 0.35:
                line = draw.choice(WRITES).format(**fields)
            else:
                names.append(f"t{len(names)}")
                line = f"{names[-1]} = {draw.choice(NEW_TENSORS).format(**fields)}"
            lines.append(f"with torch.no_grad(): {line}" if draw.random() < 0.15 else line)
        terms = [
            f"({name} * {0.3 * number + 0.5:.1f}).cos().mean()" for number, name in enumerate(names)
        ]
        self.source = "\n".join([*lines, f"loss = {' + '.join(terms)}"])

    def forward(self, x, ids):
        scope = {"self": self, "x": x, "ids": ids, "torch": torch, "F": F}
        exec(self.source, scope)
        return scope["loss"]


def outcome(seed):
    """Says "same", "refused", or "invalid" if PyTorch itself rejects the program."""
    torch.manual_seed(seed)
    model, data = Drawn(seed), (torch.randn(5, 4, 4), torch.randint(4, (5, 4)))
    peer = copy.deepcopy(model)
    try:
        (loss := peer(*data)).backward()
    except RuntimeError:
        return "invalid"
    # The decay shows a parameter that gets zeros for a gradient, where it should get none.
    torch.optim.SGD(peer.parameters(), 1, weight_decay=0.1).step()
    try:
        # Without the check, which would hide a wrong import behind a refusal.
        job = troupe.from_torch(model, (data[0][:3], data[1][:3]), check=False)
        with contextlib.redirect_stdout(io.StringIO()):
            result = job.train(
                data,
                batch_size=5,
                optimizer=troupe.SGD(1, weight_decay=0.1),
                ranks=1 + seed % 2,
                threads=1,
            )
    except troupe.RefusedError:
        return "refused"
    got = result.losses[0], model.state_dict() | dict(result.weights)
    got[1]["tied.weight"] = got[1]["first.weight"]
    try:
        torch.testing.assert_close(got, (loss.item(), peer.state_dict()), rtol=1e-3, atol=1e-4)
    except AssertionError as difference:
        # A write through `.data` can spoil what autograd saved, and PyTorch's gradient with it.
        difference.add_note(f"seed {seed}:\n{model.source}")
        if ".data" in model.source:
            try:
                troupe.from_torch(model, data)
            except troupe.MismatchError:
                return "refused"
        raise
    return "same"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:])
    print(Counter(map(outcome, range(first, first + count))))
