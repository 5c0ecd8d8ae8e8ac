# yaml-language-server: $schema=schema.json
# BERT pre-training on MLPerf's shards, with their stored masks. The sample has 128 tokens a row and ids
# below 512. At full scale: 512 tokens, 30,522 ids, batch_size 4096, and a device's rows as micro_batch.size.
# Variable-length and pre-packed shards also need packing: {method: none, length: 512}.
seed: 0
batch_size: 32
sources:
  wikipedia: {format: bert_hdf5, path: data/sample/bert/training}
micro_batch: {size: 4, balance: tokens, varlen: true}
