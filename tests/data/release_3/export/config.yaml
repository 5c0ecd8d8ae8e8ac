# An export of jax_pretrain_data, in format 2.
batch_size: 4
holdout: 0.25
micro_batch:
  balance: attention
  regroup: 4
  size: 1
packing:
  length: 16
  method: concat
seed: 5
sources:
  data/0:
    format: prepared
    path: "${config}/data_0"
    exclude: "${config}/exclude/0-gone.jsonl"
    packing:
      shuffle_documents: true
    where:
      copy:
        absent: true
  data/1:
    format: prepared
    path: "${config}/data_1"
steps: 40
tokenizer:
  chat_template: "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt\
    \ %}a:{% endif %}"
  path: bytes
transforms:
- kind: next_token
