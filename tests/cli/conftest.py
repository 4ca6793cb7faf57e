import json

import pytest

from tests.training.launching import command


@pytest.fixture
def ask(capsys):
    def answer(*words):
        capsys.readouterr()
        command(*words, "format=json")
        return json.loads(capsys.readouterr().out)

    return answer


@pytest.fixture
def refusal(capsys):
    def message(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            command(*words)
        output = capsys.readouterr()
        assert (exit.value.code, output.out) == (1, "")
        return output.err

    return message
