# yaml-language-server: $schema=schema.json
# Evaluation for image_text.yaml: every pair once, in stored order, with nothing random. The last batch is
# filled with rows whose row_mask is false. For retrieval with several captions an image, add captions: 5.
# At real scale: size 224, CLIP's tokenizer and length 77.
shuffle: false
epochs: 1
batch_size: 64
sources:
  pairs: {format: image_text_tsv, path: data/sample/images/eval, class_sets: {shapes: 24}}
tokenizer: {path: bytes, bos_id: 257}
transforms:
  - {kind: decode_image, size: 32, crop: center}
  - {kind: tokenize_text, length: 56, pick: first}
  - normalize_image
