# yaml-language-server: $schema=schema.json
# Direct preference optimisation on packed pairs: segment 2k + 1 is chosen, and 2k + 2 rejected.
# At real scale: the model's own tokenizer, a batch_size of about 32, length 4096 and max_segments 32.
seed: 0
batch_size: 8
sources:
  preferences: {format: json, path: data/sample/pairs, pairs: true}
tokenizer:
  path: bytes
  chat_template: "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
packing: {method: best_fit, length: 256, max_segments: 8, overlong: truncate}
transforms: [next_token]
