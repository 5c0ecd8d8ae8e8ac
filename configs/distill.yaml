# yaml-language-server: $schema=schema.json
# Distillation from a teacher's top-k logits, which were stored with the ids. They become [B, L, k] fields.
seed: 0
batch_size: 16
sources:
  taught: {format: arrow, path: data/sample/teacher, keep_columns: [teacher_ids, teacher_logits]}
packing: {method: concat, length: 128}
transforms: [next_token]
