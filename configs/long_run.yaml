# yaml-language-server: $schema=schema.json
# A whole pre-training recipe in small: filters, budgets, a change of mixture, and longer rows at the end.
# docs/guides/pretraining.md walks through it.
seed: 0
batch_size: 32
tokens: 400K
holdout: 0.1  # The trainer evaluates on these records, and gives each source's loss.
sources:
  web/edu:
    format: json
    path: data/sample/corpus/edu
    where: {score: {min: 3}}
    exclude: data/sample/corpus/takedowns.jsonl
  web/wiki: {format: json, path: data/sample/corpus/wiki.jsonl, repeat: 2}
  code:
    format: json
    path: data/sample/corpus/code.jsonl
    columns: {text: content}
    # Bytes have no sentinels, so these are spare ids. A code model's tokenizer would supply its own.
    preprocess: [{kind: fill_in_middle, rate: 0.5, prefix: 300, suffix: 301, middle: 302}]
    max_epochs: 2
  books: {format: json, path: data/sample/corpus/books.jsonl, lengths: {min: 256}}
weights: {"web/*": 0.85, code: 0.15}
tokenizer: bytes
packing: {method: concat, length: 128, max_length: 512, shuffle_documents: true}
transforms: [next_token]
stages:
  - {tokens: 200K, weights: {"web/*": 0.7, code: 0.3}}
  - {tokens: 320K, length: 512, batch_size: 8, weights: {"web/*": 0.4, code: 0.2, books: 0.4}}
