"""One figure of a result, to show in a notebook or to save."""

import os
from pathlib import Path

from normlab.core.errors import InputError
from normlab.core.paths import user_path
from normlab.core.store.files import replacing
from normlab.reporting.figure import Figure, Spec, svg_to_png
from normlab.reporting.paper import to_pdf


class Plot:
    def __init__(self, figure: Figure) -> None:
        self._figure = figure
        self.name, self.title, self.caption = figure.name, figure.title, figure.reading

    def save(self, path: str | os.PathLike[str]) -> Path:
        """As .svg or .png, or as .pdf at a column's width with bands for the seeds."""
        file = user_path(path)
        writers = {
            ".svg": lambda: self._figure.to_svg().encode(),
            ".png": lambda: svg_to_png(self._figure.to_svg()),
            ".pdf": lambda: to_pdf(self._figure),
        }
        if file.suffix.lower() not in writers:
            raise InputError(f"Cannot save a figure as {file.name}. Use .svg, .png or .pdf.")
        with replacing(file) as partial:
            partial.write_bytes(writers[file.suffix.lower()]())
        return file

    def to_vega_lite(self) -> Spec:
        """The specification with its data, to restyle."""
        if not self._figure.panels:
            raise InputError(f"The figure {self.name} is a drawing. Use its save(path).")
        return self._figure.sheet()

    def _repr_svg_(self) -> str:
        return self._figure.to_svg()

    def __repr__(self) -> str:
        return f"<normlab figure {self.name!r}: {self.title}>"
