import json

import pytest

from sim2real_calib.cli.main import main


def test_the_short_plan_is_told_to_sweep(capsys):
    assert main(["grade", "--plan", "short"]) == 0
    printed = capsys.readouterr().out
    assert "± offset" in printed
    assert "Sweep the joints that carry weight" in printed


def test_a_bag_is_graded_as_json(virtual_bag, capsys):
    assert main(["grade", str(virtual_bag), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["information"]["payload"]["unit"] == "kg"
    assert document["advice"] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either logs or a --plan"),
        (["log.csv", "--plan", "full"], "either logs or a --plan"),
        (["--plan", "long"], "no plan 'long'"),
        (["missing.csv"], "missing.csv"),
    ],
)
def test_bad_input_is_named(arguments, cause, capsys):
    assert main(["grade", *arguments]) == 2
    assert cause in capsys.readouterr().err
