"""Decoding speed beside CTranslate2 and `transformers`, text to text.

    python pipelines/benchmarks/decoding.py runs/t5 test.en test.de --transformers google-t5/t5-small

Each contestant lives in a process of its own, with all cores, and gets the same batches in the file's order.
They take turns, so that a slow minute slows them all. Tokens are those of each one's own output, under the
model's tokenizer. CTranslate2 runs twice, with all threads on a batch and with a part of the batch on each
thread, and the faster counts. The SavedModel runs in a TF1 session, as TF Serving runs it.

On a busy machine, use --one-thread. Our CPU engine and CTranslate2 then get one, and processor time counts.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import sacrebleu
from training import processor

from keras_transformer import ParallelCorpus, Translator
from keras_transformer.languages.directions import stored_directions
from keras_transformer.models.stored import open_folder

Engine = Callable[[list[str], int], list[str]]  # texts and beam size to translations
LONGEST = 256
TURNS = 4  # of each contestant, for each row of the table
COMMAND = [sys.executable, "-m", "keras_transformer"]
CONTESTANTS = [
    *("native float32", "native int8"),
    *("ONNX float32", "ONNX int8"),
    *("CTranslate2 float32", "CTranslate2 int8"),
    "SavedModel float32",
]
IN_PARTS = " with inter_threads"


def cpu_engine(folder: Path, engine: str, threads: int) -> Engine:
    warnings.simplefilter("ignore")  # A warning about a translation would be printed inside the table.
    translator = Translator.load(folder, engine=engine, threads=threads)
    return lambda texts, beam: translator.translate(texts, beam_size=beam, split=False)


def saved_model(folder: Path) -> Engine:
    import tensorflow as tf
    import tensorflow_text  # noqa: F401

    sessions = {}
    for version in folder.glob("*/1"):  # one export for each beam size, which is stored in it
        session = tf.compat.v1.Session(graph=tf.Graph())
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(version)).signature_def[
            "serving_default"
        ]
        fetch, feed = signature.outputs["translation"].name, signature.inputs["text"].name
        sessions[int(version.parent.name)] = session.make_callable(fetch, [feed])
    return lambda texts, beam: [text.decode() for text in sessions[beam](texts)]


def ctranslate2(folder: Path, prefix: str, alpha: float, workers: int, cores: int) -> Engine:
    sys.modules["torch"] = None  # which it would import, for its converters, and count in its memory
    import ctranslate2
    from sentencepiece import SentencePieceProcessor

    source, target = (SentencePieceProcessor(str(folder / f"{side}.spm")) for side in ("source", "target"))
    engine = ctranslate2.Translator(str(folder), inter_threads=workers, intra_threads=cores // workers)

    def translate(texts: list[str], beam: int) -> list[str]:
        pieces = source.encode([prefix + text for text in texts], out_type=str)
        found = engine.translate_batch(
            pieces,
            beam_size=beam,
            length_penalty=alpha,
            max_decoding_length=max(map(len, pieces)) + 50,
            max_batch_size=-(-len(texts) // workers),
        )
        return [target.decode(one.hypotheses[0]) for one in found]

    return translate


def transformers(name: str, prefix: str) -> Engine:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)

    def translate(texts: list[str], beam: int) -> list[str]:
        batch = tokenizer([prefix + text for text in texts], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=beam, max_new_tokens=LONGEST)
        return tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    return translate


def contestant(pipe: Connection, load: Callable[..., Engine], *setup: object) -> None:
    # Importing the package has given TensorFlow a pool of memory, which it does not have in a server.
    del os.environ["TF_CPU_ALLOCATOR_USE_BFC"]
    engine = load(*setup)
    while work := pipe.recv():
        batches, beam, clock = work
        times, texts = [], []
        for batch in batches:
            start = clock()
            texts += engine(batch, beam)
            times.append(clock() - start)
        pipe.send((times, texts))
    status = Path("/proc/self/status")  # on Linux, getrusage would count the parent's peak
    peak = status.read_text().split("VmHWM:")[1].split()[0] if status.exists() else None
    pipe.send(int(peak) * 1024 if peak else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def prepare(
    args: argparse.Namespace, work: Path, cores: int = os.cpu_count()
) -> tuple[dict[str, tuple], Callable[[list[str]], int]]:
    """Each contestant's loader and its arguments, and a counter of tokens."""
    manifest, loaded = (
        json.loads((args.model / "manifest.json").read_bytes()),
        open_folder(args.model)[0],
    )
    prefix, alpha = stored_directions(args.model).default.prompt.prefix, manifest["search"]["length_penalty"]

    def export(name: str, *flags: str, model: Path = args.model) -> Path:
        if not (work / name / "1").exists():
            subprocess.run([*COMMAND, "export", model, work / name, *flags], check=True, stdout=sys.stderr)
        return work / name / "1"

    def with_beam(beam: int) -> Path:
        """A copy of the model whose default that is, since `serving_default` takes no options."""
        copy = shutil.copytree(args.model, work / f"model-{beam}", dirs_exist_ok=True)
        search = {**manifest["search"], "beam_size": beam}
        (copy / "manifest.json").write_text(json.dumps({**manifest, "search": search}))
        return copy

    contestants: dict[str, tuple] = {}
    for name in args.only:
        engine, precision = name.split()
        flags = [f"--quantization={precision}"]
        if engine in ("native", "ONNX"):
            contestants[name] = (
                cpu_engine,
                export(f"ONNX {precision}", "--format=onnx", *flags),
                engine.lower(),
                cores,
            )
        elif engine == "SavedModel":
            for beam in args.beams:
                export(f"{name}/{beam}", *flags, model=with_beam(beam))
            contestants[name] = saved_model, work / name
        else:
            folder = export(name, "--format=ctranslate2", *flags)
            contestants[name] = ctranslate2, folder, prefix, alpha, 1, cores
            if cores > 1:
                contestants[name + IN_PARTS] = ctranslate2, folder, prefix, alpha, cores, cores
    if args.transformers:
        contestants["transformers float32"] = transformers, args.transformers, prefix
    return contestants, lambda texts: sum(len(ids) + 1 for ids in loaded.target_tokenizer.encode(texts))


