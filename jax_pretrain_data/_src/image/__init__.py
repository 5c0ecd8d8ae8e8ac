"""From the bytes of an image file to pixels of any size. Start at `decoding.open_picture`."""
