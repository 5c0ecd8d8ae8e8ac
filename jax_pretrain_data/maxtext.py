"""`python -m jax_pretrain_data.maxtext` trains unmodified MaxText on a config. See `docs/trainers.md`."""

if __name__ == "__main__":
    from jax_pretrain_data._src.integrations.maxtext import run

    run()
