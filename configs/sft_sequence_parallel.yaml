# yaml-language-server: $schema=schema.json
# Fine-tuning with each row's tokens split over two devices, which get equal shares of the attention work.
# `shards` is the size of the mesh's sequence axis. At real scale, it is about 8 and packing.length 32768.
seed: 0
batch_size: 8
sources:
  chat: {format: json, path: data/sample/chat}
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
packing: {method: best_fit, length: 512, overlong: drop}
transforms:
  - next_token
  - {kind: sequence_layout, layout: document_zigzag, shards: 2}
