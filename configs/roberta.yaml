# yaml-language-server: $schema=schema.json
# RoBERTa-style pre-training on raw text: fresh masks every epoch, and no next-sentence task.
# Each piece of a long document gets its own [CLS] and [SEP]. At full scale: batch_size 8192, length 512.
seed: 0
batch_size: 16
sources:
  text: {format: text, path: data/sample/text}
tokenizer: google-bert/bert-base-uncased
packing: {method: best_fit, length: 128, overlong: split}
transforms:
  - {kind: mask_tokens, rate: 0.15, unit: word}
