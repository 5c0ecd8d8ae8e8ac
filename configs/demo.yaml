# yaml-language-server: $schema=schema.json
# What scripts/demo.sh trains on: English text as bytes, so there is no tokenizer to download.
seed: 0
batch_size: 16
sources:
  docs: {format: text, path: data/sample/text}
tokenizer: bytes
packing: {method: concat, length: 128}
transforms: [next_token]
