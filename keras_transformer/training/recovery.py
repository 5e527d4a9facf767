"""Where a run starts, and what becomes of a folder that has lost its checkpoints or part of its model."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

import safetensors.numpy

from keras_transformer import artifacts
from keras_transformer.artifacts import Arrays
from keras_transformer.errors import UserError
from keras_transformer.models.shapes import check_shapes
from keras_transformer.models.stored import STOCK_ATTENTION, ModelInfo, read_folder
from keras_transformer.progress import logger
from keras_transformer.training import checkpoints
from keras_transformer.training.checkpoints import Checkpoint, State
from keras_transformer.training.divergence import remedy
from keras_transformer.training.folder import RunFolder
from keras_transformer.training.keeper import ModelKeeper, Result, is_better, recorded_result, summary
from keras_transformer.training.plan import Plan
from keras_transformer.training.recipe import RATE_NAMES

Candidate = tuple[Result, Arrays, str]  # a result without its scores, the weights, and where they are from


def starting_point(plan: Plan, folder: RunFolder, keeper: ModelKeeper, initial: Arrays) -> Checkpoint:
    """The newest good checkpoint, or step 0. Afterwards, if the run has had a model, that loads."""
    if checkpoints.saved(folder.checkpoints):
        folder.checkpointed.touch()  # which the first release did not
    start = checkpoints.newest_good(folder.checkpoints)
    state = start.state if start else State()
    if plan.finished and plan.finished["step"] == state.step:
        state.best = plan.finished["best"]  # which may be an average, made after the checkpoint
    if start and keeper.has_diverged(start.weights):
        raise UserError(
            f"The run in {folder.root} diverged before its checkpoint of step {state.step:,}. "
            f"Train into another folder, with {remedy(plan.recipe)}."
        )
    if not (folder.has_model or state.best):
        if start is None:
            folder.checkpointed.unlink(missing_ok=True)
        return start or Checkpoint.initial(initial)

    try:
        info, _ = read_folder(folder.root)
    except UserError:  # `RunFolder.claimed` has refused another program's manifest, and a newer one
        _rebuild(plan, folder, keeper, state, initial)
        info, _ = read_folder(folder.root)
    if difference := _difference(info, plan):
        raise _not_this_runs(folder, difference)
    if not (keeper.sets or recorded_result(info.history)):
        raise _not_this_runs(folder, "its history has no step")
    if start is None and _had_checkpoint(plan, folder, info):
        raise UserError(
            f"{folder.root} holds a model but no run to resume: its checkpoints are deleted or damaged. "
            f"The model stays. Restore {folder.checkpoints} from a copy if you have one. {folder.elsewhere}"
        )
    return start or Checkpoint.initial(initial)


def _difference(info: ModelInfo, plan: Plan) -> str | None:
    """What shows that the folder's model is not the run's, if anything does."""
    found = {**dataclasses.asdict(info.config), "attention": info.attention}
    for name, wanted in {**dataclasses.asdict(plan.config), "attention": STOCK_ATTENTION}.items():
        if name not in RATE_NAMES and found[name] != wanted:
            return f"its {name} is {found[name]}, not {wanted}"
    return None if (info.tokenizer, info.target_tokenizer) == plan.tokenizers else "its vocabulary differs"


def _not_this_runs(folder: RunFolder, difference: str) -> UserError:
    return UserError(
        f"{folder.root} holds a model that its run did not write: {difference}. To resume the run, move "
        f"{artifacts.MANIFEST} and the weights and tokenizer files to another folder."
    )


def _had_checkpoint(plan: Plan, folder: RunFolder, info: ModelInfo) -> bool:
    """A run may save a model before its first checkpoint. If it is killed then, it starts again."""
    match info.history:
        case {"scores": {"step": int(step)}, "settings": {"save_every": int(every)}} if step > every:
            return True  # which also holds for the first release's runs
    return folder.checkpointed.exists() or bool(plan.finished)


def _rebuild(plan: Plan, folder: RunFolder, keeper: ModelKeeper, state: State, initial: Arrays) -> None:
    """Write the model again: as it was if its weights are still somewhere, or else from the best left."""
    reported, manifest = state.best, None
    with suppress(UserError):
        manifest = artifacts.read_manifest(folder.root)
        reported = recorded_result(manifest["history"]) or reported

    def was_reported(result: Result | None) -> bool:
        if result is None or reported is None:
            return False
        return (result["step"], result.get("averaged")) == (reported["step"], reported.get("averaged"))

    best: Result | None = None
    candidates = _own_weights(plan, folder, reported, state) or _others(plan, folder, reported, initial)
    for label, weights, origin in candidates:
        if (was_reported(best) and not was_reported(label)) or keeper.has_diverged(weights):
            continue
        result = {**label, "validation": keeper.score(weights)[0]}
        if is_better(result, best) or (was_reported(result) and not was_reported(best)):
            best, chosen, source = result, weights, origin
    if best is None:
        raise UserError(
            f"The model in {folder.root} is damaged or incomplete, and no checkpoint is left to rebuild it "
            "from. Restore the folder from a copy, or train into another."
        )
    if manifest is None:
        (folder.root / artifacts.MANIFEST).unlink(missing_ok=True)  # saving refuses one that does not parse
    keeper.save(chosen, best)
    logger.info(f"The model in {folder.root} was damaged or incomplete, and is rebuilt from {source}.")
    if reported and not was_reported(best):
        scores = f" ({summary(reported)})" if reported["validation"] else ""
        logger.info(
            f"It is not the best model that was reported. That of step {reported['step']:,}{scores} is lost."
        )


def _own_weights(plan: Plan, folder: RunFolder, reported: Result | None, state: State) -> list[Candidate]:
    found = []
    for path in artifacts.weights_files(folder.root):
        if content := artifacts.read_if_whole(path):
            weights = safetensors.numpy.load(content)
            try:
                check_shapes(plan.config, weights)
            except UserError:
                raise _not_this_runs(folder, "its weights have other shapes") from None
            found.append((reported or {"step": state.step}, weights, "its weights file"))
    return found


def _others(plan: Plan, folder: RunFolder, reported: Result | None, initial: Arrays) -> Iterator[Candidate]:
    """Each checkpoint, the means of the last few, and the parent. One is in memory at a time."""
    files = checkpoints.saved(folder.checkpoints)
    if initial and plan.parent_competes and (files or not (plan.finished or folder.checkpointed.exists())):
        yield {"step": 0}, initial, "the parent model"
    for step, path in files.items():
        if checkpoint := Checkpoint.read(path):
            yield {"step": step}, checkpoint.weights, f"the checkpoint of step {step:,}"
    last = checkpoints.to_average(folder.checkpoints, plan.recipe.save_every, plan.recipe.average)
    averaged = (reported or {}).get("averaged")
    earlier = [path for step, path in files.items() if isinstance(averaged, list) and step in averaged]
    for paths in dict.fromkeys([tuple(earlier), tuple(last)]):
        weights, steps = checkpoints.average(paths)
        if len(steps) > 1:
            yield {"step": steps[-1], "averaged": steps}, weights, f"the mean of {len(steps)} checkpoints"
