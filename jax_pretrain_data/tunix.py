"""Fine-tuning with Tunix's `PeftTrainer`. See `docs/guides/trainers.md`."""

from jax_pretrain_data._src.integrations.tunix import train

__all__ = ["train"]
