"""The manual's site: ``make docs``."""

import inspect
import re
import tomllib
from pathlib import Path

from sphinx.util import logging

project = "jaxopt_notes"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
myst_heading_anchors = 3
add_module_names = False
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"

RECURRING = tomllib.loads(Path(__file__).with_name("arguments.toml").read_text("utf-8"))


def with_every_argument(app, what, name, obj, options, lines):
    """Complete a function's Args and Returns. An argument that nothing describes is a warning."""
    if what not in ("function", "method"):
        return
    module, known = obj.__module__.removeprefix("jaxopt_notes."), {}
    for title, table in RECURRING.items():
        if module.startswith(tuple(title.split(" "))):
            known |= table

    ends = (i for i, line in enumerate(lines) if re.search("^Args:|^Returns:|https:|>>>", line))
    start = end = next(ends, len(lines))
    if "Args:" in lines:
        end = [*lines, ""].index("", start)
    prose, block = " ".join(lines[:start]), "\n".join(["", *lines[start + 1 : end]])
    own = {
        argument: " ".join(text.split())
        for names, text in (entry.split(":", 1) for entry in re.split(r"\n    (?=\w)", block)[1:])
        for argument in names.split(", ")
    }
    entries = []
    for argument in inspect.signature(obj).parameters:
        is_in_prose = re.search(rf"``[^`]*\b{argument}\b[^`]*``", prose)
        if text := own.get(argument) or known.get(argument) or (is_in_prose and "See above."):
            entries.append(f"    {argument}: {text}")
        elif argument != "self":
            logging.getLogger(__name__).warning(f"nothing describes {argument} of {name}")
    sections = ["", "Args:", *entries] * bool(entries)
    is_usual = what == "function" and "Returns:" not in lines and "returns" in known
    lines[start:end] = [*sections, *["", "Returns:", f"    {known.get('returns')}"] * is_usual, ""]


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
    app.connect("autodoc-process-docstring", with_every_argument, priority=50)
    app.connect("autodoc-process-docstring", with_plain_formulas, priority=100)
    app.connect("autodoc-process-signature", as_it_is_called)
