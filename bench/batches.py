"""Made-up data in the forms that models are trained on."""

import torch

Batch = tuple[torch.Tensor, ...]
IGNORED = -100


def _ids(vocabulary: int, context: int, rows: int) -> torch.Tensor:
    # Some tokens are common, so that there is something to learn.
    return (torch.rand(rows, context) ** 4 * vocabulary).long()


def _padding_mask(context: int, rows: int) -> torch.Tensor:
    """Rows are from half full to full."""
    return (torch.arange(context) < torch.randint(context // 2, context + 1, (rows, 1))).long()


def shifted_text(vocabulary: int, context: int, rows: int) -> Batch:
    ids = _ids(vocabulary, context + 1, rows)
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def text(vocabulary: int, context: int, rows: int) -> Batch:
    """For models that shift the labels themselves."""
    ids = _ids(vocabulary, context, rows)
    return ids, ids.clone()


def padded_text(vocabulary: int, context: int, rows: int) -> Batch:
    ids, mask = _ids(vocabulary, context, rows), _padding_mask(context, rows)
    return ids, mask, ids.masked_fill(mask == 0, IGNORED)


def packed_text(vocabulary: int, context: int, rows: int) -> Batch:
    """About four documents in a row. Positions start again with each."""
    ids, places = _ids(vocabulary, context, rows), torch.arange(context)
    starts = torch.rand(rows, context) < 3 / context
    positions = places - (places * starts).cummax(1).values
    return ids, positions, ids.masked_fill(positions == 0, IGNORED)


def labelled_text(vocabulary: int, context: int, rows: int) -> Batch:
    ids = _ids(vocabulary, context, rows)
    return ids, _padding_mask(context, rows), ids[:, 0] % 2


def images(shape: tuple[int, ...], rows: int) -> Batch:
    pixels = torch.rand(rows, *shape)
    return pixels, pixels.flatten(1)[:, :10].argmax(1)
