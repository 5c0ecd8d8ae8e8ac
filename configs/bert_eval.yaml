# yaml-language-server: $schema=schema.json
# MLPerf's evaluation: each of the first 10,000 examples once, on any number of hosts. The sample has 500.
# At full scale, the path is hdf5/eval/part_eval_10k.hdf5.
batch_size: 32
shuffle: false
epochs: 1
sources:
  wikipedia: {format: bert_hdf5, path: data/sample/bert/eval, records: [0, 10000]}
micro_batch: {size: 4, varlen: true}
