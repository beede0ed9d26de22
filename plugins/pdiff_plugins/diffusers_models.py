"""Parts made of diffusers' networks: any U-Net as a denoiser, and an autoencoder's latents."""

import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from pydantic import JsonValue, model_validator
from torch import Tensor, nn

import pdiff

_CLASS = "_class_name"
_BATCHES_TO_MEASURE, _FRAMES_OF_A_BATCH = 16, 2


class NetworkOptions(pdiff.Options):
    """Which of diffusers' networks. The recipe holds all that is needed to build it."""

    default_network: ClassVar[str]

    pretrained: str | None = None
    """The name on the Hugging Face hub, or a folder, to start from. Null starts from random
    weights."""
    subfolder: str | None = None
    """Where the network lies in that, such as `unet` or `vae`."""
    network: str
    """The name of its class in diffusers. Default: the pretrained network's, or else the basic
    class."""
    config: dict[str, JsonValue] = {}
    """That class's arguments. With `pretrained` and no `network`, they change its own."""

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: Any) -> Any:
        """A saved recipe has both keys, so opening a model reads and downloads nothing."""
        if not isinstance(given, dict) or given.keys() >= {"network", "config"}:
            return given
        if not given.get("pretrained"):
            return {"network": cls.default_network} | given
        config = _published_config(str(given["pretrained"]), given.get("subfolder"))
        network = given.get("network") or config.get(_CLASS, cls.default_network)
        # Old files hold settings that the class has since dropped, and diffusers ignores them.
        known = inspect.signature(_network_class(network)).parameters
        config = {key: value for key, value in config.items() if key in known}
        return given | {"network": network, "config": config | dict(given.get("config") or {})}

    def build(self, **fixed: Any) -> Any:
        """With random weights."""
        network = _network_class(self.network)
        known = inspect.signature(network).parameters
        if unknown := sorted(set(self.config) - set(known)):
            advice = pdiff.suggest(unknown[0], known)
            raise pdiff.RecipeError(f"{self.network} has no argument '{unknown[0]}'. {advice}")
        with self.trying():
            return network(**(self.config | fixed))

    @contextmanager
    def trying(self) -> Iterator[None]:
        """diffusers refuses a bad configuration with exceptions of any kind."""
        try:
            yield
        except pdiff.PdiffError:
            raise
        except Exception as error:
            raise pdiff.RecipeError(f"{self.network} can't run as set: {error}") from error

    def weights(self) -> dict[str, Tensor]:
        """The pretrained ones, which diffusers brings up to date as it loads them."""
        assert self.pretrained
        try:
            network = _network_class(self.network).from_pretrained(
                _place(self.pretrained), subfolder=self.subfolder
            )
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise pdiff.ModelError(f"'{self.pretrained}' can't be loaded: {reason}") from error
        return dict(network.state_dict())


def _place(pretrained: str) -> str:
    return str(Path(pretrained).expanduser()) if pretrained.startswith("~") else pretrained


def _published_config(pretrained: str, subfolder: str | None) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    folder = Path(_place(pretrained))
    try:
        file = folder / (subfolder or "") / "config.json"
        if not folder.is_dir():
            file = Path(hf_hub_download(pretrained, file.name, subfolder=subfolder))
        return dict(json.loads(file.read_bytes()))
    except Exception as error:  # The hub's errors share no narrower class.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"the config.json of '{pretrained}' can't be read: {reason}") from error


def _network_class(name: str) -> Any:
    from diffusers import models

    offered = [known for known in dir(models) if known.startswith(("UNet2D", "Autoenc", "VQ"))]
    if name not in offered:
        raise pdiff.RecipeError(f"unknown network '{name}'. {pdiff.suggest(name, offered)}")
    return getattr(models, name)


