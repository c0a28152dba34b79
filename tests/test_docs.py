"""Every example in the README, the docs and the docstrings runs, and the public API is documented."""

import annotationlib
import ast
import doctest
import importlib
import inspect
import re
import shlex
import sys
import tomllib
import types
from pathlib import Path

import pytest
from conftest import TESTS, wait_for_process

import reinforce_jax as rj
from reinforce_jax.experiment.config.settings import SETTINGS
from reinforce_jax.experiment.experiment import Experiment

ROOT, PACKAGE = TESTS.parent, Path(rj.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
CODE_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
MIN_DESCRIPTION_WORDS = 3


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if re.search("```python|\nreinforce-jax ", page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
@pytest.mark.slow
def test_page_examples_run(page, cli, python, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "example", example := types.ModuleType("example"))
    for language, file_name, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if file_name:
            (tmp_path / file_name).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("reinforce-jax "):
                    cli(*shlex.split(line, comments=True)[1:])
        elif "rj.configure(" in code:  # needs a process in which JAX is not yet initialised
            wait_for_process(python("-c", code))
        elif language == "python":
            exec(code, vars(example))


def test_docstring_examples_run():
    names = [name for name, path in MODULES.items() if ">>>" in path.read_text("utf-8")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and all(result.attempted and not result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_entries(markdown, first_header):
    """Map each documented name to the cells of its row, in the tables whose first column is `first_header`.

    A row documents the identifiers that begin the code spans of its first cell, if its last cell describes them.
    """
    entries = {}
    for rows in re.findall(rf"^\| {first_header} \|.*\n\|[-| ]+\n((?:\|.*\n?)+)", markdown, re.MULTILINE):
        for row in rows.splitlines():
            cells = [cell.strip() for cell in row[1:-1].split("|")]
            prose = re.sub(r"`.*?`|\]\(.*?\)", "", cells[-1])
            if len(re.findall(r"[A-Za-z]+", prose)) >= MIN_DESCRIPTION_WORDS:
                entries |= dict.fromkeys(re.findall(r"`(\w+)[^`]*`", cells[0]), cells)
    return entries


def test_a_mention_without_a_description_is_not_an_entry():
    markdown = inspect.cleandoc("""
        A sentence that mentions `in_prose` in passing.

        | Name | Description |
        |---|---|
        | `described(argument)`, `module.Member` | Computes something from `in_description`. |
        | `empty` | |
        | `only_code` | `one`, `two`, `three` |
        | `only_link` | [See](another-page.md#some-heading) |

        | Method | Description |
        |---|---|
        | `in_another_table` | Has the name of a function. |
    """)
    assert find_entries(markdown, "Name").keys() == {"described", "module"}


def test_every_public_name_has_an_entry():
    entries = find_entries((ROOT / "docs/api.md").read_text("utf-8"), "Name")
    assert set(rj.__all__) - entries.keys() == set()


def test_every_setting_has_an_entry_with_its_default():
    entries = find_entries((ROOT / "docs/command-line.md").read_text("utf-8"), "Setting")
    assert entries.keys() == SETTINGS.keys()
    config = rj.Config()
    for name, (_, default_cell, _) in entries.items():
        expected = getattr(config, name)
        if default_cell:
            documented = tomllib.loads(f"value = {default_cell.strip('`')}")["value"]
            assert documented == (list(expected) if isinstance(expected, tuple) else expected), name
        else:
            assert expected in (None, "", {}), name


def test_no_layer_imports_a_higher_layer():
    layers = ["utils", "core", "environments", "compiler", "networks", "rollouts", "estimation", "agents"]
    layers += ["experiment", "routing", "cli", "__init__", "__main__"]
    for name, path in MODULES.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("reinforce_jax"):
                imported_layer = max(layers.index(f"{node.module}.{alias.name}".split(".")[1]) for alias in node.names)
                assert imported_layer <= layers.index(name.split(".")[1]), f"{name} imports {node.module}"


def find_public_callables():
    members = {name: getattr(rj, name) for name in rj.__all__}
    for module in (rj.networks, rj.routing):
        members |= {name: getattr(module, name) for name in module.__all__}
    members |= dict(inspect.getmembers(rj.baselines, lambda member: inspect.getmodule(member) is rj.baselines))
    members |= {"Box": rj.spaces.Box, "Discrete": rj.spaces.Discrete}
    for cls in (rj.Agent, Experiment):
        members |= {f"{cls.__name__}.{name}": value for name, value in vars(cls).items() if inspect.isfunction(value)}
    return {name: value for name, value in members.items() if callable(value) and not re.search(r"(^|\.)_", name)}


def get_signature(member):
    return inspect.signature(member, annotation_format=annotationlib.Format.STRING)


def test_docstrings_describe_every_argument():
    missing = {}
    for name, member in find_public_callables().items():
        if member in (rj.Agent, rj.Config, rj.Metrics, rj.State):  # each field is described at its definition
            continue
        docstring = " ".join(base.__doc__ or "" for base in getattr(member, "__mro__", [member]))
        for argument in get_signature(member).parameters.keys() - {"self", "parent", "name", "spaces"}:
            if not re.search(rf"`\**{argument}\b|\b{argument}(, \w+)*:", docstring):
                missing.setdefault(name, []).append(argument)
    assert missing == {}


def test_docstrings_describe_every_return_value():
    missing = [
        name
        for name, member in find_public_callables().items()
        if not inspect.isclass(member)
        and get_signature(member).return_annotation != "None"
        and not re.search(r"^Returns:(\n)? +\S", inspect.getdoc(member) or "", re.MULTILINE)
    ]
    assert missing == []
