# An export of jax_pretrain_data, in format 2.
batch_size: 4
packing:
  length: 64
  method: best_fit
  overlong: drop
seed: 5
sources:
  data/0:
    format: prepared
    path: "${config}/data_0"
tokenizer:
  chat_template: "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt\
    \ %}a:{% endif %}"
  path: bytes
transforms:
- kind: next_token
