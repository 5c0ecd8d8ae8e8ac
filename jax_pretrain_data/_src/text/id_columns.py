"""The columns that a record of token ids may have: those that are read, and those that are refused."""

# A token is trained only if each of these that the record has is 1 there.
TRAINED_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")
MASKS = ("attention_mask", *TRAINED_MASKS)
# These show whether a record is several sequences, packed. Within one, each changes by this much a token.
STEPS = {"position_ids": 1, "positions": 1, "segment_ids": 0, "document_ids": 0, "sequence_ids": 0}
PER_TOKEN = ("input_ids", "labels", "token_type_ids", *MASKS, *STEPS)
# So do these, by having more items than this.
PARTS = {"seq_lengths": 1, "seq_lens": 1, "doc_lens": 1, "cu_seqlens": 2}
NEXT_SENTENCE = ("next_sentence_label", "next_sentence_labels")
_OTHER_TARGETS = (
    "Store what is trained as `labels`, one for each token and unshifted, or do without it with "
    "`columns: {unused: its_name}`"
)
_NOT_TOKENS = "Only tokens can be packed, so remove the column or the record"
REFUSED = {
    **dict.fromkeys(("shift_labels", "targets", "target_ids", "decoder_input_ids"), _OTHER_TARGETS),
    **dict.fromkeys(("label_ids", "rejected_input_ids", "prompt_len", "prompt_length"), _OTHER_TARGETS),
    **dict.fromkeys(("masked_lm_labels", "masked_lm_positions", "masked_lm_ids"), _OTHER_TARGETS),
    **dict.fromkeys(
        ("mask", "input_mask", "loss_masks", "response_mask", "action_mask", "target_mask", "train_mask"),
        "Say what it means with `columns`, as in {loss_mask: its_name} or {attention_mask: its_name}",
    ),
    **dict.fromkeys(
        ("loss_weights", "loss_weight", "weights", "weight"),
        "Weights cannot be stored, but keep_columns can carry them to a transform of yours. If it holds a 0 "
        "or 1 for each token, set `columns: {loss_mask: its_name}`",
    ),
    **dict.fromkeys(
        ("images", "videos", "audios", "pixel_values", "pixel_values_videos", "input_features"), _NOT_TOKENS
    ),
}
# What the check `missing_columns` says of stored ids, after their place.
UNLABELLED = (
    "it holds ids without `labels` or a mask, so all would be trained, but others of the source have one. "
    "Add it, or give such records a source of their own."
)
READ_ID_COLUMNS = (*PER_TOKEN, *PARTS, *NEXT_SENTENCE)
ID_COLUMNS = (*READ_ID_COLUMNS, *REFUSED)

TOKEN_FIELDS = ("token_type_ids",)  # the columns that become fields of the same name
