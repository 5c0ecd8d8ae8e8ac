"""`format: python`."""

import dataclasses
from typing import Any, cast

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.options import NOT_IN_STATE, OPAQUE
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.exclude_lists import Given
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.packing.artifacts import StageLengths
from jax_pretrain_data._src.packing.choosing import ChoosingSource
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.packing.source import is_indexable, object_artifacts, open_object


@dataclasses.dataclass(frozen=True, kw_only=True)
class Python(ChoosingSource):
    """Gives keys to an object with `__len__` and `__getitem__`. Without any, it is as good as that object."""

    source: Any = dataclasses.field(metadata=OPAQUE | NOT_IN_STATE, repr=False)

    def _validate(self) -> None:
        super()._validate()
        if not is_indexable(self.source):
            raise ConfigError(
                f"source: got {quoted(self.source)}, but it must be an object with __len__ and __getitem__."
            )

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        return self._fingerprint()

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        self._check_sample(context)
        return open_object(self.source, self._choice(), cast(Given | None, self.exclude), context, packing)

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        return object_artifacts(self.source, self._choice(), context, packing, lengths)
