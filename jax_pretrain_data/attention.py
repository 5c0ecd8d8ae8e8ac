"""Packed rows for attention kernels. These JAX functions hold under `jit`, any sharding and every layout."""

from jax_pretrain_data._src.integrations.attention import lengths_and_offsets, natural_order, segment_starts
from jax_pretrain_data._src.integrations.splash import splash

__all__ = ["lengths_and_offsets", "natural_order", "segment_starts", "splash"]
