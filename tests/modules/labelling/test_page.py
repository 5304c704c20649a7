"""The page of `label` and `view` in a real browser, and what its server refuses."""

import io
import json
import signal
import socket
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import Image

from rangeseg import Segmenter
from rangeseg.modules.labelling.page.scene import OBSTACLE, SCORED, SET_BY_USER, WRONG
from tests.helpers import read_points, wait_for
from tests.page import browser_tab, drag, press, serving, settled
from tests.sensors import Spinner, points_of, rosette

pytestmark = pytest.mark.slow

# A name that would be markup, a script or a formula if it were not kept as text.
AWKWARD = '<img src=x onerror="alert(1)">=1+1'
MIDDLE = np.array([695, 320])  # of the cloud, on the screen


def picture(tab):
    settled(tab)
    clip = {"x": 300, "y": 60, "width": 790, "height": 520}
    return np.array(Image.open(io.BytesIO(tab.screenshot(clip=clip))).convert("RGB")).astype(int)


def pixels_of(image, colour):
    return int((np.abs(image - colour).max(2) < 12).sum())


def journal(folder):
    return [json.loads(line) for line in (folder / "clicks.jsonl").read_text().splitlines()[1:]]


def test_clicks_strokes_and_classes_outlast_a_reload_and_a_kill(street, tmp_path, cli):
    command = ["label", street, "-o", tmp_path / "out"]
    with browser_tab() as tab:
        with serving(*command) as server:
            tab.goto(server.address)
            settled(tab)
            first = server.colours()
            assert pixels_of(picture(tab), (255, 0, 255)) > 5000  # starter's road
            tab.mouse.click(*MIDDLE.tolist())
            assert "Choose a class first" in tab.inner_text("#message")

            tab.fill("#new-name", AWKWARD)
            press(tab, "Enter", "t")
            new = json.loads(server.ask("state"))["classes"][-1]
            assert tab.inner_text("li.chosen .name") == AWKWARD and not tab.query_selector("img")

            tab.mouse.move(100, 20)
            plain = picture(tab)
            tab.mouse.move(*MIDDLE.tolist())
            lightened = 0.45 * np.array(new["colour"]) + 0.55 * 255
            wait_for(lambda: pixels_of(picture(tab), lightened) > pixels_of(plain, lightened), 30)
            counts = []
            for tool, way in {
                "q": [(0, 0)],
                "w": [(-120, 20), (-40, -30)],
                "e": [(60, -60), (200, -60), (200, 60), (60, 60)],
            }.items():
                press(tab, tool)
                drag(tab, *(MIDDLE + way).tolist())
                now = server.colours()
                is_set = now["flags"] & SET_BY_USER > 0
                assert (now["class"][is_set] == 17).all() and (
                    now["class"] == 17
                ).sum() > is_set.sum()
                counts.append(is_set.sum())
            assert 1 == counts[0] < counts[1] - 20 < counts[2] - 100
            assert pixels_of(picture(tab), new["colour"]) > pixels_of(plain, new["colour"]) + 500

            press(tab, "z", "z", "Control+z")
            assert np.array_equal(server.colours()["class"], first["class"])
            press(tab, "y", "y", "Control+Shift+z")
            assert np.array_equal(server.colours(), now)

            tab.dblclick("li[data-id='10'] .name")
            tab.keyboard.type("vehicle 1")
            press(tab, "Enter")
            tab.reload()
            settled(tab)
            assert tab.inner_text("li[data-id='10'] .name") == "vehicle 1"
            assert "strokes: 3" in tab.inner_text("#accuracy")
            assert "another job" in cli(*command, code=2)

        # The server has been killed. The page says so, and shows nothing that is not saved.
        press(tab, "2", "t")
        before = picture(tab)
        drag(tab, MIDDLE.tolist())
        assert "has stopped" in tab.inner_text("#message") and np.array_equal(picture(tab), before)
        assert "no labels yet" in cli("init", "out", "-o", "mine", code=2)

        with serving(*command) as server:
            tab.goto(server.address)
            settled(tab)
            assert np.array_equal(server.colours(), now)
            tab.click("#finish")
            assert "labelled 12 scans" in server.ended()
    done = [action["do"] for action in journal(tmp_path / "out")]
    assert done == ["class", "click", "paint", "paint", *["undo"] * 3, *["redo"] * 3, "class"]
    assert any(new["id"] in np.fromfile(path, "<u4") for path in tmp_path.glob("out/labels/*"))


