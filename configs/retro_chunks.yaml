# yaml-language-server: $schema=schema.json
# The queries of Retro's neighbour search: every chunk of a blend, in order. They have no targets.
# At real scale, for example: batch_size 100000 (a block of neighbours), length 2048, chunk_length 64.
batch_size: 2000
sources:
  chunks:
    format: retro_chunks
    samples:
      data_path: [0.3, data/sample/retro/data/short, 0.7, data/sample/retro/data/long]
      split: "90,10,0"
      part: train
      samples: 1600
      length: 256
      seed: 1234
    chunk_length: 32
    workdir: data/sample/retro
tokenizer: bytes  # What the sample was tokenised with. It changes no row.
