# yaml-language-server: $schema=schema.json
# Contrastive image-text training on TSV shards. At real scale: a batch_size of 4096 or more, size 224,
# scale [0.08, 1], policy rand-m9-mstd0.5-inc1, CLIP's tokenizer and length 77.
seed: 0
batch_size: 64
sources:
  pairs: {format: image_text_tsv, path: data/sample/images/train, class_sets: {shapes: 24}}
tokenizer: {path: bytes, bos_id: 257}
transforms:
  - {kind: decode_image, size: 32, crop: random, scale: [0.7, 1.0]}
  - {kind: augment_image, color_jitter: 0.2}  # The captions name colours, which a policy would change.
  - {kind: tokenize_text, length: 56}
  - {kind: normalize_image, erase_probability: 0.25, erase_mode: pixel}
