"""An `Encoder` for each kind of tokenizer. Start at `loading`."""
