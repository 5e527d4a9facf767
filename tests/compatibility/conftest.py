import re
import shutil
import subprocess

import pytest

from tests.compatibility.support import VERSION_1, VERSION_2, unpack
from tests.support import environment, forking_python

ARCHIVES = {
    "savedmodel-1": VERSION_1 / "export/versions.tar.xz",
    "savedmodel-2": VERSION_2 / "exports/savedmodel.tar.xz",
    "onnx-2": VERSION_2 / "exports/onnx.tar.xz",
}


@pytest.fixture(scope="package")
def exports(tmp_path_factory):
    """A folder with a base path for each stored export."""
    folder = unpack(tmp_path_factory.mktemp("exports"), "later_exports")
    for name, archive in ARCHIVES.items():
        shutil.unpack_archive(archive, folder / name, filter="data")
    # A warm-up file optimises every signature, which is slow. The oldest export and the BERTs keep theirs.
    for path in folder.glob("*/1/assets.extra/tf_serving_warmup_requests"):
        if not path.parents[2].name.startswith(("savedmodel-1", "bert")):
            path.unlink()
    return folder


@pytest.fixture(scope="package")
def address(exports, tmp_path_factory):
    """The address of one `serve` that has each stored export under its name."""
    entries = (
        f'config {{ name: "{path.name}" base_path: "{path}" model_platform: "tensorflow" }}'
        for path in exports.iterdir()
        if "onnx" not in path.name or path.name in ARCHIVES
    )
    config = tmp_path_factory.mktemp("serve") / "models.config"
    config.write_text(f"model_config_list {{ {' '.join(entries)} }}")
    words = *forking_python(), "-m", "keras_transformer", "serve", f"--model_config_file={config}", "--port=0"
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment()) as server:
        try:
            said = ""
            for line in server.stderr:
                said += line
                if found := re.search(r"over gRPC at (\S+)", line):
                    break
            assert found, said
            yield found[1]
        finally:
            server.terminate()
