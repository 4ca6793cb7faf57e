"""Paths as people type them on the command line, and secrets that must not be written down."""

import base64
import functools
import http.server
import json
import logging
import os
import threading
from unittest import mock

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from aligner_data import ConfigError, DataConfig
from aligner_data.cli.overrides import rewrite_overrides
from aligner_data.config.stored import with_secrets, without_secrets
from tests.training.launching import column, command

SECRET = "hunter2+/x"
PASSWORD = "hunter2pw"
ROWS = "".join(f'{{"prompt": "{n} + 1 =", "completion": " {n + 1}"}}\n' for n in range(12))
QUICK = ["data.global_batch_size=4", "data.validation=null", "trainer.output_dir=run", "data.tokenizer=builtin"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def as_hydra_reads(word):
    value = OverridesParser.create().parse_override(word).value()
    return OmegaConf.to_container(OmegaConf.create({"value": value}), resolve=True)["value"]


@pytest.mark.parametrize(
    "name",
    [
        "données.jsonl",
        "数据 1.jsonl",
        "a,b.jsonl",
        "a, b.jsonl",
        "chats (1).jsonl",
        "it's.jsonl",
        "lang=en",
        "[old] a.jsonl",
        "a[1]#&;\\é",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--multirun"]])
def test_a_file_is_found_by_its_name_as_typed(tmp_path, name, flags):
    (tmp_path / name).touch()
    assert as_hydra_reads(rewrite_overrides([f"data.train={name}", *flags])[0]) == name


@pytest.mark.parametrize(
    "word",
    [
        "data.seed=1,2",
        "data.train=[a,b]",
        "data.train='a,b'",
        "~data.seed",
        "data.seed=range(3)",
        "+x={a:1}",
        "to=${run}",
    ],
)
def test_an_override_that_hydra_understands_is_left_alone(word):
    assert rewrite_overrides([word, "-m"]) == [word, "-m"]


@pytest.mark.parametrize("words", [["chats.jsonl"], ["data.train=my", "chats.jsonl"]])
def test_a_word_with_no_key_is_told_the_form(refusal, words):
    assert "chats.jsonl is not of the form KEY=VALUE" in refusal("prepare", *words)


def test_an_override_that_cannot_be_read_is_not_repeated_and_the_advice_works():
    with pytest.raises(ConfigError, match="single quotes") as refusal:
        rewrite_overrides(["data.train={path:é,storage_options:{secret:hunter2}}"])
    assert "hunter2" not in str(refusal.value)
    assert as_hydra_reads(str(refusal.value).split('"')[1]) == ["données 1.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("+data.blend.a.storage_options.secret=hunter2,=", "hunter2,="),
        ("data.tokenizer_kwargs={token:hunter2,revision:main}", {"token": "hunter2", "revision": "main"}),
        ("data.train=https://host/a.jsonl?sig=hunter2&b=1,2", "https://host/a.jsonl?sig=hunter2&b=1,2"),
        ("data.validation=['ftp://me:hunter2@host/a',b]", ["ftp://me:hunter2@host/a", "b"]),
        (
            "data.decontaminate={path:'s3://b/é',storage_options:{k:{p:hunter2,n:8642,t:true}},split:null}",
            {"path": "s3://b/é", "storage_options": {"k": {"p": "hunter2", "n": 8642, "t": True}}, "split": None},
        ),
    ],
)
def test_hydra_gets_a_secrets_value_but_not_its_text(word, value):
    (rewritten,) = rewrite_overrides([word])
    assert "hunter2" not in rewritten
    assert "8642" not in rewritten
    assert as_hydra_reads(rewritten) == value


def test_a_stored_config_loses_its_logins_and_keeps_all_that_decides_the_samples():
    text = "https://host/help?topic=1"
    kept = {"system": text, "transform": {"_target_": "m.f", "token": "<x>"}, "records": [{"token": text}]}
    data = {
        "blend": {
            "token": {"path": ["https://me:pw@host/a?sig=1"], "storage_options": {"key": "k"}, **kept},
            "hub": {"records": {"_target_": "datasets.load_dataset", "token": "t"}},
        },
        "tokenizer_kwargs": {"token": "t", "revision": "main"},
        "chat_template_kwargs": {"token": text},
    }
    assert without_secrets(data) == {
        "blend": {
            "token": {"path": ["https://host/a"], **kept},
            "hub": {"records": {"_target_": "datasets.load_dataset"}},
        },
        "tokenizer_kwargs": {"revision": "main"},
        "chat_template_kwargs": {"token": text},
    }
    assert with_secrets(without_secrets(data), data) == data
    assert with_secrets({"train": "https://host/b"}, {"train": "https://host/a?sig=1"}) == {"train": "https://host/b"}


@pytest.mark.parametrize("flags", [["--cfg", "job"], ["--cfg", "all", "--resolve"], ["--info", "config"]])
def test_a_printed_config_hides_the_secrets_of_a_file_and_of_an_override(tmp_path, capsys, caplog, monkeypatch, flags):
    # Under --info, Hydra sets the root logger up anew. Both fixtures put back what they found.
    caplog.set_level(logging.root.level)
    monkeypatch.setattr(logging.root, "handlers", [])
    words = [
        *config_file(tmp_path, f"me:{PASSWORD}@example.invalid/a.jsonl"),
        f"+data.tokenizer_kwargs.token={PASSWORD}",
    ]
    command("prepare", *words, *flags)
    printed = capsys.readouterr().out
    assert "hunter2" not in printed
    assert "example.invalid/a.jsonl" in printed
    assert "global_batch_size: 16" in printed


def test_a_login_is_hidden_also_where_it_is_all_that_is_printed(tmp_path, capsys):
    command("prepare", *config_file(tmp_path, "example.invalid/a"), "--cfg=job", "-p", "data.train.storage_options")
    assert capsys.readouterr().out == "***\n"


def test_a_configs_repr_hides_its_secrets():
    source = {"path": f"s3://me:{PASSWORD}@b/a.jsonl?sig={PASSWORD}", "storage_options": {"secret": SECRET}}
    config = DataConfig(blend={"a": source}, tokenizer_kwargs={"token": SECRET}, chat_template=source["path"])
    assert "hunter2" not in f"{config} {config!r}"
    assert "b/a.jsonl" in repr(config)
    assert config.blend["a"]["storage_options"] == {"secret": SECRET}


@pytest.mark.parametrize(
    "word",
    ["data.chat_template={}", "data.validation_sets={}", "{}", "data.train= {}", "--config-dir={}", "data.seed={}"],
)
def test_no_mistake_repeats_a_urls_password(capsys, address, word):
    with pytest.raises(SystemExit):
        command("prepare", "data.tokenizer=builtin", word.format(f"http://wrong:{PASSWORD}@{address}?b={PASSWORD}"))
    assert "hunter2" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_run_with_awkward_names_trains_and_is_shown(tmp_path, capsys):
    (tmp_path / "données, v2.jsonl").write_text(ROWS)
    command("train", *QUICK, "data.train=données, v2.jsonl", "trainer.output_dir=été, 1", "trainer.max_steps=1")
    command("show", "run=été, 1", "step=1", "format=json")
    shown = [[sample["source"], sample["row"]] for sample in json.loads(capsys.readouterr().out)]
    assert [shown] == column(tmp_path / "été, 1", "global_sample_ids")


class BehindALogin(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        basic = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if self.headers.get("Authorization") in (SECRET, basic) or self.path.endswith(f"?sig={PASSWORD}&v=1"):
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "rows.jsonl").write_text(ROWS)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(BehindALogin, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/rows.jsonl"
        server.shutdown()


def assert_no_secret_in(folder, printed):
    assert "hunter2" not in printed
    assert [path for path in folder.rglob("*") if "hunter2" in path.name] == []
    assert [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def config_file(folder, address):
    source = {"path": f"http://{address}", "storage_options": {"headers": {"Authorization": SECRET}}}
    (folder / "mine.yaml").write_text(json.dumps({"defaults": ["sft", "_self_"], "data": {"train": source}}))
    return ["--config-dir", folder, "--config-name", "mine"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["override", "file", "password", "query"])
def test_a_run_behind_a_login_resumes_and_is_inspected_and_no_file_holds_the_login(
    tmp_path, tmp_path_factory, capsys, address, way
):
    login = {
        "override": [f"data.train={{path:'http://{address}',storage_options:{{headers:{{Authorization:{SECRET}}}}}}}"],
        "file": config_file(tmp_path_factory.mktemp("configs"), address),
        "password": [f"data.train=http://me:{PASSWORD}@{address}"],
        "query": [f"data.train=http://{address}?sig={PASSWORD}&v=1"],
    }[way]
    writing_here = ["data.cache_dir=cache", "hydra.output_subdir=.hydra"]
    for steps in (1, 2):
        command("train", *login, *QUICK, *writing_here, f"trainer.max_steps={steps}")
    assert (tmp_path / ".hydra" / "config.yaml").exists()
    command("show", *login, "run=run", "step=2", "format=json")
    _, second = column(tmp_path / "run", "global_sample_ids")
    command("find", *login, "run=run", f"row={second[0][1]}", "format=json")
    printed = capsys.readouterr()
    shown, found = map(json.loads, printed.out.splitlines())
    assert ([[sample["source"], sample["row"]] for sample in shown], found["steps"]) == (second, [2])
    assert_no_secret_in(tmp_path, printed.out + printed.err)
    if way == "override":
        with pytest.raises(SystemExit):
            command("show", "run=run", "step=2")
        assert "The run had a login for data.train" in capsys.readouterr().err
        command("find", "run=run", "row=0", f"+data.train.storage_options.headers.Authorization={SECRET}")


@pytest.mark.slow
def test_submitits_logs_outlive_the_command_and_hold_no_login(tmp_path, tmp_path_factory, capsys, address):
    login = config_file(tmp_path_factory.mktemp("configs"), address)
    command("prepare", *login, *QUICK, "--multirun", "hydra/launcher=submitit_local")
    (log,) = tmp_path.glob("multirun/*/*/.submitit/*/*.out")
    assert "train" in log.read_text()
    assert_no_secret_in(tmp_path, "".join(capsys.readouterr()))
