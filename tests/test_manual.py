"""The README, the docs and the examples, run as a new user would run them."""

import os
import re
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Other tests run these, on several ranks or with a smaller model.
RUN_ELSEWHERE = ("sft_trainer.py", "accelerate_loop.py", "fsdp_resume.py", "images_sft.py")
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in RUN_ELSEWHERE]
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?^```(bash|python)\n((?s:.*?))^```$", re.MULTILINE)
# A new process spends seconds on importing torch, so the shell hands a plain command to the test's own process, which
# answers with nothing but its success. A command in the background, in a pipe or in $(...) gets a real process.
HAND_OVER = """
aligner-data() {{
    if ((BASH_SUBSHELL)); then exec aligner-data "$@"; fi
    {{ printf '%s\\0' "$PWD" "$@"; echo; }} >&{requests}
    read -r
}}
"""


def runnable(page):
    return [(language, code) for excuse, language, code in BLOCK.findall(page.read_text()) if not excuse]


def run_in_shell(code):
    from tests.training.launching import command

    reading, writing = os.pipe()
    script = ["bash", "-euo", "pipefail", "-c", HAND_OVER.format(requests=writing) + code]
    with subprocess.Popen(script, stdin=subprocess.PIPE, pass_fds=[writing]) as shell, os.fdopen(reading) as requests:
        os.close(writing)
        for request in requests:
            folder, *words, _ = request.split("\0")
            assert Path(folder).samefile(Path.cwd())
            command(*words)
            os.write(shell.stdin.fileno(), b"\n")
    assert shell.returncode == 0, code


@pytest.fixture(autouse=True)
def installed_command(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """For each hub name in the pages, a folder with the builtin tokenizer: beside a tiny model, or Qwen3's template."""
    from aligner_data import DataModule
    from aligner_data.training.model import load_model

    chat, reasoning = tmp_path_factory.mktemp("chat"), tmp_path_factory.mktemp("reasoning")
    tokenizer = DataModule.from_config({"train": "builtin:sft", "tokenizer": "builtin"}).tokenizer
    tokenizer.save_pretrained(chat)
    shutil.copytree(chat, reasoning, dirs_exist_ok=True)
    (reasoning / "chat_template.jinja").write_text((files("trl") / "chat_templates" / "qwen3.jinja").read_text())
    load_model("tiny", tokenizer, 2048).save_pretrained(chat)
    return {"HuggingFaceTB/SmolLM2-135M-Instruct": chat, "Qwen/Qwen3-0.6B": reasoning, "my-bucket": "bucket"}


@pytest.fixture
def users_data(page, tmp_path, monkeypatch):
    """What a page takes its reader to have: a file of chats, or a bucket of them."""
    monkeypatch.chdir(tmp_path)
    chats = files("aligner_data.bundled") / "sft.jsonl"
    if page.name == "README.md":
        shutil.copy(chats, "chats.jsonl")
    if page.name != "recipes.md":
        yield
        return
    from tests.files.servers import s3_server

    Path("chats").mkdir()
    shutil.copy(chats, "chats")
    with s3_server() as server:
        server.upload(tmp_path / "chats")
        for variable, option in {"S3_ENDPOINT": "endpoint_url", "S3_KEY": "key", "S3_SECRET": "secret"}.items():
            monkeypatch.setenv(variable, server.options[option])
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_in_order(page, users_data, stand_ins):
    names = {"__name__": "snippet"}
    for language, code in runnable(page):
        for name, stand_in in stand_ins.items():
            code = code.replace(name, str(stand_in))
        if language == "bash":
            run_in_shell(code)
        else:
            exec(compile(code, str(page), "exec"), names)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}" not in PAGES[0].read_text()] == []
