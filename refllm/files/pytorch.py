"""PyTorch's `.bin` checkpoints. They are pickles, so only PyTorch's restricted loader opens them."""

import zipfile
from importlib import metadata, util
from pathlib import Path

from refllm.errors import ModelFileError, UnsupportedError
from refllm.files.mapped import MappedFile
from refllm.files.opening import explain_wrong_file
from refllm.files.safetensors import StoredTensor

OLDEST_TORCH = (2, 10)  # also in pyproject.toml; older restricted loaders have known escapes

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}


def require_torch(name: str) -> None:
    version = metadata.version("torch") if util.find_spec("torch") else "0.0"
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
        raise UnsupportedError(
            f"{name} is a PyTorch pickle, which needs torch {'.'.join(map(str, OLDEST_TORCH))} or later: "
            "install refllm's extra `torch`, or get the model as safetensors"
        )


def read_pytorch(path: Path) -> dict[str, StoredTensor]:
    is_zip = zipfile.is_zipfile(path)  # files from before 2020 are bare pickles, which cannot be mapped
    file = MappedFile(path)
    if not is_zip and file.bytes[0] != 0x80:
        cut = file.bytes[:2] == b"PK"
        problem = "is incomplete; download it again" if cut else explain_wrong_file(file)
        raise file.error(problem or "is not a PyTorch checkpoint")
    require_torch(str(path))
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except Exception:  # its messages advise turning the restriction off
        raise ModelFileError(f"{path} is damaged, or holds code as well as tensors; none was run") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise ModelFileError(f"{path} should hold only named tensors (a state dict)")
    tensors = {}
    for name, tensor in state.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        shape = tuple(tensor.shape) or (1,)
        tensors[str(name)] = StoredTensor(
            str(name), _DTYPES.get(dtype, dtype), shape, data, lambda *span: None
        )
    return tensors
