"""Where the ledger lies, and what it keeps."""

import pytest

from rangeseg.common import ledger


@pytest.mark.parametrize("value", ["", "state", "./state"])
def test_a_state_folder_counts_only_if_it_is_absolute(tmp_path, monkeypatch, value):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", value)
    assert ledger.folder() == tmp_path / ".local/state/rangeseg"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / value))
    assert ledger.folder() == tmp_path / value / "rangeseg"


def test_a_user_without_a_home_is_warned_and_gets_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setattr("os.path.expanduser", str)  # as for a user whom the system does not know
    ledger.remember("key", "value")
    assert "XDG_STATE_HOME" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_entries_are_found_while_other_jobs_add_theirs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    path = tmp_path / "rangeseg" / ledger.NAME
    for value in ("1 2", "3"):
        ledger.remember("a", value)
    assert path.read_text() == "\na 1 2;\na 3;"
    for piece, values in (("\nb 4", []), ("5;\nc", ["45"]), ("\nb 6;", ["45", "6"])):
        with path.open("a") as file:
            file.write(piece)
        assert ledger.recall("b") == values
    path.write_text("\nb 7;")
    assert (ledger.recall("a"), ledger.recall("b")) == ([], ["7"])
