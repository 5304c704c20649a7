"""`rangeseg.evaluate` gives in Python what the command prints and writes."""

import json

import pytest

from rangeseg import UserError, evaluate


def test_a_model_and_its_predictions(trained, streets, cli, tmp_path, capsys):
    cli("predict", trained, "-o", "out")
    for source in (str(trained), "out"):
        printed = cli("evaluate", source, "--json", "s.json", "--overwrite")
        scores = evaluate(source)
        assert scores == json.loads((tmp_path / "s.json").read_text())
        assert f"{scores}\n" == printed and not capsys.readouterr().out

    (tmp_path / "out/rangeseg.json").unlink()
    foreign = evaluate("out", data=streets, overrides={"name": "theirs"})
    assert (foreign["iou"], foreign["data"], foreign["width"]) == (scores["iou"], "theirs", None)


def test_its_arguments(trained):
    scores = evaluate(trained, split="train", overrides={"post.method": "none"}, device="cpu")
    assert (scores["scans"], scores["seen_data"], scores["post_processing"]) == (10, True, "none")
    with pytest.raises(UserError, match="Did you mean 'train'"):
        evaluate(trained, split="trian")
