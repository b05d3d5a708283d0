"""How Sphinx builds the manual. `make docs` writes it into `site/`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = html_title = "interp"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generate_reference"]
html_theme = "furo"
html_show_copyright = html_copy_source = False

myst_heading_anchors = 4
# The notebooks are stored with their outputs, which `make tutorials` makes anew.
nb_execution_mode = "off"
nb_merge_streams = True

# Docstrings mark code with single backticks, as Markdown does.
default_role = "literal"
# Quoted values, such as "last", must be fit to copy into code.
smartquotes_action = "De"
autodoc_typehints = "none"
napoleon_use_param = napoleon_use_rtype = False
napoleon_use_ivar = True
