# yaml-language-server: $schema=schema.json
# A run whose mixture is still to be chosen. docs/guides/experiments.md tries five, each on a share of the data.
batch_size: 16
tokens: 400K
holdout: 0.1
sources:
  wiki: {format: json, path: data/sample/corpus/wiki.jsonl}
  books: {format: json, path: data/sample/corpus/books.jsonl}
  code: {format: json, path: data/sample/corpus/code.jsonl, columns: {text: content}}
weights: {wiki: 1, books: 1, code: 1}
tokenizer: {path: bytes, bos_id: 257}
packing: {method: concat, length: 128, shuffle_documents: true}
transforms: [next_token, count_bytes]
