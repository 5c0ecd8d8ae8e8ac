# yaml-language-server: $schema=schema.json
# GPT pre-training on flat tokens, read in place. For nanoGPT's OpenWebText, set ends_with to 50256, and
# the tokenizer to openai-community/gpt2.
seed: 0
batch_size: 16
sources:
  web: {format: tokens, path: data/sample/tokens/train.bin, dtype: uint16, ends_with: 256}
tokenizer: bytes  # What the sample was tokenised with, so that `show` prints text. It changes no row.
packing: {method: concat, length: 256}
transforms: [next_token]
