"""Tables of text, divided by commas, semicolons or tabs."""
