"""The examples of the README and the tutorial run in the order in which they stand, on tiny models."""

import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
import short_runs
from typer.main import get_command

import tiny
from calinet_peft.cli import app

ROOT = Path(__file__).parents[2]
FAMILIES = {"google-t5/t5-small": "t5", "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.CHAT}
# The README speaks of these tables, and does not show them.
TABLES = {
    "firms.csv": "Name,Headquarters,Staff\nZorvia Mills,Arn,40\n",
    "more.csv": "subject,relation,object\nZorvia,capital,Arn\n",
}
ELSEWHERE = re.compile(r"--endpoint|\.gguf|^calinet push")  # these need llama.cpp, a server or the Hub
EXAMPLE = re.compile(r"^```(\w+)\n(.*?)^```|`(calinet \w+ [^`]+)`|`([\w-]+\.csv)`", re.DOTALL | re.MULTILINE)


@pytest.fixture
def follow(calinet, model_folder, monkeypatch):
    """Do what a page says, and return the commands that ran. A table is saved under the name last mentioned."""
    short_runs.smallest(monkeypatch)
    ran = []

    def local(text):
        for name, family in FAMILIES.items():
            text = text.replace(name, model_folder(family).as_posix()) if name in text else text
        return text

    def run(line):
        line = line.replace(" MODEL FACTS", " google-t5/t5-small FACTS").replace(" FACTS", " more.csv")
        line, _, redirected = line.partition(" > ")
        _, name, *arguments = shlex.split(local(line), comments=True)
        if ELSEWHERE.search(line):
            get_command(app).commands[name].make_context(name, arguments)  # which only parses them
            return ""
        if "-o" in arguments:  # some examples are alternatives to others
            shutil.rmtree(arguments[arguments.index("-o") + 1], ignore_errors=True)
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        done = calinet(name, *arguments)
        assert done.code in ((0, 1) if name == "test" else (0,)), f"{line}\n{done.err}"  # a random model fails tests
        if redirected:
            Path(redirected).write_text(done.out)
        ran.append(name)
        return done.out

    def follow(page):
        table = printed = ""
        for language, block, command, mentioned in EXAMPLE.findall((ROOT / page).read_text("utf-8")):
            table = mentioned or table
            if language == "csv":
                Path(table).write_text(block)
            elif language == "json":
                assert printed == block
            elif language == "python":
                exec(local(block), {})
            for line in re.split(r"\n| && ", block if language == "sh" else command):
                printed = run(line) if line.startswith("calinet ") else printed
        return set(ran)

    return follow


def test_the_readme(follow):
    Path("examples").mkdir()
    header_and_two_facts = (ROOT / "examples/facts.csv").read_text("utf-8").splitlines(keepends=True)[:3]
    for name, text in (TABLES | {"examples/facts.csv": "".join(header_and_two_facts)}).items():
        Path(name).write_text(text, "utf-8")
    assert follow("README.md") >= {"calibrate", "ask", "facts", "merge", "assess", "evaluate", "explain", "probe"}
    assert Path("report.html").is_file()


def test_the_tutorial(follow):
    assert follow("docs/tutorial.md") >= {"facts", "calibrate", "ask", "chat", "test", "merge"}
    assert Path("merged/model.safetensors").is_file()


def test_the_contributors_page_names_only_files_that_exist():
    named = re.findall(r"`([\w./]+(?:\.py|/))`", (ROOT / "docs/contributing.md").read_text("utf-8"))
    homes = (ROOT, ROOT / "calinet_peft", ROOT / "calinet_peft/facts/readers")
    assert named
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []
