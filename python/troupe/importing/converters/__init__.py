"""Turns ATen's ops into Troupe's.

A converter takes the writer, the type of the result, and the op's arguments with values for
tensors. It may return NotImplemented, and the op is then decomposed. An op has a converter only if
the gradient of what that writes is PyTorch's at every point, or if PyTorch's own formula replaces
it; see `gradients.needs_pytorchs_gradient`.
"""

from troupe.importing.converters import (
    attention,
    elementwise,
    images,
    indexing,
    layers,
    reductions,
    shapes,
)

CONVERTERS = {
    name: converter
    for module in (attention, elementwise, images, indexing, layers, reductions, shapes)
    for name, converter in module.CONVERTERS.items()
}
