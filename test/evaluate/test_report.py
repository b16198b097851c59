import shutil
import tracemalloc
from dataclasses import replace
from typing import get_args

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from denseloop_ros.detector import LoopDetector
from denseloop_ros.evaluate.report import Report, collector, frame_log
from denseloop_ros.frame import Origin, Track
from denseloop_ros.keyframe import Keyframe, KeyframeOdometry, Motion
from denseloop_ros.result import ConfirmedLoop, Loop, Result, Stage
from denseloop_ros.sim import Drive

MARKUP = "</script><img src=x onerror=alert(1)><!-- $data &amp; \u2028é"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show_report(browser, tmp_path):
    """Yield a function that opens a report. Any error, dialog or request fails the test."""
    page, problems, path = browser.new_page(offline=True), [], tmp_path / "run.html"
    page.set_default_timeout(120_000)
    expect.set_options(timeout=60_000)
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))

    def open_report(report):
        report.write(path)
        page.goto(path.as_uri())
        return page, path

    yield open_report
    page.close()
    assert problems == []


def count_colors(page, canvas):
    return page.evaluate(
        """(id) => {
            const canvas = document.getElementById(id);
            const image = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            return new Set(new Uint32Array(image.data.buffer)).size;
        }""",
        canvas,
    )


def generate_results(frame_count, cameras=("",), lap=1000):
    """After the first lap, nine frames in ten are loops. Every thumbnail is different."""
    rng = np.random.default_rng(0)
    hashes = rng.integers(256, size=(lap, 128), dtype=np.uint8)
    jpeg = cv2.imencode(".jpg", rng.integers(256, size=(90, 120), dtype=np.uint8))[1].tobytes()
    points = rng.random((200, 4))

    def make_keyframe(index):
        origin = Origin(Track("", 0, cameras[index % len(cameras)]), index, index * 10**8)
        motion, thumbnail = (
            Motion(odometry=KeyframeOdometry(make_pose(index), 0, 0, 0)),
            jpeg + b"%d" % index,
        )
        return Keyframe(origin, index, hashes[index % lap], motion, thumbnail=thumbnail)

    def make_pose(index):
        return np.eye(4) + np.eye(4, k=3) * index

    for index in range(frame_count):
        query, match = make_keyframe(index), make_keyframe(max(index - lap, 0))
        stage = "loop" if index >= lap and index % 10 else ("geometry", "sequence")[index // 10 % 2]
        score = (0.5 if stage == "loop" else 0) + rng.random() / 2
        best = Loop(query.origin, match.origin, score, 30, points=points)
        yield Result(query.origin, stage, MARKUP, best, query, match, seconds={"network": 0.01})


def read_heading(page):
    page.wait_for_selector("#pair-panel[aria-busy=false]")
    return page.text_content("#pair-title")


def select_frame(page, id):
    page.fill("#find", str(id))
    return read_heading(page), page.text_content("#pair-note")


@pytest.fixture(scope="module")
def recorded_run():
    """A lap and a quarter, in which frame 11 repeats frame 10 and frame 20 is damaged."""
    drive, report, results = Drive(), Report("drive", threshold=0.5), []
    frames = [drive[i] for i in range(drive.lap_start(1.25))]
    frames[11] = replace(frames[10], id=11, stamp_ns=frames[11].stamp_ns)
    with LoopDetector(threads=1) as detector:
        results += detector.run(frames[:20] + frames[21:])
    for result in results:
        report.add(result)
    report.add_skipped_frame("", 20, "the JPEG is cut off")
    before = np.array([frame.odometry[:3, 3] for frame in frames])
    report.set_paths([frame.stamp_ns for frame in frames], before, before / 2)
    loops = [loop for result in results for loop in result.loops]
    assert len(loops) >= 5
    loops.sort(key=lambda loop: (-round(loop.chi_squared, 2), loop.query_id))
    return report, results, loops


def test_report_shows_loops_with_captions(show_report, recorded_run):
    report, results, loops = recorded_run
    page, _ = show_report(report)

    assert page.locator("dd").all_inner_texts()[:3:2] == [str(len(results)), str(len(loops))]
    page.locator("#rows tr").nth(2).click()
    assert read_heading(page) == f"Frame {loops[2].query_id}: a loop"
    assert page.locator("#captions span").all_inner_texts() == [
        f"Frame {loops[2].query_id}",
        f"Its match, frame {loops[2].match_id}",
    ]
    assert count_colors(page, "pair") > 5000
    plots = ("matrix", "timeline", "path-before", "path-after")
    assert min(count_colors(page, canvas) for canvas in plots) > 50
    before, after = page.evaluate("paths.map((path) => path.positions)")
    np.testing.assert_allclose(after, np.array(before) / 2, atol=1e-3)
    assert "ms" in page.inner_text("#times")
    page.select_option("#kind", "miss")
    assert ": stopped at " in read_heading(page)


def test_report_shows_outcome_of_typed_or_clicked_frame(show_report, recorded_run):
    report, results, loops = recorded_run
    page, _ = show_report(report)
    late_ids = {each.loop.query_id for result in results for each in result.late}
    for result in results[::5] + results[11:12]:
        title, note = select_frame(page, result.origin.id)
        assert title.startswith(f"Frame {result.origin.id}: ")
        assert ("a loop" in title) == any(loop.query == result.origin for loop in loops)
        reason = "it was confirmed later" if result.origin.id in late_ids else result.reason
        assert note.lower().startswith(reason.lower())
    assert title == "Frame 11: not a keyframe"
    assert select_frame(page, 20) == ("Frame 20: skipped", "The JPEG is cut off.")
    assert f"from 0 to {results[-1].origin.id}" in select_frame(page, 300)[1]

    keyframes = [result.origin.id for result in results if result.keyframe]
    for canvas, index in (("timeline", 0), ("timeline", 30), ("matrix", 7)):
        box = page.evaluate("(id) => getById(id).box", canvas)
        x = box["left"] + box["width"] * (index + 0.5) / len(keyframes)
        page.click(f"#{canvas}", position={"x": x, "y": box["top"] + box["height"] - 2})
        assert read_heading(page).startswith(f"Frame {keyframes[index]}: ")
    x, y = page.evaluate("paths[1].toPixels(paths[1].positions[30])")
    page.click("#path-after", position={"x": x, "y": y})
    assert read_heading(page).startswith(f"Frame {keyframes[30]}: ")


def test_report_restores_threshold_and_selection_on_back(show_report, recorded_run):
    report, _, loops = recorded_run
    page, _ = show_report(report)
    threshold = round(float(np.median([loop.score for loop in loops])), 3)
    remaining_scores = sorted(loop.score for loop in loops if loop.score >= threshold)
    page.fill("#threshold", str(threshold))
    page.select_option("#order", "weakest")
    weakest = read_heading(page)
    page.locator("#rows tr").nth(1).click()
    second = read_heading(page)

    page.goto("about:blank")
    for title in (second, weakest):
        page.go_back()
        expect(page.locator("#pair-title")).to_have_text(title)
        assert f" {len(remaining_scores)} of {len(loops)} loops remain" in page.inner_text(
            "#remaining"
        )
        assert page.input_value("#order") == "weakest"
        scores = [float(text) for text in page.locator("td:nth-child(3)").all_inner_texts()]
        assert scores == pytest.approx(remaining_scores[:10], abs=1e-3)


def test_report_works_by_keyboard_on_narrow_screen(show_report, recorded_run):
    report, _, loops = recorded_run
    page, _ = show_report(report)
    page.set_viewport_size({"width": 380, "height": 700})
    read_heading(page)
    focus_order = []
    for _ in range(11):
        page.keyboard.press("Tab")
        focus_order.append(
            page.evaluate("document.activeElement.id || document.activeElement.innerText")
        )
    controls = [
        "threshold",
        "zoom",
        "unzoom",
        "find",
        "points",
        "kind",
        "order",
        "previous",
        "next",
    ]
    assert focus_order == controls + [str(loop.query_id) for loop in loops[:2]]
    for key, loop in (("Enter", loops[1]), ("ArrowRight", loops[2])):
        page.keyboard.press(key)
        assert read_heading(page) == f"Frame {loop.query_id}: a loop"
        assert page.inner_text(":focus") == str(loop.query_id)
    page.press("#zoom", "Enter")
    assert page.evaluate("state.span < keyframes.length && isInMatrix(state.selected)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def build_revised_report():
    """Frame 5's loop is confirmed late, with another match. Those of 6 and 8 are retracted."""
    keyframes = [
        replace(result.keyframe, thumbnail=encode_flat_jpeg(20 * result.origin.id))
        for result in generate_results(10)
    ]

    def make_loop(query_id, match_id, chi_squared):
        query, match = keyframes[query_id], keyframes[match_id]
        loop = Loop(query.origin, match.origin, 0.7, 30, chi_squared=chi_squared)
        return ConfirmedLoop(loop, query, match)

    def make_result(stage, reason, candidate, **fields):
        return Result(candidate.query.origin, stage, reason, *candidate, **fields)

    report, late = Report("revised", threshold=0.5), make_loop(5, 1, 9.0)
    first_false, second_false = make_loop(6, 0, 2.0), make_loop(8, 3, 4.0)
    for result in (
        *(Result(each.origin, "search", "nothing older", keyframe=each) for each in keyframes[:5]),
        make_result("odometry", "frame 4 is too far", make_loop(5, 4, 80.0)),
        make_result("loop", "alike", first_false),
        make_result("loop", "alike", make_loop(7, 2, None), late=(late,)),
        make_result("loop", "alike", second_false),
        make_result("loop", "alike", make_loop(9, 4, 12.0), retracted=(first_false.loop,)),
    ):
        report.add(result)
    report.retract_loops([second_false.loop])
    path = [[index % 5, index // 5, 0] for index in range(10)]
    report.set_paths(np.arange(10) * 10**8, path, path)
    return report


def encode_flat_jpeg(gray_level):
    return cv2.imencode(".jpg", np.full((96, 128), gray_level, np.uint8))[1].tobytes()


def test_report_shows_late_and_retracted_loops_by_chi_squared(show_report):
    page, _ = show_report(build_revised_report())
    assert read_heading(page) == "Frame 8: a retracted loop"
    assert "rejected it in the last optimization" in page.text_content("#pair-note")
    assert page.locator("dd").all_inner_texts()[:4] == ["10", "10", "3", "2"]
    assert "3 of 3 loops remain" in page.inner_text("#remaining")
    assert "Near misses (0)" in page.text_content("#kind")
    assert [text.split("\t") for text in page.locator("#rows tr").all_inner_texts()] == [
        ["8", "3", "0.700", "30", "4.00", "retracted"],
        ["6", "0", "0.700", "30", "2.00", "retracted"],
        ["9", "4", "0.700", "30", "12.00", "accepted"],
        ["5", "1", "0.700", "30", "9.00", "accepted"],
        ["7", "2", "0.700", "30", "–", "accepted, untested"],
    ]
    assert "rejected it at frame 9" in select_frame(page, 6)[1]
    assert select_frame(page, 5) == (
        "Frame 5: a loop",
        "It was confirmed later, at frame 7. Its match is frame 1, with a score of 0.700 and "
        "30 inliers. The pose graph accepted it, with a chi-squared of 9.00.",
    )
    gray_levels = page.evaluate(
        """() => {
            const canvas = getById("pair"), { width, height } = canvas;
            const row = canvas.getContext("2d").getImageData(0, height / 2, width, 1).data;
            return [0.25, 0.75].map((fraction) => row[4 * Math.round(width * fraction)]);
        }"""
    )
    assert gray_levels == pytest.approx([100, 20], abs=2)

    for query_id, position in ((9, [4, 0.3]), (5, [0.2, 0.8]), (7, [2, 0.3])):
        x, y = page.evaluate("(position) => paths[0].toPixels(position)", position)
        page.click("#path-before", position={"x": x + 2, "y": y})
        assert read_heading(page) == f"Frame {query_id}: a loop"


def test_full_frame_log_does_not_hide_a_retraction(show_report, monkeypatch):
    monkeypatch.setattr(collector, "MAX_FRAME_LOG_BYTES", 1)
    monkeypatch.setattr(frame_log, "ROWS_PER_PAGE", 7)
    page, _ = show_report(build_revised_report())
    assert select_frame(page, 6)[0] == "Frame 6: a retracted loop"
    title, note = select_frame(page, 5)
    assert title == "Frame 5: a loop" and "frame 4" not in note


def test_long_report_stays_small_and_escapes_markup(show_report):
    report = Report(MARKUP, threshold=0.5)
    for result in generate_results(20_000, cameras=(MARKUP, "right")):
        report.add(result)
    path = [[0, 0, 0], [np.nan] * 3, [900, 500, 0]]
    report.set_paths([0, 0, 2 * 10**12], path, path)
    page, file = show_report(report)

    assert file.stat().st_size < 20_000_000
    page.select_option("#kind", "miss")
    page.select_option("#track", index=0)
    select_frame(page, 15000)
    assert page.locator("#rows tr").count() == 10
    for selector in ("#title", "#pair-title", "#pair-note", "#rows td", "#track", "#matrix-note"):
        assert MARKUP in page.text_content(selector)
    assert page.locator("img").count() == 0

    page.select_option("#track", label="right")
    title, note = select_frame(page, 15001)
    assert title == "Frame 15001 (right): a loop" and "frame 14001 (right)" in note
    assert "never reached the detector" in select_frame(page, 15002)[1]

    page.locator("#matrix").scroll_into_view_if_needed()
    box = page.locator("#matrix").bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 130)
    page.mouse.down()
    page.mouse.move(box["x"] + 240, box["y"] + 170)
    page.mouse.up()
    assert 1000 < page.evaluate("state.span") < 3000
    page.click("#unzoom")
    assert page.evaluate("state.span") == 20_000
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_report_without_keyframes_opens(show_report):
    report = Report("dark")
    report.add(Result(Origin(Track("", 0, ""), 0), "blank", "nothing to see"))
    page, path = show_report(report)
    page.click("#matrix")
    page.click("#timeline")
    page.goto(path.as_uri() + "#frame=x&track=9&kind=constructor&zoom=-4,,1e9&threshold=q")
    assert read_heading(page) == "Frame 0: not a keyframe"
    assert page.locator("dd").all_inner_texts()[:3] == ["1", "0", "0"]
    assert page.is_hidden("#path-panel")
    assert set(page.evaluate("Object.keys(STAGES)")) == {*get_args(Stage), "retracted"}


def test_report_memory_is_bounded_and_omissions_are_stated(show_report, monkeypatch):
    limits = {
        "MAX_KEYFRAMES": 100,
        "MAX_LOOPS": 100,
        "MAX_IMAGE_BYTES": 10**5,
        "MAX_FRAME_LOG_BYTES": 2000,
    }
    for name, limit in limits.items():
        monkeypatch.setattr(collector, name, limit)
    monkeypatch.setattr(frame_log, "ROWS_PER_PAGE", 100)
    report, memory_bytes = Report("long"), {}
    tracemalloc.start()
    for result in generate_results(3201, lap=100):
        report.add(result)
        if result.origin.id in (800, 3200):
            memory_bytes[result.origin.id] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert memory_bytes[3200] < 1.1 * memory_bytes[800]
    page, _ = show_report(report)
    assert "2,790 of 2,790 loops remain" in page.inner_text("#remaining")
    assert "report was full" in select_frame(page, 3001)[1]
