import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from pipelines.experiments import files
from pipelines.experiments.why_self_attention import __main__ as command
from pipelines.experiments.why_self_attention import costs, kinds, recall, report
from tests.support import python

N, D = 64, 16
BY_HAND = {  # multiply-adds, and products in sequence
    "Self-attention": (4 * N * D * D + 2 * N * N * D, 4),
    "Restricted self-attention": (4 * N * D * D + 2 * N * (16 + 8) * D, 4),  # a block of 16, and 8 before it
    "Recurrent": (2 * 4 * (N + 1) * D * D, N),  # Keras runs one spare step, to learn its shape
    "Convolution": (9 * N * D * D, 1),
}


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_counts_equal_those_made_by_hand(kind):
    layer, x = kinds.layer(kind, D), tf.random.normal((1, N, D))
    layer(x[:, :2])
    counted = costs.count(layer, x)
    assert (counted.operations, counted.sequential) == BY_HAND[kind]


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_every_network_can_see_the_symbol_and_only_that_tells_the_answer(kind):
    ids, answers = recall.problems(np.random.default_rng(0), 16)
    assert (ids[:, 0] == answers).all() and not np.isin(ids[:, 1:], answers).any()
    network, other = recall.network(kind, 16, seed=0), ids.copy()
    other[:, 0] = (answers + 1) % recall.SYMBOLS
    assert np.abs(network(ids) - network(other)).max() > 1e-4


def test_the_control_differs_from_restricted_attention_only_in_its_path():
    control, restricted = (
        recall.network(kind, 32, 0) for kind in (kinds.CONTROL, "Restricted self-attention")
    )
    assert control.count_params() == restricted.count_params()
    assert [layer.window for layer in control.layers if hasattr(layer, "window")] == [None] * 4


def test_exponents_and_the_better_rate():
    points = [{"length": n, "seconds": 100 if n == 1 else 3 * n**1.5} for n in (1, 2, 4, 8)]
    assert report.exponent(points, "length", "seconds") == 1.5
    assert report.best_steps({"steps": {"a": [10, None, None], "b": [90, None, 50]}}) == [50, 90, np.inf]


def test_the_quick_mode_measures_learns_and_redraws(tmp_path, monkeypatch, capsys):
    def run(mode):
        monkeypatch.setattr("sys.argv", ["why_self_attention", "--out", str(tmp_path), mode])
        command.main()
        return capsys.readouterr().out

    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")  # the command sets this, and the test must undo that
    with pytest.raises(SystemExit, match="without --redraw"):
        run("--redraw")
    printed = run("--quick")
    results = files.read(tmp_path / "why_self_attention.json")
    assert all(report.best_steps(result["recall"][0])[0] < 100 for result in results.values())
    assert report.exponent(results["Self-attention"]["length"], "length", "mixing") == 2
    assert report.exponent(results["Restricted self-attention"]["length"], "length", "operations") == 1
    (tmp_path / "why_self_attention.png").unlink()
    assert (
        python("-m", "pipelines.experiments.why_self_attention", "--out", tmp_path, "--redraw").stdout
        == printed
    )
    assert Image.open(tmp_path / "why_self_attention.png").width > 1000
