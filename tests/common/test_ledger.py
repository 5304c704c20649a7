"""Where the ledger lies."""

import pytest

from rangeseg.common import ledger


@pytest.mark.parametrize("value", ["", "state", "./state"])
def test_a_state_folder_counts_only_if_it_is_absolute(tmp_path, monkeypatch, value):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", value)
    assert ledger.folder() == tmp_path / ".local/state/rangeseg"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / value))
    assert ledger.folder() == tmp_path / value / "rangeseg"
