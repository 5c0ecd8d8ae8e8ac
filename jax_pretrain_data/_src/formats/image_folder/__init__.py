"""`format: image_folder`."""
