# yaml-language-server: $schema=schema.json
# Fine-tuning on conversations. Whole records are packed into rows, and only the assistant's tokens are trained.
# At real scale, batch_size is about 128 and packing.length 4096.
seed: 0
batch_size: 8
sources:
  chat: {format: json, path: data/sample/chat}
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
packing: {method: best_fit, length: 512, overlong: drop}
transforms: [next_token]
