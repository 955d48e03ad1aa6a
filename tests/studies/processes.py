"""What the tests that start real commands share."""

import sys
import time

_WITHOUT_PAINTING = """
import normlab.cli.main, normlab.reporting.figure, normlab.reporting.painter
normlab.reporting.figure.Figure.to_svg = lambda _: "<svg/>"
normlab.reporting.painter.svg_to_png = lambda _: b""
normlab.cli.main.main()
"""
# The command `normlab` without its figure files, which take seconds to draw.
UNPAINTED = [sys.executable, "-P", "-c", _WITHOUT_PAINTING]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
