"""Sphinx's settings. api.md has the command that builds the manual."""

from pygments.lexers.special import TextLexer
from sphinx.highlighting import lexers

import equi_export

project, release = "equi_export", equi_export.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Sphinx reads from the repository's root, so that the same links work in the site and in the Markdown.
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3
highlight_language = "text"
lexers["lammps"] = TextLexer()
lexers["mermaid"] = TextLexer()  # drawing a diagram would need a script from the network

default_role = "code"
napoleon_use_param = False  # so that arguments which share a description stay on one line
maximum_signature_line_length = 100
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch_sim"]  # it needs a newer Python than the rest

html_theme = "nature"
html_show_copyright = False
