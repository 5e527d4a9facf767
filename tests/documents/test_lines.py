"""Plain text through the `translate` command, where lines may wrap a sentence."""

import json
import subprocess
import sys

import pytest

from tests.support import command, environment

WRAPPED = "She has\n  counted two birds.\n"
GERMAN = "Sie hat\n  zwei Vögel gezählt.\n"


def test_wrapped_lines_are_one_sentence_and_each_has_its_record(trained):
    text = f"  {WRAPPED}\n> She has\n> counted two birds.\n- She has counted two birds.\n"
    wanted = f"  {GERMAN}\n> Sie hat\n> zwei Vögel gezählt.\n- Sie hat zwei Vögel gezählt.\n"
    assert command("translate", trained / "model", stdin=text).stdout == wanted
    records = command("translate", trained / "model", "--json", "--n-best", 2, stdin=text).stdout.splitlines()
    assert [json.loads(one)["alternatives"][0]["translation"] for one in records] == wanted.splitlines()
    apart = command("translate", trained / "model", "--no-split", stdin=WRAPPED).stdout
    assert apart.count(".") == 2


@pytest.mark.parametrize("piped", [False, True])
def test_a_sentence_is_joined_across_the_chunks_that_are_read(trained, tmp_path, piped):
    filler = (" " * 1023 + "\n") * 255 + " " * 1015 + "\n"  # both a file's and a pipe's chunks end there
    (tmp_path / "a.txt").write_text(filler + WRAPPED)
    with (tmp_path / "a.txt").open() as file:
        words = [sys.executable, "-m", "keras_transformer", "translate", trained / "model"]
        words += [] if piped else [file.name]
        done = subprocess.run(
            words, stdin=file, capture_output=True, text=True, env=environment(), check=True
        )
    assert done.stdout.lstrip() == GERMAN


def test_a_stream_that_waits_in_mid_sentence_is_answered_at_once(trained):
    words = [sys.executable, "-m", "keras_transformer", "translate", trained / "model"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["timeout", "60", *words], **pipes, text=True, env=environment()) as process:
        for line in "She has counted the\n", "two birds\n":
            process.stdin.write(line)
            process.stdin.flush()
            assert process.stdout.readline().strip()
        process.stdin.close()
