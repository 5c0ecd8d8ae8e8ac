# yaml-language-server: $schema=schema.json
# GPT pre-training on raw text. For a Megatron corpus, use {format: megatron, path: its/prefix}.
seed: 0
batch_size: 16
sources:
  web: {format: text, path: data/sample/text}
tokenizer: openai-community/gpt2
packing: {method: concat, length: 256}
transforms: [next_token]
