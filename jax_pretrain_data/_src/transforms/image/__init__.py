"""What the image transforms share: decoding a batch, its slots, and the operations that augment."""
