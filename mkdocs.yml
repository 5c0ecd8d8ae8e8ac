site_name: jax_pretrain_data
hooks: [scripts/site_hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
  navigation_depth: 2
extra_css: [docs/site.css]

# With --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/concepts.md
  - Guides:
      - docs/guides/pretraining.md
      - docs/guides/selecting.md
      - docs/guides/experiments.md
      - docs/guides/fine-tuning.md
      - docs/guides/attention.md
      - docs/guides/bert.md
      - docs/guides/images.md
      - docs/guides/megatron.md
      - docs/guides/trainers.md
      - docs/guides/extending.md
  - Running:
      - docs/running/storage.md
      - docs/running/preparing.md
      - docs/running/resuming.md
      - docs/running/troubleshooting.md
  - Reference:
      - docs/reference/keys.md
      - docs/reference/formats.md
      - docs/reference/records.md
      - docs/reference/fields.md
      - docs/reference/api.md
      - docs/reference/cli.md
      - docs/reference/export.md
  - Moving from:
      - docs/migrate/maxtext.md
      - docs/migrate/megatron.md
      - docs/migrate/bert.md
      - docs/migrate/mllm-trainer.md
      - docs/migrate/image-text.md
  - Project:
      - docs/benchmarks.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
