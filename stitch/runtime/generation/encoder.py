"""An encoder-decoder's encoder: a build that is stored in the decoder's folder, and uses its weights."""

import tempfile
from pathlib import Path

import safetensors.torch
from torch import Tensor

from stitch.artifact import folder
from stitch.runtime.module import CompiledModule, open_extension

ENCODER_FOLDER = "encoder/"
# The model's own config, from which transformers makes its `generate`.
MODEL_CONFIG_FILE = "config.json"


def encoder_files(encoder: CompiledModule) -> dict[str, bytes]:
    """What the decoder's folder gets. Of the weights, those are only the constants of the encoder's trace."""
    weights = encoder.extension.store.values()
    constants = {
        spec.key: weights[spec.key].cpu() for spec in encoder.manifest.weights if spec.role == "constant"
    }
    files = encoder.files | {
        folder.MANIFEST: encoder.manifest.model_dump_json().encode(),
        folder.WEIGHTS: safetensors.torch.save(constants),
    }
    return {ENCODER_FOLDER + name: content for name, content in files.items()}


class StoredEncoder:
    """The encoder of `decoder`, with whatever weights that has at the time of a call."""

    def __init__(self, decoder: CompiledModule) -> None:
        with tempfile.TemporaryDirectory(prefix="stitch-") as scratch:
            for name, content in decoder.files.items():
                if name.startswith(ENCODER_FOLDER):
                    Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(scratch, name).write_bytes(content)
            build = folder.open_build(Path(scratch, ENCODER_FOLDER))
            self._extension = open_extension(build, decoder.device, decoder.compile_for_host)
        self.manifest = build.manifest
        self._constants = safetensors.torch.load(decoder.files[ENCODER_FOLDER + folder.WEIGHTS])
        self._store, self._revision = decoder.extension.store, -1

    def __call__(self, inputs: list[Tensor]) -> Tensor:
        if self._revision != self._store.revision:
            self._extension.set_weights(dict(self._store.values()) | self._constants)
            self._revision = self._store.revision
        return self._extension.run(inputs)[0]

    def check(self) -> None:
        if self._revision >= 0:
            self._extension.check()
