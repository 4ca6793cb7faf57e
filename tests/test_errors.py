"""Messages hide secrets, and their advice can be pasted into a shell."""

import subprocess
import traceback
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from aligner_data import DataModule
from aligner_data.errors import ConfigError, hide_secrets, setting, show

URLS = [
    "https://me:SECRET@example.invalid/a.jsonl",
    " s3://me:SEC/RET SECRET@bucket/a.jsonl",
    "https://me:x@SECRET@example.invalid/a.jsonl",
    "https://SECRET@example.invalid/a.jsonl",
    "https://example.invalid:8080/a.jsonl?sig=SECRET&b=SECRET",
    "az://box/a.jsonl?sig=SECRET",
    "zip://b.jsonl::https://me:SECRET@example.invalid/a.jsonl",
    f"https://me:SECRET{'x' * 90}@example.invalid/a.jsonl",
]


@pytest.mark.parametrize("url", URLS)
def test_no_error_repeats_the_secret_of_a_url(url):
    for shown in (url, repr([url]), Path(url).absolute(), show(url), show({"a": Path(url)})):
        message = str(ConfigError(f"data.train={shown}, which is missing."))
        assert "SEC" not in message
        assert message.endswith(", which is missing.")
    assert "a.jsonl" in hide_secrets(url)


@pytest.mark.parametrize(
    "text",
    ["hf://datasets/a/b@main/x", "s3://b/part-?.jsonl", "http://host:80: ask me@host", "http://host: ask me@host"],
)
def test_other_text_stays(text):
    assert hide_secrets(text) == text


def test_advice_comes_through_a_shell_and_hydra_as_the_value_it_names(tmp_path):
    values = [
        "q",
        "$(touch x)",
        "`touch x`",
        'it\'s "a", b',
        "${oc.env:HOME}",
        r"\${a}\\",
        "1",
        "null",
        "é",
        ["a b", "c"],
    ]
    words = " ".join(setting("key", value) for value in values)
    printed = subprocess.run(f"printf '%s\\n' {words}", shell=True, cwd=tmp_path, capture_output=True, text=True).stdout
    overrides = OverridesParser.create().parse_overrides(printed.splitlines())
    assert [OmegaConf.create({"key": each.value()}).key for each in overrides] == values
    assert (setting("data.ignore", ["id"]), list(tmp_path.iterdir())) == ("'data.ignore=[id]'", [])


@pytest.mark.parametrize("key", ["chat_template", "tokenizer", "processor", "transform"])
def test_nor_does_the_traceback_show_a_secret_in_a_librarys_error(key, tmp_path):
    config = {"train": [{"text": "a"}], "tokenizer": "builtin", "cache_dir": str(tmp_path)}
    config[key] = "none://me:SECRET@localhost/a?sig=SECRET"
    with pytest.raises(ConfigError) as error:
        DataModule.from_config(config)
    assert "SECRET" not in "".join(traceback.format_exception(error.value))
