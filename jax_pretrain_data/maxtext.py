"""Trains unmodified MaxText on a config. See `docs/guides/trainers.md`."""

if __name__ == "__main__":
    from jax_pretrain_data._src.integrations.maxtext import run

    run()
