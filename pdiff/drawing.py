"""A matplotlib figure that needs no window, and that a notebook draws inline."""

import warnings
from io import BytesIO
from typing import Any

from matplotlib import figure, rc_context

LINE = "#1f4e8c"
SHADE = "#f6c9c4"


class Figure(figure.Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        # Publishers refuse PDFs with Type 3 fonts.
        with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
            # matplotlib's own font lacks some scripts, and it would warn of every letter.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        content = BytesIO()
        self.savefig(content, format="png", dpi=110)
        return content.getvalue()