def test_the_views_and_the_questions(street, tmp_path):
    with browser_tab() as tab, serving("label", street, "-o", tmp_path / "out") as server:
        tab.goto(server.address)
        whole = picture(tab)
        seen = [whole]
        for key in ("m", "m", "m"):
            press(tab, key)
            seen.append(picture(tab))
            assert tab.inner_text("#legend") and not pixels_of(seen[-1], (255, 0, 255))
        assert len({image.tobytes() for image in seen}) == 4

        press(tab, "m", "7", "h")  # the road is hidden, and then no lasso takes it
        assert not pixels_of(picture(tab), (255, 0, 255))
        before = server.colours()["class"]
        press(tab, "2", "e")
        drag(tab, (320, 80), (1080, 80), (1080, 560), (320, 560))
        is_set = server.colours()["flags"] > 0
        assert is_set.sum() > 1000 and not (before[is_set] == 7).any()
        press(tab, "z", "7", "h", "2")
        tab.fill("#cut", "0.2")
        drag(tab, (320, 80), (1080, 80), (1080, 560), (320, 560))
        assert 0.3 < server.dots()[server.colours()["flags"] > 0, 4].max() <= 0.52
        press(tab, "z")
        tab.fill("#cut", "1")

        tab.mouse.move(*MIDDLE.tolist())
        press(tab, "f", ".", ".")
        assert tab.inner_text("#title") == "street: 000002"
        assert pixels_of(picture(tab), (255, 255, 255)) > pixels_of(whole, (255, 255, 255)) + 5000
        drag(tab, (320, 80), (1080, 80), (1080, 560), (320, 560))
        assert [at["scan"] for at in journal(tmp_path / "out")[-1]["at"]] == ["000002"]
        press(tab, "z", "f", "n")
        assert np.abs(picture(tab) - whole).mean() > 10

        press(tab, "k")
        for key in ("7", "Space", "9"):
            tab.mouse.move(*(MIDDLE + 3).tolist())
            assert "what is in the ring" in tab.inner_text("#message")
            assert not pixels_of(picture(tab), (255, 0, 255)) and not tab.inner_text("#accuracy")
            press(tab, "m", key)
        press(tab, "k")
        assert "by 2 random points" in tab.inner_text("#accuracy")
        assert [action.get("id") for action in journal(tmp_path / "out")[-3:]] == [40, None, 50]
        assert np.array_equal(server.colours()["class"], before)

        server.process.send_signal(signal.SIGINT)
        assert "by 2 random points" in server.ended()


def test_every_foreign_or_faulty_request_is_refused(street, tmp_path):
    opener = tmp_path / "opener"
    opener.write_text(
        f"#!/bin/sh\necho $1 > {tmp_path}/part && mv {tmp_path}/part {tmp_path}/url\n"
    )
    opener.chmod(0o700)
    with serving("label", street, "-o", tmp_path / "out", BROWSER=str(opener)) as server:
        address = urlsplit(server.address)
        root, port = address.path, address.port

        def status(path, body=None, **headers):
            connection = HTTPConnection("127.0.0.1", port)
            connection.request("GET" if body is None else "POST", path, body, headers)
            return connection.getresponse().status

        listeners = psutil.Process(server.process.pid).net_connections()
        assert {each.laddr.ip for each in listeners} == {"127.0.0.1"}
        click = b'{"do": "click", "dot": 5, "id": 10}'
        assert status(root) == status(root, Host=f"localhost:{port}") == 200
        for path in ("/", "/state", f"{root[:-2]}/state", f"{root[:-1]}x/state", "/%C3%A4/state"):
            assert status(path) == 403
        assert status("/act", click) == status("/finish", b"") == 403
        assert status(root, Host=f"rebound.example:{port}") == status(root, Host="127.0.0.1") == 403
        for origin in ("http://other.example", "null", f"http://127.0.0.1:{port + 1}"):
            assert status(f"{root}act", click, Origin=origin) == 403
            assert status(f"{root}dots", Origin=origin) == 403
        for path in ("../server.py", "..%2Fserver.py", "static/main.js", "clicks.jsonl", "act"):
            assert status(root + path) == 404
        assert status(f"{root}act", b" " * 2_000_001) == 413
        for path in ("state?tile=1", "dots?frame=12", "dots?tile=-1", "taken?dot=99999999"):
            assert status(root + path) == 400
        for body in (
            *(b"", b"[", b'{"do": "delete"}', b'{"do": "click", "dot": 5}'),
            *(click.replace(b"5", b"-5"), click.replace(b"10", b"7")),
            b'{"do": "paint", "dots": "AAAA", "id": 10}',
            b'{"do": "answer", "question": 3, "id": 10}',
            *(b'{"do": "class", "name": "%s"}' % name for name in (b" ", b"CAR", b"x" * 101)),
        ):
            assert status(f"{root}act", body) == 400
        assert status(f"{root}act", b'{"do": "undo"}') == 200 and not journal(tmp_path / "out")
        assert status(f"{root}act", click, Origin=f"http://127.0.0.1:{port}") == 200

        # The browser's command line holds a token that works only once.
        wait_for((tmp_path / "url").exists)
        invitation = urlsplit((tmp_path / "url").read_text().strip()).path
        assert invitation != root and [status(invitation), status(invitation)] == [302, 403]


