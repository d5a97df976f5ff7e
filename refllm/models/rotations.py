"""Files whose matrices are stored rotated, such as Bonsai 2: the `prism.hadamard.*` keys.

A listed matrix holds W R^T for a rotation R, so its input must be rotated by R. The embedding table may hold
rotated rows too. Counterpart: llama.cpp's `load_hparams_hadamard`.
"""

import re

import numpy as np

from refllm.backends.hadamard import Hadamard
from refllm.errors import InvalidInputError, ModelFileError, UnsupportedError
from refllm.files import ModelFile
from refllm.models.settings import Settings

SECTION = "prism.hadamard"
EMBEDDINGS = "token_embd.weight"
# Every use of these matrices, in these architectures, goes through `linear` or `linear_experts`.
ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
_ROTATABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps|ssm_out))"
    r"\.weight"
)


def refuse_unknown_rotations(file: ModelFile) -> None:
    architecture = file.get("general.architecture", str)
    if (keys := _keys(file)) and architecture not in ARCHITECTURES:
        raise UnsupportedError(f"rotated weights ({keys[0]}) are not supported in {architecture}")


def read_rotations(file: ModelFile) -> dict[str, Hadamard]:
    """By the tensor's name. Matrices with inputs of one width share one object."""
    if not _keys(file):
        return {}
    settings = Settings(file, SECTION)
    names = _rotated_names(settings)
    block_size = settings.count("block_size")
    signs = _signs(settings)
    grouped = settings.get("gdn_v_grouped", bool, False)
    _refuse_other_transforms(settings)

    shared: dict[tuple[int, bool], Hadamard] = {}
    rotations = {}
    for name in names:
        width = file.tensors[name].shape[-1]
        regroups = grouped and ".ssm_out." in name
        if (width, regroups) not in shared:
            if signs is not None and width not in signs:
                raise ModelFileError(f"{SECTION}.sign_widths lacks {width}, the width of {name}")
            order = _grouped_heads(Settings(file), width) if regroups else np.arange(width)
            try:
                shared[width, regroups] = Hadamard(
                    block_size, np.ones(width, np.float32) if signs is None else signs[width], order
                )
            except InvalidInputError as error:
                raise ModelFileError(f"{SECTION}.block_size does not suit {name}: {error}") from None
        rotations[name] = shared[width, regroups]
    return rotations


def _keys(file: ModelFile) -> list[str]:
    return [key for key in file.metadata if key.startswith(SECTION + ".")]


def _refuse_other_transforms(settings: Settings) -> None:
    """Call this last: a key that nothing has read may describe another transform."""
    for key, known in (
        ("transform", "normalized-sylvester-walsh-hadamard"),
        ("axis", "input-last-dimension"),
    ):
        if (value := settings.get(key, str)) != known:
            raise UnsupportedError(f"{SECTION}.{key} = {value!r} is not supported")
    if unread := [key for key in _keys(settings.file) if key not in settings.file.keys_read]:
        raise UnsupportedError(f"{unread[0]} is not supported")


def _rotated_names(settings: Settings) -> list[str]:
    tensors = settings.file.tensors
    version = settings.get("version", int)
    if version not in (1, 2):
        raise UnsupportedError(f"{SECTION}.version = {version} is not supported")
    matrices = settings.get("weight_names", list)
    tables = settings.get("inverse_weight_names", list, [])
    unknown = [name for name in matrices if not _ROTATABLE.fullmatch(name)]
    if unknown := unknown + [name for name in tables if name != EMBEDDINGS]:
        raise UnsupportedError(f"{SECTION} lists {unknown[0]}, which refllm cannot rotate")
    if missing := [name for name in matrices + tables if name not in tensors]:
        raise ModelFileError(f"{SECTION} lists {missing[0]}, which the file lacks")
    tied = bool(tables) and "output.weight" not in tensors
    if not tied == settings.get("tied_output", bool, False) == (version == 2):
        raise ModelFileError(
            f"{SECTION} needs version 2 and tied_output exactly if the rotated embeddings are the output"
        )
    return matrices + tables


def _signs(settings: Settings) -> dict[int, np.ndarray] | None:
    """By their width, or None if no sign is flipped."""
    mode = settings.get("sign_mode", str)
    if mode not in ("identity", "explicit"):
        raise UnsupportedError(f"{SECTION}.sign_mode = {mode!r} is not supported")
    default = () if mode == "explicit" else (None,)
    widths, values = (settings.get(key, np.ndarray, *default) for key in ("sign_widths", "sign_values"))
    if mode == "identity":
        return None
    fits = widths.dtype.kind in "iu" and len(set(widths)) == len(widths) and (widths > 0).all()
    if not (fits and widths.sum() == len(values) and (np.abs(values) == 1).all()):
        raise ModelFileError(
            f"{SECTION}.sign_values must hold a 1 or -1 for each place of {SECTION}.sign_widths"
        )
    return {len(part): part for part in np.split(values.astype(np.float32), np.cumsum(widths)[:-1])}


def _grouped_heads(settings: Settings, width: int) -> np.ndarray:
    """GGUF has value head h on key head h mod Hk, but the rotation was made with each key head's together."""
    n_key_heads = settings.count("ssm.group_count")
    n_value_heads = settings.count("ssm.time_step_rank")
    if width % n_value_heads or n_value_heads % n_key_heads:
        raise ModelFileError(f"{SECTION}.gdn_v_grouped does not fit {n_value_heads} heads in {width} values")
    return np.arange(width).reshape(-1, n_key_heads, width // n_value_heads).swapaxes(0, 1).ravel()
