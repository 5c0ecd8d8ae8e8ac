# yaml-language-server: $schema=schema.json
# Retro pre-training: a blend's samples with the neighbours that a work directory holds for their chunks.
# At real scale, for example: batch_size 256, length 2048, chunk_length 64, samples 25000000.
batch_size: 16
remainder: drop
sources:
  retro:
    format: retro_samples
    samples:
      data_path: [0.3, data/sample/retro/data/short, 0.7, data/sample/retro/data/long]
      split: "90,10,0"
      part: train
      samples: 1600
      length: 256
      seed: 1234
      eod: 256
    chunk_length: 32
    neighbors: 2
    workdir: data/sample/retro
tokenizer: bytes  # What the sample was tokenised with. It changes no row.
