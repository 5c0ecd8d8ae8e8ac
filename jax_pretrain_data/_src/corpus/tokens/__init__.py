"""Documents whose tokens are read by range: from a format's own files, or from the token cache."""
