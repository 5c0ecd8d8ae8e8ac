"""What follows the transforms of rows: false rows are emptied, and only public numbers stay."""

import dataclasses

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, logger
from jax_pretrain_data._src.core.spec import ALWAYS_PRESENT, ROW_KEYS, Batch, Field, Spec, is_private
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finish(BatchTransform):
    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        public = {name: field for name, field in spec.fields.items() if not is_private(name)}
        raw = sorted(name for name, field in public.items() if field.dtype is object)
        if raw and public.keys() <= {*raw, *ALWAYS_PRESENT}:
            raise ConfigError(
                f"packing: the records hold {raw} and no numbers. For text, set `packing` and "
                "`tokenizer`; for images, add the decode_image transform."
            )
        if raw:
            logger.info("The columns %s are not numbers, so batches leave them out.", raw)
        fields = {name: field for name, field in public.items() if name not in raw}
        cleared = {name: field.fill for name, field in fields.items() if field.cleared}
        if ROW_KEYS in spec:  # for transforms on the devices, which have no 64-bit integers
            fields[ROW_KEYS] = Field(np.uint32, (2,))

        def finish(batch: Batch) -> Batch:
            if not batch["row_mask"].all():
                for name, fill in cleared.items():
                    batch[name][~batch["row_mask"]] = fill
            return {ROW_KEYS: batch[ROW_KEYS].view(np.uint32).reshape(-1, 2)} if ROW_KEYS in batch else {}

        return Bound(dataclasses.replace(spec, fields=fields), finish)
