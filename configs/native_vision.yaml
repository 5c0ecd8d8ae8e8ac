# yaml-language-server: $schema=schema.json
# Conversations whose images keep their shapes, as Gemma 4 takes them, on a small budget of placeholders.
# The byte tokenizer has no image token, so its <mask> stands in. docs/guides/images.md has Gemma 4's settings.
seed: 0
batch_size: 8
sources:
  shapes: {format: json, path: data/sample/vision/varied/conversations.json}
tokenizer:
  path: bytes
  chat_template: "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
image_tokens: {token: "<mask>", count: 6, native: gemma4, before: "[", after: "]"}
packing: {method: best_fit, length: 192, max_images: 6}
transforms:
  - next_token
  - patch_image
  - {kind: normalize_image, mean: 0.5, std: 0.5}
