"""Gives the site the repository's layout, so that the top pages are in it, and links work as on GitHub."""

import pathlib

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = pathlib.Path(config.docs_dir).parent
    paths = [f"docs/{file.src_uri}" for file in files if file.src_dir == config.docs_dir]
    paths += ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"]
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    ours = [File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*ours, *of_theme])