def launch(setup: tuple) -> Connection:
    """A contestant's process, from an entry of `prepare`."""
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    context.Process(target=contestant, args=(far_end, *setup), daemon=True).start()
    far_end.close()
    return pipe


def take_turns(
    pipes: dict,
    beams: dict,
    sources: Sequence[str],
    batch: int,
    turn: int,
    clock: Callable = time.perf_counter,
) -> tuple[dict, dict]:
    """Each contestant's seconds for every batch, and its translations. A turn has `turn` batches."""
    batches = [list(sources[first : first + batch]) for first in range(0, len(sources), batch)]
    times, texts = {name: [] for name in pipes}, {name: [] for name in pipes}
    for name, pipe in pipes.items():
        pipe.send(([batches[0][:2]], beams[name], clock))  # untimed
        pipe.recv()
    for first, name in itertools.product(range(0, len(batches), turn), pipes):
        time.sleep(0.25)  # until the last contestant's threads have stopped spinning
        pipes[name].send((batches[first : first + turn], beams[name], clock))
        new_times, new_texts = pipes[name].recv()
        times[name] += new_times
        texts[name] += new_texts
    return times, texts


def race(
    pipes: dict[str, Connection], pairs: list, batch: int, beam: int, count: Callable, clock: Callable
) -> None:
    sources, references = zip(*pairs, strict=True)
    turn = -(-len(sources) // (batch * TURNS))
    times, texts = take_turns(pipes, dict.fromkeys(pipes, beam), sources, batch, turn, clock)
    speeds = {name: count(texts[name]) / sum(times[name]) for name in pipes}
    for name, speed in speeds.items():
        median, slow = np.percentile(times[name], [50, 95])
        bleu = sacrebleu.corpus_bleu(texts[name], [references]).score
        peer = f"CTranslate2 {name.split()[1]}"
        ratio = f"{speed / max(speeds[peer], speeds.get(peer + IN_PARTS, 0)):.2f}" if peer in speeds else "-"
        figures = f"{speed:,.0f} | {ratio} | {1000 * median:,.0f} | {1000 * slow:,.0f} | {bleu:.1f}"
        print(f"| {beam} | {batch} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--transformers", metavar="NAME", help="the checkpoint that MODEL was imported from")
    parser.add_argument("--beams", type=int, nargs="+", default=[4])
    parser.add_argument(
        "--lines", type=int, nargs=2, default=[32, 160], help="evenly spaced, at batch 1 and 32"
    )
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--exports", type=Path, metavar="FOLDER", help="keep MODEL's exports here, for reuse")
    parser.add_argument("--one-thread", action="store_true")
    args = parser.parse_args()
    cores, clock = (1, time.process_time) if args.one_thread else (os.cpu_count(), time.perf_counter)
    pairs = list(ParallelCorpus.from_files(args.source, args.target))
    with tempfile.TemporaryDirectory() as work:
        contestants, count = prepare(args, args.exports or Path(work), cores)
        pipes, ready = {}, {}
        for name, setup in contestants.items():
            began = time.perf_counter()
            pipes[name] = launch(setup)
            pipes[name].send(([[pairs[0][0]]], args.beams[0], clock))
            pipes[name].recv()
            ready[name] = time.perf_counter() - began
        print(f"\n{cores} cores of {processor()}. The peer is CTranslate2 at the same precision.\n")
        print("| Beam | Batch | Contestant | Tokens a second | Ratio to peer | Median ms | 95th ms | BLEU |")
        print("|---|---|---|---|---|---|---|---|")
        for beam, (batch, lines) in itertools.product(args.beams, zip((1, 32), args.lines, strict=True)):
            race(pipes, pairs[:: max(1, len(pairs) // lines)][:lines], batch, beam, count, clock)
        print("\n| Contestant | Seconds to the first translation | Peak MB |\n|---|---|---|")
        for name, pipe in pipes.items():
            pipe.send(None)
            print(f"| {name} | {ready[name]:.1f} | {pipe.recv() / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
