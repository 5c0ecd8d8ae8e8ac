"""Turns a record's content into tokens and labels. Start at `records.encode_records`.

    record -columns-> its kind of content -texts-> text, and its trained spans -tokenizing-> ids and labels

For a conversation, the middle step reads the messages (`conversation`) and renders them (`chat/`). `pairs`
and `images` add a step on either side of `tokenizing`. Records of token ids go through `stored_ids` instead.
"""
