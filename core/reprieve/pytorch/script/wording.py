"""Words the one warning for all that a resume would lose. It has names, and never a value."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence

from reprieve.event import Finding
from reprieve.pytorch.script.losses import Loss, LostVariable, Origin, RestartedLoop

_COUNTERS = {
    "enumerate": "the built-in `enumerate`",
    "islice": "`itertools.islice`",
    "zip": "the count in `zip`",
    "count": "`itertools.count`",
    "range": "the built-in `range`",
}


def distinct(losses: Iterable[Loss]) -> list[Loss]:
    """Keep one loss for each name and loop, with tensors and objects first."""
    found: dict[object, Loss] = {}
    for loss in losses:
        if loss.key not in found or (isinstance(loss, LostVariable) and loss.is_set_each_epoch):
            found[loss.key] = loss
    return sorted(found.values(), key=lambda loss: getattr(loss, "is_scalar", 2))


def finding(losses: Sequence[Loss], state_name: tuple[str, bool]) -> Finding:
    """`state_name` is what to call the guard's dict, and whether the script calls it that."""
    names = list(dict.fromkeys(_setting_name(loss) for loss in losses))
    silence = f"if that does not matter, pass `ignore={json.dumps(names)}` to the guard"
    if len(names) > 1:
        silence += ", or some of these"
    return Finding("variable", problem(losses), f"{remedy(losses, state_name)}; {silence}")


def ignorable_names(loss: Loss) -> list[str]:
    return [_setting_name(loss), *([loss.function] if isinstance(loss, RestartedLoop) else [])]


def _setting_name(loss: Loss) -> str:
    return re.sub(r'\["?(.*?)"?\]', r".\1", loss.name)


def problem(losses: Sequence[Loss]) -> str:
    variables = [loss for loss in losses if isinstance(loss, LostVariable)]
    clauses = []
    if lost := [loss for loss in variables if loss.how != "overwritten"]:
        clauses.append(
            f"a resume resets {_names(lost)}, which the loop at {_where(lost[0].origin)} carries "
            "from step to step and no checkpoint holds"
        )
    if overwritten := [loss for loss in variables if loss.how == "overwritten"]:
        clauses.append(
            f"a resume restores {_names(overwritten)}, and then the code before the loop at "
            f"{_where(overwritten[0].origin)} sets {_them(overwritten)} anew"
        )
    clauses += [_restart(loss) for loss in losses if isinstance(loss, RestartedLoop)]
    return ", and ".join(clauses)


def _restart(loss: RestartedLoop) -> str:
    where = _where(loss.origin)
    if loss.function == "cycle":
        return f"`itertools.cycle` in the loop at {where} repeats other batches after a resume"
    if loss.function == "iter":
        return f"the loop at {where} goes over `{loss.name}` from the start again after a resume"
    name = "" if loss.name == loss.function else f" `{loss.name}`"
    return f"{_COUNTERS[loss.function]} at {where} counts{name} from the start again after a resume"


def remedy(losses: Sequence[Loss], state_name: tuple[str, bool]) -> str:
    state, is_named = state_name
    variables = [loss for loss in losses if isinstance(loss, LostVariable)]
    lost = [loss for loss in variables if loss.how != "overwritten"]
    steps = [f"pass the guard its state in a variable `{state}`"] if lost and not is_named else []
    late = [loss for loss in lost if loss.is_made_in_block]
    if built := [loss for loss in late if loss.how == "in place"]:
        steps.append(f"build {_names(built)} once, before the guard")
    if given := [loss for loss in late if loss.how != "in place"]:
        steps.append(f"give {_names(given)} a first value before the guard")
    if lost:
        items = ", ".join(f"{_key(loss)}={loss.name}" for loss in lost)
        steps.append(f"add `{state}.update({items})` before the guard")
    if rebound := [loss for loss in lost if loss.how == "rebound"]:
        swaps = [f'`{state}["{_key(loss)}"]` for `{loss.name}`' for loss in rebound]
        steps.append(f"from there on write {_listed(swaps)}")
    if once := [loss for loss in late if not loss.is_set_each_epoch]:
        steps.append(f"drop the first value that the block gives {_names(once)}")
    if each_epoch := [loss for loss in variables if loss.is_set_each_epoch]:
        steps.append(
            f"at the top of an epoch, reset {_names(each_epoch)} only `if not run.mid_epoch:`"
        )
        if objects := [loss for loss in each_epoch if loss.how == "in place"]:
            steps[-1] += f", and without binding {_names(objects)} to a new object"
    if any(loss.is_changed_after_step for loss in variables):
        steps.append("make `run.step()` the last statement of the step")
    loops = [loss for loss in losses if isinstance(loss, RestartedLoop)]
    steps += [f"at {_where(loss.origin)}, {loss.remedy}" for loss in loops]
    return "; ".join(steps)


def _key(loss: LostVariable) -> str:
    return re.sub(r"\W+", "_", _setting_name(loss).removeprefix("self."))


def _names(losses: Sequence[LostVariable]) -> str:
    return _listed([f"`{loss.name}`" for loss in losses])


def _them(losses: Sequence[LostVariable]) -> str:
    return "them" if len(losses) > 1 else "it"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _where(origin: Origin) -> str:
    return f"{os.path.basename(origin.code.co_filename)}:{origin.line}"
