import torch

import pdiff


class Example(pdiff.Extractor):
    """How each frame differs from a running background, which every stream has to itself."""

    name = "example"

    class Options(pdiff.Options):
        rate: float = 0.02
        """How much of each frame enters the background."""

    def initial_state(self) -> dict[str, torch.Tensor]:
        return {}

    def prepare(self, window: pdiff.Window) -> torch.Tensor:
        """The frames are one stream's, in order, and each comes once."""
        differences = []
        for frame in window.frames[:, -1]:
            background = window.state.get("background", frame)
            differences.append(frame - background)
            window.state["background"] = background.lerp(frame, self.options.rate)
        return torch.stack(differences)
