"""The manual's examples, and a reader who types them in."""

import re
import shutil
import socket
import subprocess
import textwrap

from tests.support import ROOT

PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted((ROOT / "docs").glob("*.md"))

# Every other command of every page is run.
NOT_RUN = {
    r"make |\.venv/bin/|source \.venv|python3 -m venv|pip install|sudo apt": "installs, or runs these tests",
    r"docker |kubectl ": "needs Docker or a cluster",
    r".* --dataset ": "downloads a corpus; tests/training/test_datasets.py does, from a local server",
    r"python pipelines/benchmarks/": "takes minutes of an idle machine",
} | ({} if shutil.which("grpcurl") else {"grpcurl ": "needs grpcurl on PATH"})

# Rewrites that make an example quick. If a flag is given twice, the later one counts.
_QUICKER = {
    r"--minutes \d+ ": "",
    r"(transformer (train|distill) .*)": r"\1 --steps 2 --set xla=false --set valid_size=2 --set tokens=256",
    r"(keras-transformer train (?!--from).*)": r"\1 --set num_layers=1",
    r"(keras-transformer serve .*)": r"\1 --enable_model_warmup=false",
    r"(experiments\.why_self_attention .*)": r"\1 --redraw",
    r"^curl ": "curl --silent --fail-with-body --noproxy '*' ",
}
_QUICKER_PYTHON = {
    r"\bepochs=\d+": "epochs=2",
    r"\bsteps_per_epoch=\d+": "steps_per_epoch=2",
    r"\bnum_layers=\d+": "num_layers=1",
    r'\.preset\("tiny",': '.preset("tiny", num_layers=1,',
    r"\bsteps=\d+": "steps=2, xla=False, valid_size=2, tokens=256, num_layers=1",  # of `train`
}


def blocks(page, language):
    """The page's fenced blocks in languages that match, as (language, text)."""
    found = re.findall(
        r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [(name, textwrap.dedent(text)) for _, name, text in found if re.fullmatch(language, name)]


def commands(script):
    """The commands of a shell script. An indented line continues the command above it."""
    return [" ".join(one.split()) for one in re.split(r"\n(?=\S)", script.replace("\\\n", "").strip())]


def to_run(script):
    return [one for one in commands(script) if not any(re.match(pattern, one) for pattern in NOT_RUN)]


def _rewritten(example, rewrites):
    for pattern, replacement in rewrites.items():
        example = re.sub(pattern, replacement, example)
    return example


class Reader:
    """Types examples in `folder`, and runs Python with the command line `python`.

    Free ports take the place of 8500 and 8501, and `serve` keeps running, as if in another terminal.
    """

    def __init__(self, folder, environment, python):
        self._python = python
        self._where = {"cwd": folder, "env": environment, "text": True}
        self._server = None
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            self._ports = {"8500": one.getsockname()[1], "8501": other.getsockname()[1]}

    def type(self, command):
        """What it printed on stdout and on stderr."""
        command = _rewritten(command, _QUICKER)
        if command.startswith("keras-transformer serve "):
            return self._serve(f"exec {command} --port=8500")
        return self._run(["bash", "-e", "-o", "pipefail"], command)

    def python(self, script):
        return self._run(self._python, _rewritten(script, _QUICKER_PYTHON))

    def stop_serving(self):
        if self._server:
            with self._server:
                self._server.terminate()
            self._server = None

    def _with_ports(self, text):
        return re.sub(r"\b850[01]\b", lambda port: str(self._ports[port[0]]), text)

    def _run(self, interpreter, script):
        words = *interpreter, "-c", self._with_ports(script)
        done = subprocess.run(words, capture_output=True, timeout=900, **self._where)
        assert done.returncode == 0, f"{script}\n{done.stdout[-1000:]}{done.stderr[-4000:]}"
        return done.stdout, done.stderr

    def _serve(self, command):
        self.stop_serving()
        words = "bash", "-c", self._with_ports(command)
        self._server, said = subprocess.Popen(words, stderr=subprocess.PIPE, **self._where), ""
        for line in self._server.stderr:
            said += line
            if "over gRPC at" in line:
                return "", said
        raise AssertionError(f"{command}\n{said}")
