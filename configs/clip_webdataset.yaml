# yaml-language-server: $schema=schema.json
# CLIP on WebDataset shards, such as img2dataset writes. At real scale: a batch_size of 32768, size 224,
# and CLIP's tokenizer with length 77.
seed: 0
batch_size: 64
sources:
  pairs:
    format: webdataset
    path: data/sample/shards/{00000..00001}.tar
    where: {json.similarity: {min: 0.25}}
tokenizer: {path: bytes, bos_id: 257}
transforms:
  - {kind: decode_image, size: 32, crop: random, scale: [0.9, 1.0]}
  - {kind: tokenize_text, length: 32}
  - normalize_image
