"""Thirty models of transformers and diffusers at published sizes, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Inputs = Callable[[torch.dtype], dict[str, Tensor]]


@dataclass(frozen=True)
class Case:
    """A model by its `model_type` or its diffusers class. `ranges` bound its inputs' first sizes."""

    architecture: str
    inputs: Inputs
    dtype: torch.dtype = BF16
    settings: dict[str, Any] = field(default_factory=dict)
    ranges: tuple[int, ...] = ()

    def model(self) -> nn.Module:
        if self.architecture[0].isupper():
            import diffusers

            return getattr(diffusers, self.architecture)(**self.settings).to(self.dtype)
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(self.architecture, use_cache=False, **self.settings)
        return AutoModel.from_config(config, dtype=self.dtype)

    def dynamic_shapes(self) -> dict[str, Any] | None:
        dims = {i: torch.export.Dim(f"size_{i}", min=1, max=most) for i, most in enumerate(self.ranges)}
        return dict.fromkeys(self.inputs(self.dtype), dims) if dims else None


def text(batch: int, length: int, *, padded: bool = True, decoder: int = 0) -> Inputs:
    def inputs(_: torch.dtype) -> dict[str, Tensor]:
        found = {"input_ids": torch.randint(5, 20_000, (batch, length))}
        if padded:
            lengths = torch.randint(length // 2 + 1, length + 1, (batch, 1))
            found["attention_mask"] = (torch.arange(length) < lengths).long()
        return found | ({"decoder_input_ids": torch.randint(5, 20_000, (batch, decoder))} if decoder else {})

    return inputs


def floats(**shapes: tuple[int, ...]) -> Inputs:
    return lambda dtype: {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}


def images(batch: int, size: int = 224) -> Inputs:
    return floats(pixel_values=(batch, 3, size, size))


def denoising(batch: int, labels: bool = False, **shapes: tuple[int, ...]) -> Inputs:
    names = ("timestep", "class_labels") if labels else ("timestep",)
    batched = floats(**{name: (batch, *shape) for name, shape in shapes.items()})
    return lambda dtype: batched(dtype) | {name: torch.randint(1000, (batch,)) for name in names}


def decoder(layers: int, width: int, hidden: int, heads: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": heads}
    return {"num_hidden_layers": layers, **sizes, **others}


TUNING = {
    "distilbert": Case("distilbert", text(32, 128), FP16, ranges=(64, 512)),
    "roberta": Case("roberta", text(8, 512), FP32, {"max_position_embeddings": 514}),
    "mpnet": Case("mpnet", text(1, 64)),
    "modernbert": Case("modernbert", text(4, 1024)),
    "bart": Case("bart", text(8, 256, decoder=64), FP16, {"encoder_layers": 6, "decoder_layers": 6}),
    "pythia": Case("gpt_neox", text(1, 1024, padded=False), FP16, decoder(12, 768, 3072, 12)),
    "phi": Case("phi", text(2, 512, padded=False), BF16, {"num_hidden_layers": 4}),
    "clip_text": Case("clip_text_model", text(64, 77, padded=False), FP16),
    "siglip": Case("siglip_vision_model", images(32), ranges=(64,)),
    "swin": Case("swin", images(16)),
    "beit": Case("beit", images(1), FP32, {"use_relative_position_bias": True}),
    "mobilenet_v2": Case("mobilenet_v2", images(32), FP16),
    "mobilevit": Case("mobilevit", images(8, 256)),
    "convnext_v2": Case("convnextv2", images(8), ranges=(32,)),
    "poolformer": Case("poolformer", images(16), FP32),
    "hubert": Case("hubert", floats(input_values=(4, 80_000)), FP16),
    "ast": Case("audio-spectrogram-transformer", floats(input_values=(4, 1024, 128))),
    "conformer": Case("wav2vec2-bert", floats(input_features=(4, 250, 160)), BF16, {"num_hidden_layers": 6}),
    "dit": Case(
        "DiTTransformer2DModel", denoising(8, True, hidden_states=(4, 32, 32)), BF16, {"num_layers": 8}
    ),
    "unet": Case(
        "UNet2DModel",
        denoising(8, sample=(3, 64, 64)),
        FP16,
        {"sample_size": 64, "block_out_channels": (128, 256, 256, 512), "attention_head_dim": 64},
    ),
}
# No kernel, rule or estimate is fitted to these, which stand for models that stitch has not seen.
HELD_OUT = {
    "regnet": Case("regnet", images(16)),
    "segformer": Case("segformer", images(2, 512), FP16),
    "dinov2": Case("dinov2", images(8), ranges=(32,)),
    "levit": Case("levit", images(1), FP32),
    "wav2vec2": Case("wav2vec2", floats(input_values=(1, 160_000)), FP32),
    "deberta": Case("deberta-v2", text(8, 256), FP16, decoder(12, 768, 3072, 12, relative_attention=True)),
    "gemma": Case("gemma3_text", text(1, 512, padded=False), BF16, {"num_hidden_layers": 6}, (4, 2048)),
    "t5": Case("t5", text(8, 256, decoder=64)),
    "pixart": Case(
        "PixArtTransformer2DModel",
        denoising(2, hidden_states=(4, 64, 64), encoder_hidden_states=(120, 4096)),
        FP16,
        {"num_layers": 8, "sample_size": 64, "caption_channels": 4096},
    ),
    "vae": Case(
        "AutoencoderKL",
        floats(sample=(1, 3, 256, 256)),
        BF16,
        {
            "block_out_channels": (128, 256, 512, 512),
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
        },
    ),
}