def test_a_port_that_is_taken_is_refused(cli, street):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        text = cli("label", street, "-o", "out", "--port", taken.getsockname()[1], code=2)
    assert "is not free" in text and not Path("out").exists()


def test_view_shows_the_models_labels_obstacles_and_errors(street, tmp_path):
    points = read_points(street / "velodyne/000003.bin")
    segmenter, true = Segmenter.load("starter"), np.fromfile(street / "labels/000003.label", "<u4")
    with browser_tab() as tab, serving("view", street) as server:
        ids = np.array([entry["id"] for entry in json.loads(server.ask("state"))["classes"]])
        shown = server.colours("frame=3")
        assert np.mean(ids[shown["class"]] == segmenter(points)) > 0.97
        assert np.mean((shown["flags"] & OBSTACLE > 0) == segmenter.obstacles(points)) > 0.97
        assert (shown["flags"] & SCORED).all()
        assert np.array_equal(shown["flags"] & WRONG > 0, ids[shown["class"]] != true & 0xFFFF)
        with pytest.raises(OSError, match="400"):
            server.ask("act", do="click", dot=1, id=10)

        tab.goto(server.address)
        settled(tab)
        assert not tab.is_visible("#undo")
        press(tab, "m", "m")
        assert "wrong" in tab.inner_text("#legend")
        with tab.expect_download() as download:
            press(tab, "p")
        saved = np.array(Image.open(download.value.path()).convert("RGB")).astype(int)
        assert saved.shape[1] == 2800 and pixels_of(saved[:-100], (225, 40, 30)) > 1000
        assert pixels_of(saved[-64:], (225, 40, 30)) > 1000  # in its legend


@pytest.mark.parametrize("output", ["predicted", "predicted.mcap"])
def test_view_takes_the_labels_of_an_output(cli, street, trained, output):
    cli("predict", trained, street, "-o", output)
    expected = Segmenter.load(trained)(read_points(street / "velodyne/000003.bin"))
    with serving("view", output, "--poses", street / "poses.txt") as server:
        ids = np.array([entry["id"] for entry in json.loads(server.ask("state"))["classes"]])
        assert np.array_equal(ids[server.colours("frame=3")["class"]], expected)
        server.ask("finish", do="finish")
        server.ended()


def test_view_refuses_true_labels_of_other_classes(cli, street):
    text = cli("view", street, "--classes", "road=1", "car=2", code=2)
    assert "which no class has" in text and "--classes" in text


@pytest.mark.parametrize(
    "scan_of",
    [Spinner().scan, lambda seed: rosette(seed, 24_000)],
    ids=["sixteen beams", "solid state"],
)
def test_scans_without_a_drive_are_shown_one_by_one(tmp_path, scan_of):
    (scans := tmp_path / "scans").mkdir()
    for seed in range(2):
        (scans / f"place{seed}").mkdir()
        points_of(scan_of(seed)).tofile(scans / f"place{seed}/<b>0.bin")
    with browser_tab() as tab, serving("label", scans, "-o", tmp_path / "out") as server:
        tab.goto(server.address)
        settled(tab)
        press(tab, "PageDown", "f")
        assert tab.inner_text("#tile") == "Tile 2 of 2"
        assert tab.inner_text("#title") == "scans: place1/<b>0"
        assert 0.02 < np.mean(picture(tab).min(2) < 250) < 0.9
        tab.click("#finish")
        server.ended()
    assert len(list(tmp_path.glob("out/labels/place?/*.label"))) == 2
