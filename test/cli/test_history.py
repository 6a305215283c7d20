import shutil

from sim2real_calib.cli.main import main
from sim2real_calib.drift.history import History


def test_a_damaged_folder_is_listed_beside_the_others(calibrated, tmp_path, capsys):
    history = History(tmp_path / "arm")
    history.offer(calibrated, [])
    shutil.copytree(calibrated, history.root / "torn")
    (history.root / "torn" / "calibration.json").write_text('{"format": 1, "joi')
    assert main(["history", str(history.root)]) == 0
    _, whole, torn, cause, _ = capsys.readouterr().out.splitlines()
    assert whole.startswith(f"* {history.current.name}")
    assert "°" in whole
    assert torn.split() == ["torn", "damaged"]
    assert "calibration.json is not a calibration" in cause
