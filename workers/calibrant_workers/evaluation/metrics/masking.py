"""Which tokens of each sample the attention mask keeps."""

import numpy as np

from calibrant.errors import CalibrantError
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.signature import show_shape


def kept_tokens(batch: ReferenceBatch, length: int, name: str | None) -> Array:
    """Return [samples, length]. A decoder's mask covers the past too, which comes first."""

    def fits(mask: Array) -> bool:
        return (
            mask.shape[:1] == (batch.rows,)
            and mask.size == batch.rows * mask.shape[-1] >= batch.rows * length
        )

    if name and not fits(batch.inputs[name]):
        shape = show_shape(batch.inputs[name].shape)
        raise CalibrantError(
            "metric_mismatch", f'mask "{name}" is {shape}, but the output has {length} tokens'
        )
    names = (
        [name]
        if name
        else [key for key, mask in batch.inputs.items() if "mask" in key.lower() and fits(mask)]
    )
    if not name and any("decoder_input" in key for key in batch.inputs):  # The other mask is the encoder's.
        names = [key for key in names if "decoder" in key]
    if not names:
        return np.ones((batch.samples, length), bool)
    mask = batch.inputs[names[0]].reshape(batch.rows, -1)[: batch.samples, -length:]
    is_additive = mask.dtype.kind == "f" and mask.max() <= 0
    marks_padding = (
        "padding" in names[0].lower() and mask.dtype.kind == "b"
    )  # As PyTorch's own layers have it.
    return np.asarray(mask == 0 if is_additive or marks_padding else mask > 0)
