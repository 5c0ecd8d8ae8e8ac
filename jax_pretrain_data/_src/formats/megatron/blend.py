"""`format: megatron_blend`."""

import dataclasses

from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.formats.megatron.blend_keys import BlendKeys
from jax_pretrain_data._src.formats.megatron.blend_rows import BlendRows
from jax_pretrain_data._src.packing.keys import PackingKeys


@dataclasses.dataclass(frozen=True, kw_only=True)
class MegatronBlend(BlendKeys):
    """The samples of Megatron's GPT dataset, in its order, with their targets and loss weights.

    Attributes:
        data_path: As `--data-path`: prefixes, or a weight before each prefix.
        length: Tokens in a sample.
        samples: How many the trainer asks for, which decides the order. None gives one epoch.
        split: The shares of train, valid and test, such as "98,2,0". None uses each corpus whole.
        part: Which of the three to read.
        seed: Megatron's `--seed`. The loader's own `seed` and `shuffle` have no effect here.
        consumed_samples: The item to start at, as a Megatron checkpoint records it.
        eod: The token that ends a document.
        pad: The tokenizer's pad token, if the corpora hold it. It becomes 0, and is not trained.
        eod_mask_loss: Whether what follows `eod` is left untrained.
        reset_position_ids: Whether positions restart after `eod`.
        reset_attention_mask: Whether a new segment starts after `eod`; by default `reset_position_ids`.
        surplus: As `--mid-level-dataset-surplus`.
        version: Whose rules apply: "0.16" from release 0.11 on, "0.10" from 0.5, or "2023-02".
    """

    def _open(self, context: Context, packing: PackingKeys | None) -> BlendRows:
        return BlendRows(self, self._open_corpora(context, packing), context)
