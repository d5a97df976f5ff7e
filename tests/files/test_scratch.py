from tests.outside import run_python
from tests.tiny_models import tiny_model

LEAVE_A_FILE_MAPPED = """
import os, shutil, sys
from refllm.files import open_model
from refllm.files.scratch import scratch_folder
def work():
    for _ in range(3):
        with scratch_folder(parent=sys.argv[2]) as folder:
            file = open_model(shutil.copy(sys.argv[1], folder))
            file.metadata["cycle"] = file
    print(len(os.listdir(sys.argv[2])) <= 1)
work()
"""


def test_folders_with_mapped_files_do_not_pile_up_and_are_gone_at_exit(tmp_path):
    (parent := tmp_path / "scratch").mkdir()
    result = run_python("-c", LEAVE_A_FILE_MAPPED, tiny_model(tmp_path / "m.gguf"), parent)
    assert (result.stdout, result.stderr, list(parent.iterdir())) == ("True\n", "", [])