class DiffusersUNet(pdiff.Denoiser):
    """Any of diffusers' 2D U-Nets. Conditions join its input, its time embedding and its skips.

    One that has cross-attention also attends to a token for each condition's embedding.
    """

    name = "diffusers-unet"

    class Options(NetworkOptions):
        default_network = "UNet2DModel"

    def __init__(self, options: Options, setup: pdiff.Setup, wiring: pdiff.Wiring) -> None:
        super().__init__(options, setup, wiring)
        if not _network_class(options.network).__name__.startswith("UNet2D"):
            raise pdiff.RecipeError(f"'{self.name}' needs a U-Net, and not {options.network}")
        if options.config.get("time_embedding_type", "positional") != "positional":
            raise pdiff.RecipeError(f"'{self.name}' needs time_embedding_type: positional")
        if options.pretrained and options.config.get("out_channels") != wiring.channels:
            raise pdiff.RecipeError(
                f"'{options.pretrained}' gives {options.config.get('out_channels')} channels, and "
                f"the target has {wiring.channels}"
            )
        channels = wiring.channels + sum(d.channels for d in wiring.declarations)
        self.unet = options.build(in_channels=channels, out_channels=wiring.channels)
        self.tokens = nn.ModuleDict()
        self.blank_token = None
        config = self.unet.config
        if width := config.get("encoder_hid_dim") or config.get("cross_attention_dim"):
            # With one token alone, attention would have nothing to choose between.
            self.blank_token = nn.Parameter(torch.randn(1, 2, width))
            for index, declaration in enumerate(wiring.declarations):
                if declaration.embedding:
                    self.tokens[str(index)] = nn.Linear(declaration.embedding, width)
        with options.trying():
            self._skips = self._find_skips(channels)
        embedding = self.unet.time_embedding.linear_2.out_features
        self.intake = pdiff.Intake(wiring, embedding, self._skips)

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        """The layers that bring conditions in start at zero, so as not to upset what it knows."""
        if not self.options.pretrained:
            return
        weights = self.options.weights()
        own, given = self.unet.conv_in.weight, weights["conv_in.weight"]
        if given.shape[1] == self.wiring.channels:
            blank = given.new_zeros(len(given), own.shape[1] - given.shape[1], *given.shape[2:])
            weights["conv_in.weight"] = torch.cat([blank, given], dim=1)
        pdiff.load_weights(self.unet, weights, f"this {self.options.network}")
        for weight in self.intake.parameters():
            nn.init.zeros_(weight)

    def forward(self, noisy: Tensor, level: Tensor, guidance: Sequence[pdiff.Guidance]) -> Tensor:
        blanks = [noisy.new_zeros(1, *shape) for shape in self._skips]
        added = self.intake.skips(blanks, guidance)

        def change_skips(own: Sequence[Tensor]) -> Sequence[Tensor]:
            # Each block takes the last of the skips that are left.
            return [skip + added.pop().to(skip.dtype) for skip in reversed(own)][::-1]

        def change_embedding(module: nn.Module, arguments: Any, own: Tensor) -> Tensor:
            return self.intake.embedding(own, guidance)

        tokens = [
            project(guidance[int(i)].embedding)[:, None] for i, project in self.tokens.items()
        ]
        with self.unet.time_embedding.register_forward_hook(change_embedding):
            return self._run(self.intake.input(noisy, guidance), level, tokens, change_skips)

    def _run(
        self,
        joined: Tensor,
        level: Tensor,
        tokens: Sequence[Tensor],
        change_skips: Callable[[Sequence[Tensor]], Sequence[Tensor]],
    ) -> Tensor:
        """diffusers' plain U-Net has no argument for skips, so they are changed on the way up."""

        def hook(block: nn.Module, arguments: tuple, named: Mapping[str, Any]) -> Any:
            call = inspect.signature(block.forward).bind(*arguments, **named)
            skips = call.arguments["res_hidden_states_tuple"]
            call.arguments["res_hidden_states_tuple"] = tuple(change_skips(skips))
            return call.args, call.kwargs

        context = []
        if self.blank_token is not None:
            context = [torch.cat([self.blank_token.expand(joined.shape[0], -1, -1), *tokens], 1)]
        with ExitStack() as hooks:
            for block in self.unet.up_blocks:
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            return self.unet(joined, level, *context).sample

    @torch.no_grad()
    def _find_skips(self, channels: int) -> list[tuple[int, ...]]:
        """The (K, h, w) of each, finest first."""
        shapes: list[tuple[int, ...]] = []

        def note(skips: Sequence[Tensor]) -> Sequence[Tensor]:
            shapes[:0] = [tuple(skip.shape[1:]) for skip in skips]
            return skips

        self._run(torch.zeros(2, channels, *self.wiring.size), torch.ones(2), [], note)
        return shapes


