import json
import re
from collections.abc import Callable, Iterator

import pytest

from tests.inspect.browser import Browser, find_chromium
from tests.inspect.workspace import HOSTILE, Workspace

Opener = Callable[..., Browser]

CRITICAL = [217, 45, 32]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    if not (program := find_chromium()):
        pytest.skip("needs Chromium")
    browser = Browser(program, tmp_path_factory.mktemp("chromium"))
    yield browser
    browser.close()


@pytest.fixture
def open_page(space: Workspace, chromium: Browser) -> Iterator[Opener]:
    def opened(*arguments: str) -> Browser:
        space.troupe("trace", *arguments, "--html=page.html")
        chromium.open(space.folder / "page.html")
        return chromium

    yield opened
    assert chromium.seen("Runtime.exceptionThrown") == []
    assert chromium.seen("Log.entryAdded") == []
    requests = [event["request"]["url"] for event in chromium.seen("Network.requestWillBeSent")]
    assert requests == [(space.folder / "page.html").as_uri()]


def pixels_of(page: Browser, color: list[int]) -> int:
    count: int = page.evaluate(f"""{{
        const {{ width, height }} = timeline.canvas;
        const pixels = timeline.pen.getImageData(0, 0, width, height).data;
        let count = 0;
        for (let at = 0; at < pixels.length; at += 4) {{
            count += {color}.every((value, channel) => pixels[at + channel] === value);
        }}
        return count;
    }}""")
    return count


@pytest.mark.parametrize("trace", ["data.json", "pipeline.json"])
def test_shows_the_report_and_the_critical_path(
    space: Workspace, open_page: Opener, trace: str
) -> None:
    page = open_page(trace)
    printed = " ".join(space.troupe("trace", trace).stdout.split())
    assert page.text("#summary") in printed
    assert page.text(".finding").splitlines()[0] in printed
    for title in ("Where the step goes", "Critical path", "Waits", "Collectives"):
        assert title in page.text("#tables")
    assert pixels_of(page, CRITICAL) > 500


def test_a_click_shows_a_firing(space: Workspace, open_page: Opener) -> None:
    events = json.loads((space.folder / "pipeline.json").read_text())["traceEvents"]
    firings = [e for e in events if e.get("cat") == "actor" and (e["pid"], e["tid"]) == (1, 0)]
    wanted = max((e for e in firings if "micro_batch" in e["args"]), key=lambda e: e["dur"])
    page = open_page("pipeline.json")
    start, end = 1000 * wanted["ts"], 1000 * (wanted["ts"] + wanted["dur"])
    page.evaluate(f"timeline.show({{ start: {start}, end: {end} }}, 1)")
    canvas = page.box("#timeline")
    x = page.evaluate(f"timeline.xOf({(start + end) / 2})")
    y = page.evaluate("model.rows.find((row) => row.rank.rank === 1).top + 5")
    page.click_at(canvas["x"] + x, canvas["y"] + y)
    assert page.text("#details h2") == wanted["name"]
    where = "rank 1, compute stream, step {step}, micro-batch {micro_batch}"
    assert where.format(**wanted["args"]) in page.text("#details")
    assert f"of '{wanted['args']['register']}'" in page.text("#details")
    page.click("#details button")
    assert page.text("#details h2") != wanted["name"]


def test_zooms_and_moves(open_page: Opener) -> None:
    page = open_page("data.json")
    length = page.evaluate("timeline.length")
    page.click("#zoom-in")
    assert page.evaluate("timeline.length") == pytest.approx(length / 2)
    start, canvas = page.evaluate("timeline.start"), page.box("#timeline")
    for action, x in (("mousePressed", 600), ("mouseMoved", 700), ("mouseReleased", 700)):
        page.mouse(action, x, canvas["y"] + 60)
    assert page.evaluate("timeline.start") < start
    page.click("#all-steps")
    assert page.evaluate("timeline.length") > length


def test_finds_names_and_keeps_them_text(open_page: Opener) -> None:
    page = open_page("data.json")
    page.type("#search", "no such name")
    assert page.text("#matches") == "0 matches"

    page = open_page("data.json", f"--actor={HOSTILE}")
    page.type("#search", "ONERROR")
    assert int(page.text("#matches").split()[0]) >= 2 * 6
    page.press("Enter")
    assert re.fullmatch(r"\d+ of \d+", page.text("#matches"))
    assert HOSTILE in page.text("#details")
    assert HOSTILE in page.text("#tables")
    assert page.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_shows_a_comparison_and_an_empty_trace(space: Workspace, open_page: Opener) -> None:
    assert "B / A" in open_page("data.json", "pipeline.json").text("#tables")
    assert "is empty" in space.run("--trace=empty.json", "--trace_steps=99:").stderr
    assert "no whole step" in open_page("empty.json").text("#summary")


def test_a_full_trace_costs_a_frame_no_more_than_its_pixels(
    space: Workspace, open_page: Opener
) -> None:
    notices = space.run("--ranks=2", "--steps=1300", "--trace=long.json", "--trace_ops").stderr
    assert "the trace is full after step" in notices
    page = open_page("long.json")
    assert page.evaluate("model.rows.flatMap((row) => row.spans).length") > 200_000
    page.type("#search", "layer")
    page.click("#all-steps")
    rectangles = page.evaluate("""{
        let count = 0;
        timeline.pen.fillRect = () => ++count;
        timeline.draw();
        return count;
    }""")
    assert 1000 < rectangles < 4 * page.evaluate("model.rows.length * timeline.width")
