# yaml-language-server: $schema=schema.json
# Conversations with images, packed. The byte tokenizer has no image token, so its <mask> stands in.
# docs/guides/images.md has the settings of real models.
seed: 0
batch_size: 8
sources:
  shapes: {format: json, path: data/sample/vision/conversations.json}
tokenizer:
  path: bytes
  chat_template: "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
image_tokens: {token: "<mask>", count: 4, before: "[", after: "]"}
packing: {method: best_fit, length: 192, max_images: 6}
transforms:
  - next_token
  - {kind: decode_image, size: 32, crop: stretch}
  - {kind: normalize_image, mean: 0.5, std: 0.5}
