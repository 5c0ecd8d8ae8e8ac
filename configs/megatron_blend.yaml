# yaml-language-server: $schema=schema.json
# Megatron-LM's GPT samples in its exact order. docs/migrate/megatron.md maps its flags to these keys.
# At real scale, for example: batch_size 1024, length 4096, samples 244140625 (10^12 tokens).
batch_size: 16                # --global-batch-size
remainder: drop
sources:
  blend:
    format: megatron_blend
    data_path: [0.3, data/sample/megatron/short, 0.7, data/sample/megatron/long]
    split: "90,10,0"
    part: train
    samples: 16000            # --train-iters times --global-batch-size
    length: 256               # --seq-length
    seed: 1234
    eod: 256
    eod_mask_loss: true
    reset_position_ids: true
tokenizer: bytes              # What the sample was tokenised with. It changes no row.
