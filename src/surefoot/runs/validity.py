"""Checks that what a checkpoint's JSON files say has the form that their readers count on."""

from collections.abc import Callable, Mapping

from surefoot.runs.rollout_state import RolloutState

Test = Callable[[object], bool]


def first_wrong_field(header: Mapping[str, object]) -> str | None:
    """Of a `checkpoint.json`. A field that is absent is left to its default."""
    return next(
        (name for name, x in header.items() if name in _FIELDS and not _FIELDS[name](x)), None
    )


def require_whole(state: RolloutState) -> None:
    """Raises a built-in error unless the listed leaves take up just the stored bytes."""
    for process, contents in enumerate(state.by_process):
        leaves = state.arrays_of(process)
        if sum(leaf.nbytes for leaf in leaves.values()) != len(contents) or "keys" not in leaves:
            raise ValueError("The leaves do not add up to the array.")


def _of_type(*types: type) -> Test:
    return lambda value: type(value) in types


def _list_of(test: Test) -> Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _dict_of(test: Test) -> Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _with(**tests: Test) -> Test:
    return lambda value: (
        isinstance(value, dict) and all(k in value and test(value[k]) for k, test in tests.items())
    )


def _or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_shapes(value: object) -> bool:
    return _list_of(_is_size)(value) or _dict_of(_is_shapes)(value)


_TEXT, _NUMBER, _DICT = _of_type(str), _of_type(int, float), _of_type(dict)
_FIELDS: dict[str, Test] = {
    "step": lambda value: type(value) is int and value >= 0,
    "config": _with(algorithm=_TEXT, env=_TEXT, precision=_TEXT, network_factory=_DICT),
    "obs_shapes": _is_shapes,
    "action_size": _is_size,
    "matmul_precision": _or_none(_TEXT),
    "metrics": _or_none(lambda x: _with(step=_NUMBER)(x) and _dict_of(_or_none(_NUMBER))(x)),
    "totals": _dict_of(_NUMBER),
    "since_evaluation": _dict_of(_list_of(_NUMBER)),
    "arrays": _list_of(_TEXT),
    "files": _dict_of(_TEXT),
    "folder": _or_none(_TEXT),
    "from_source": _or_none(_DICT),
    "has_integer_obs": _or_none(_of_type(bool)),
    "deployment": _or_none(_DICT),
    "xla_threads": _or_none(lambda value: type(value) is int and 0 < value <= 4096),
    "snapshots": _dict_of(
        _with(env=_TEXT, overrides=_DICT, settings=_DICT, sources=_or_none(_dict_of(_TEXT)))
    ),
}
