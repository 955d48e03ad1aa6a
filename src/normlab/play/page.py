"""The page: its controls' stops, its guided path and its chart."""

from typing import Any

from normlab.core.labels import cell_label
from normlab.core.spec import PLACEMENT
from normlab.model.placements.built_in import BUILT_IN
from normlab.play.settings import LONGEST_TEXT, SHORTEST_TEXT, STEPS
from normlab.reporting.diagram import ROADS_CAPTION
from normlab.reporting.figure import BLUE, DASHES, VERMILION, Figure, Line, quantity, tooltip
from normlab.reporting.line_layout import line_layers
from normlab.reporting.lines import baseline_layers
from normlab.reporting.page import templates

_STOPS = {
    "rate": [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1],
    "depth": [1, 2, 4, 6, 8, 12, 16, 24],
    "warmup": [0, 10, 20, 40, 70, 100, 140, 200, 300, "auto"],
}
_MAP = {"rate": [2.5e-4, 1e-3, 4e-3, 0.016, 0.064, 0.25], "depth": [2, 4, 8, 16, 24]}
# With 12 blocks, post-norm escapes in about one seed of 16.
_PRE = {"placement": "pre", "depth": 16, "rate": 4e-3, "warmup": 0}
_POST = _PRE | {"placement": "post"}
_WARMED = _POST | {"warmup": 140}

GUIDE: list[dict[str, Any]] = [
    {
        "title": "See it fail",
        "sides": [_PRE, _POST],
        "text": [
            "Two small transformers are learning to guess the next piece of a text. The loss is "
            "how wrong they are, so down is good. The grey line is what you get by knowing only "
            "how common each piece is, without reading.",
            "They differ in one thing: where they put the norm, a step that rescales numbers to a "
            "standard size. The right one has it where the first transformer did, in 2017. Watch "
            "which of them gets under the grey line.",
        ],
    },
    {
        "title": "See where the input is lost",
        "sides": [_PRE, _POST],
        "paused": True,
        "text": [
            "Both are paused. The blue bars show how much of the input is left after each block. "
            "Press Step six times, and they shrink in both. Then press Go on: on the left they "
            "come back, and on the right they fade away towards the top.",
            "Each block soon adds large numbers that ignore the input. Post-norm then shrinks "
            "everything to make room, the input too, in block after block. The correction that "
            "comes back down, in orange, fades in the same way. So it cannot learn its way out.",
        ],
    },
    {
        "title": "Mend it with warmup",
        "sides": [_WARMED, _POST],
        "text": [
            "Now both are post-norm. The left one warms up: it starts with tiny updates, and "
            "reaches its full learning rate after 140 steps. Its large numbers grow slowly, so it "
            "has time to learn to use its input. This is the 2017 recipe.",
            "Once the right one has collapsed, press its Rescue. Or drag the left one's rate far "
            "up while it runs, and see what warmup cannot prevent.",
        ],
    },
    {
        "title": "Mend it by moving the norm",
        "sides": [_WARMED, _PRE],
        "text": [
            "The right one still has no warmup, but its norm has moved off the main road, onto "
            "the side roads. The yellow bands are gone. Its input may be drowned out for a while, "
            "but nothing shrinks it, so it can come back.",
            "Two different changes have mended the same failure.",
        ],
    },
    {
        "title": "What was the warmup for?",
        "sides": [_WARMED | {"depth": 2}, _POST | {"depth": 2}],
        "text": [
            "Post-norm again, with warmup and without, but with only 2 blocks. Is the warmup "
            "still needed? Press squares of the map to try other rates and depths. Warmup decides "
            "only within a window: under it both learn, and over it neither does.",
            "So warmup was making up for other choices: a norm on the main road, many blocks and "
            "a high rate. When a recipe has a step that nobody can explain, ask which other "
            "choice it is compensating for.",
        ],
    },
]
_LINES = [
    Line(f"{side}{remark}", colour, DASHES[2 * bool(remark)])
    for remark in ("", ", undone")
    for side, colour in (("left", BLUE), ("right", VERMILION))
]


def render_play() -> str:
    placements = {name: cell_label({PLACEMENT: name}) for name in BUILT_IN}
    given = {"guide": GUIDE, "stops": _STOPS, "map": _MAP, "steps": STEPS, "chart": _chart()}
    given |= {"placements": placements, "longestText": LONGEST_TEXT}
    shown = {"shortest_text": SHORTEST_TEXT, "lines": _LINES[:2], "roads_caption": ROADS_CAPTION}
    return templates().get_template("play.html").render(given=given, **shown)


def _chart() -> dict[str, Any]:
    """The chart of the losses. The script gives it its data, and the ends of its loss axis."""
    x = quantity("step", "step", scale={"domain": [0, STEPS]}, axis={"tickCount": 8})
    ends = [{"expr": "low"}, {"expr": "high"}]
    y = quantity("loss", "loss", scale={"domain": ends, "nice": False}, axis={"tickCount": 5})
    tips = tooltip(series="side", step="step", loss="loss", rate="rate")
    curves = line_layers(_LINES, [], x, y, tips, "attempt") | {"data": {"name": "curves"}}
    baseline = baseline_layers([], y) | {"data": {"name": "baseline"}}
    limits = [{"name": "low", "value": 3}, {"name": "high", "value": 7.5}]
    panel = {"height": 190, "params": limits, "layer": [baseline, curves]}
    return Figure("loss", "", "", [panel]).for_page()[0]
