from itertools import count

import pytest

from refllm.convert import convert_model
from refllm.files import open_model
from tests.convert.checkpoints import checkpoint_files, write_files


@pytest.fixture
def convert(tmp_path):
    """Write a checkpoint, convert it and open the result. Options are those of `checkpoint_files`."""
    numbers = count()

    def convert(outtype="f32", files=None, **options):
        folder = write_files(tmp_path / f"my model {next(numbers)}", files or checkpoint_files(**options))
        return open_model(convert_model(folder, folder / "out.gguf", outtype))

    return convert
