"""A condition on any of timm's backbones."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

import pdiff
from pdiff import Frozen, load_weights, read_weights, require_backbone


class TimmFeatures(pdiff.Condition):
    """A frozen backbone's features of the first frame, as skips and a semantic vector."""

    name = "timm"
    steps = slice(0, 1)
    mean: Tensor
    std: Tensor

    class Options(pdiff.Options):
        backbone: str = Field("resnet18.a1_in1k", pattern=r"^[\w.-]+$")
        """Any name in `timm.list_models()`, with or without the tag of its weights."""
        stages: tuple[int, ...] = Field((0, 1, 2), min_length=1)
        """The feature maps to use, as timm's `out_indices`. The last goes through the memory."""
        weights: str | None = None
        """A safetensors or PyTorch file with timm's names. Null downloads the backbone's own."""
        pretrained: bool = True
        """False keeps the random initial weights, as a control."""
        memory: pdiff.Choice[pdiff.Memory] = pdiff.choose("patch")
        """Filters the last feature map, whose mean is the semantic vector."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        require_backbone(options.backbone)
        if options.weights and not options.pretrained:
            raise pdiff.RecipeError(f"'{self.name}' is given weights, but pretrained is false")
        try:
            network = self._create()
            self.backbone = Frozen(network)
            channels = network.feature_info.channels()
        except (RuntimeError, IndexError, AssertionError) as error:
            raise pdiff.RecipeError(
                f"'{options.backbone}' can't give the stages {list(options.stages)}: {error}"
            ) from error
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(network.pretrained_cfg[name]).view(-1, 1, 1))
        self.memory = options.memory.build(setup, channels[-1])

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        if not self.options.pretrained:
            return
        file, backbone = self.options.weights, self.options.backbone
        weights = read_weights(self.name, file, lambda: self._create(pretrained=True).state_dict())
        # timm's feature extractors wrap some backbones, and flatten the names of others.
        names = {
            variant: tensor
            for name, tensor in weights.items()
            for variant in (name, f"model.{name}", name.replace(".", "_", 1))
        }
        load_weights(self.backbone.network, names, backbone)

    def forward(self, patches: pdiff.Patches) -> pdiff.Guidance:
        network = self.backbone.network
        features = network(((patches.values[:, 0] + 1) / 2 - self.mean) / self.std)
        if getattr(network, "output_fmt", "NCHW") == "NHWC":
            features = [feature.permute(0, 3, 1, 2) for feature in features]
        recall = self.memory(features[-1], patches.places)
        semantic = recall.features.mean((2, 3))
        return pdiff.Guidance(skips=tuple(features), embedding=semantic, loss=recall.loss)

    def _create(self, pretrained: bool = False) -> Any:
        import timm

        name, setup = self.options.backbone, self.setup
        settings = {"features_only": True, "out_indices": self.options.stages}
        config = timm.get_pretrained_cfg(name) or timm.get_pretrained_cfg(name.split(".")[0])
        if config and config.fixed_input_size:
            settings["img_size"] = (setup.patch or setup.height, setup.patch or setup.width)
        return timm.create_model(name, pretrained=pretrained, **settings)
