"""The manual is true: its code runs, its listings are the compiler's, and its links and messages exist."""

import ast
import os
import re
import runpy
from pathlib import Path

import pytest
import torch

import latebind
from latebind import _cli, _options, _triton
from latebind._pipeline import plan
from latebind._registration import compile_afresh
from latebind.codegen import cpp, triton
from latebind.lowering.frontend.whole_graph import lower_graph
from latebind.lowering.passes import optimise
from latebind.lowering.tensor_ir.interpreter import interpret
from latebind.lowering.tensor_ir.printer import program_text

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
TESTED_ELSEWHERE = {"mobile.md"}
SOURCES = [
    path
    for folder in ("backend", "codegen", "lowering", "runtime_ext")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".h", ".cpp")
]


def code_of(page):
    """A block that is not a program of its own, or needs a GPU, opens with "```python fragment"."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run(page, folder):
    script = folder / "model.py"  # Export reads the source of a function that decides on data.
    script.write_text(code_of(page))
    return runpy.run_path(str(script))


GUIDES = [page for page in PAGES if code_of(page) and page.name not in TESTED_ELSEWHERE]


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, tmp_path)


def stages_of(function, *args):
    stages = {}

    def record(name, program):
        stages[name] = program_text(program, locations=False)

    def compiler(graph, options, constant_inputs=()):
        stages["aten"] = re.sub(r";  .*|torch\.ops\.", "", graph.code).strip() + "\n"
        program = lower_graph(graph)
        record("lowered", program)
        optimise(program, after=record)
        stages["loops"] = cpp.print_program(program).loop_ir
        stages["cpp"] = cpp.print_program(program).source
        device = torch.device("cpu")
        stages["triton"] = triton.print_program(plan(graph, (), _triton.target_for(device)), device).source

        def call(arguments):
            return interpret(program, arguments)

        call._boxed_call = True
        return call

    torch.testing.assert_close(compile_afresh(function, _options.Options(), compiler)(*args), function(*args))
    return stages


def test_the_architecture_shows_each_stage_as_it_is(tmp_path):
    """Refresh with EXPECTTEST_ACCEPT=1, then check the words around each listing."""
    page = DOCS / "architecture.md"
    stages = stages_of(run(page, tmp_path)["mean_of_positive"], torch.randn(9))
    listings = stages | {
        "cpp kernel": re.search(r"^\S.* void \w+_0\(.*\n(?: .*\n|\n)+}\n", stages["cpp"], re.MULTILINE)[0],
        "cpp host": re.search(r"^void run\(.*\n(?: .*\n|\n)+}\n", stages["cpp"], re.MULTILINE)[0],
        "triton host": re.search(r"^def run\(.*\n(?: .*\n)+", stages["triton"], re.MULTILINE)[0],
    }
    marked = re.compile(r"(<!-- stage: ([\w ]+) -->\n```.*\n)(?s:.*?)(```)")
    current, count = marked.subn(lambda found: found[1] + listings[found[2]] + found[3], page.read_text())
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(current)
    assert count
    assert page.read_text() == current


def test_the_loop_ir_page_quotes_goldens():
    goldens = "".join(path.read_text() for path in (ROOT / "tests" / "codegen").glob("test_*_schedule.py"))
    listings = re.findall(r"```text\n((?:kernel|host).*?)```", (DOCS / "loop-ir.md").read_text(), re.DOTALL)
    assert listings
    assert [listing for listing in listings if listing not in goldens] == []


def test_the_architecture_names_every_pass():
    passes = [path.stem for path in (ROOT / "lowering" / "passes").glob("[!_]*.py")]
    page = (DOCS / "architecture.md").read_text()
    assert [name for name in passes if f"`{name}`" not in page] == []


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_lists_every_public_name_option_flag_and_variable():
    command_line = Path(_cli.__file__).read_text()
    variable = re.compile(r'(?:getenv|environ|environ\.get)[(\[]"(\w+)"')
    names = [
        *(f"latebind.{name}" for name in latebind.__all__),
        *(f"`{option}`" for option in _options._CHOICES),
        *(f"latebind {command}" for command in re.findall(r'add_parser\(\s*"([\w-]+)"', command_line)),
        *re.findall(r'"(--[\w-]+)"', command_line),
        *(name for path in SOURCES for name in variable.findall(path.read_text())),
    ]
    page = (DOCS / "api.md").read_text()
    assert [name for name in names if name not in page] == []


def strings_in(path):
    if path.suffix != ".py":
        return [path.read_text()]
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_the_errors_page_quotes_real_messages():
    """A message is quoted in the first column, with an ellipsis for each part that varies."""
    quoted = re.findall(r'^\| "(.*?)" \|', (DOCS / "errors.md").read_text(), re.MULTILINE)
    parts = [part.strip() for message in quoted for part in message.split("...")]
    strings = "\n".join(string for path in SOURCES for string in strings_in(path))
    assert parts
    assert [part for part in parts if part not in strings] == []
