"""The manual's site: ``make docs``."""

import inspect
import re

project = "jaxopt_notes"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"


def with_plain_formulas(app, what, name, obj, options, lines):
    """In prose, bars and stars belong to formulas. Paragraphs of code stay as they are."""
    is_code = False
    for index, line in enumerate(lines):
        is_code = line.lstrip().startswith(">>>") or (is_code and bool(line))
        if not is_code:
            lines[index] = re.sub(r"(``.*?``)|([|*])", lambda m: m[1] or "\\" + m[2], line)


def as_it_is_called(app, what, name, obj, options, signature, returned):
    """Annotations of arguments say how they are checked, which a reader does not need."""
    if signature is None or what not in ("function", "method", "class"):
        return None
    found = inspect.signature(obj)
    arguments = [
        x.replace(annotation=x.empty) for x in found.parameters.values() if x.name != "self"
    ]
    shown = str(inspect.Signature(arguments))
    result = "Transformation" if hasattr(obj, "definition") else returned
    return shown, re.sub(r"\b(\w+\.)+|~", "", result or "")


def setup(app):
    app.connect("autodoc-process-docstring", with_plain_formulas, priority=100)
    app.connect("autodoc-process-signature", as_it_is_called)