class Autoencoder(pdiff.Extractor):
    """The latents of a frozen diffusers autoencoder, each channel at unit variance."""

    cached = True
    centre: Tensor
    spread: Tensor

    class Options(NetworkOptions):
        default_network = "AutoencoderKL"

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.autoencoder = pdiff.Frozen(options.build())
        with options.trying(), torch.no_grad():
            # A small trial finds the stride, where a whole frame would take seconds.
            _, channels, cells, _ = self._encode(torch.zeros(1, 1, 64, 64)).shape
        stride = 64 // cells
        if setup.height % stride or setup.width % stride:
            raise pdiff.RecipeError(f"{options.network} needs frames that divide by {stride}")
        self.shape = (channels, setup.height // stride, setup.width // stride)
        self.register_buffer("centre", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))

    def fit(self, sample: Sequence[pdiff.Clips]) -> None:
        if self.options.pretrained:
            wanted = f"this {self.options.network}"
            pdiff.load_weights(self.autoencoder.network, self.options.weights(), wanted)
        chosen = sample[:: math.ceil(len(sample) / _BATCHES_TO_MEASURE)]
        frames = (clips.frames(slice(-1, None))[:_FRAMES_OF_A_BATCH, 0] for clips in chosen)
        latents = torch.cat([self._encode(batch) for batch in frames])
        deviation, mean = torch.std_mean(latents, dim=(0, 2, 3))
        self.centre.copy_(mean.view(-1, 1, 1))
        self.spread.copy_(deviation.clamp(min=1e-6).view(-1, 1, 1))

    def forward(self, frames: Tensor) -> Tensor:
        return (self._encode(frames) - self.centre) / self.spread

    def decode(self, latents: Tensor) -> Tensor:
        """Frames (N, C, H, W) at about [-1, 1], from what `forward` gives."""
        network: Any = self.autoencoder.network
        frames = network.decode(latents * self.spread + self.centre).sample.float()
        return pdiff.to_grey(frames) if self.setup.channels == 1 else frames.expand(-1, 3, -1, -1)

    def _encode(self, frames: Tensor) -> Tensor:
        network: Any = self.autoencoder.network
        is_grey = network.config.in_channels == 1
        (code,) = network.encode(
            pdiff.to_grey(frames) if is_grey else frames.expand(-1, 3, -1, -1), return_dict=False
        )
        return code if isinstance(code, Tensor) else code.mode()


class Latent(pdiff.Target):
    """An autoencoder's latents of the target frame. Errors are measured on pixels or on latents."""

    class Options(pdiff.Options):
        source: pdiff.Choice[pdiff.Extractor]
        """The extractor `autoencoder`, or any other that has a method `decode`."""
        compare: Literal["frame", "decoded", "latents"] = "frame"
        """Compare the decoded estimate with the frame, or with the frame's own decoded latents,
        which leaves out what the autoencoder loses. Or compare latents, and decode nothing."""

    def __init__(self, options: Options, setup: pdiff.Setup) -> None:
        super().__init__(options, setup)
        self.source: Any = options.source.build(setup)
        if not hasattr(self.source, "decode"):
            raise pdiff.RecipeError(f"source: '{self.source.name}' can't decode its features")
        self.span, self.shape = self.source.span, self.source.shape

    def prepare(self, window: pdiff.Window) -> Tensor:
        return window.read(self.source)

    def comparable(self, values: Tensor) -> Tensor:
        if self.options.compare == "latents":
            return values
        return (self.source.decode(values).clamp(-1, 1) + 1) / 2

    def reference(self, clips: pdiff.Clips, observed: Tensor) -> Tensor:
        if self.options.compare == "frame":
            return (clips.frames(slice(-1, None))[:, 0] + 1) / 2
        return self.comparable(observed)
