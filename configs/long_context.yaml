# yaml-language-server: $schema=schema.json
# Long rows, one on each device, for a kernel that skips between documents: train.py --attention=splash
# At real scale, length is 32768 or more and batch_size the number of devices.
# docs/guides/attention.md says what `regroup` gains, and what it can cost in loss.
seed: 0
batch_size: 8
steps: 320
holdout: 0.1
sources:
  web: {format: json, path: data/sample/corpus/edu}
  wiki: {format: json, path: data/sample/corpus/wiki.jsonl}
  books: {format: json, path: data/sample/corpus/books.jsonl}
tokenizer: bytes
packing: {method: concat, length: 1024}
micro_batch: {size: 1, balance: attention, regroup: 16}
transforms: [next_token]
