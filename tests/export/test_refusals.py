"""What cannot be captured is refused, with the line at fault and a way out."""

import itertools
import runpy
import types

import pytest
import torch
from torch.export import Dim

import latebind

NAMES = {0: "cat", 1: "dog"}


def list_of_strings(x):
    names = []
    if x.sum() > 0:
        names.append("positive")
    return names  # here


def key_from_data(x):
    return x * len(NAMES[int(x.sum())])  # here


def ranks_differ(x):
    if x.sum() > 0:
        x = x[None]
    return x + 1  # here


def none_or_tensor(x):
    y = x if x.sum() > 0 else None
    return y  # here


def update_through_a_possible_alias(x):
    y = x * 2 if x.sum() > 0 else x
    y += 1  # here
    return y


def caught_exception(x):
    try:
        if x.sum() > 0:
            raise ValueError("positive")  # here
    except ValueError:
        return -x
    return x


def leaves_pytorch(x):
    return torch.frombuffer(x.numpy(), dtype=x.dtype)  # here


def rank_from_a_dynamic_size(x):
    return x.squeeze()  # here


def swallows_errors(x):
    try:
        return x[x > 0].squeeze()  # here
    except:  # noqa: E722
        return x


def shared_list_grows(x):
    pieces = alias = [x]
    for _ in range(2):
        if x.sum() > 0:  # here
            pieces.append(x)
    return torch.cat(alias)


def iterator_advances_on_one_path(x):
    scales = iter([2, 3])
    if x.sum() > 0:
        x = x * next(scales)
    return x + next(scales)  # here


def iterator_in_an_attribute_advances(x):
    holder = types.SimpleNamespace(scales=iter([2, 3]))
    if x.sum() > 0:  # here
        x = x * next(holder.scales)
    return x + next(holder.scales)


STEPS = itertools.count()


def global_iterator_advances(x):
    if x.sum() > 0:  # here
        x = x * next(STEPS)
    return x + next(STEPS)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (list_of_strings, "a list of 1 or a list of 0"),
        (key_from_data, "cannot"),
        (ranks_differ, "a 2-d float32 tensor or a 1-d float32 tensor"),
        (none_or_tensor, "None or not"),
        (update_through_a_possible_alias, "out of place"),
        (caught_exception, "is then caught"),
        (leaves_pytorch, "only PyTorch's operators"),
        (rank_from_a_dynamic_size, r"x.shape\[0\] == 1"),
        (swallows_errors, "give squeeze its dimension"),
        (shared_list_grows, "only one local variable"),
        (iterator_advances_on_one_path, "how far it has advanced"),
        (iterator_in_an_attribute_advances, "how far it has advanced"),
        (global_iterator_advances, "how far it has advanced"),
    ],
)
def test_refusal_names_the_line(function, words):
    code = function.__code__
    with pytest.raises(latebind.CaptureError, match=words) as refusal:
        latebind.export(function, (torch.ones(3),), dynamic_shapes=({0: Dim("n")},))
    assert f"in {function.__name__}\n" in str(refusal.value)
    assert "# here" in str(refusal.value)
    assert function.__code__ is code


LIBRARY = """
def prepare(x, options):
    return drop_mask(x, options)

def drop_mask(x, options):
    if (
        "mask" in options  # a comment
        and x.all()
    ):
        # The mask is of no use.
        options["mask"] = None
"""


def test_a_refusal_in_a_library_shows_the_calls_and_the_whole_statement(tmp_path):
    file = tmp_path / "site-packages" / "masks" / "utils.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    prepare = runpy.run_path(str(file))["prepare"]

    def model(x):
        options = {"mask": x}
        prepare(x, options)
        return options["mask"]

    with pytest.raises(latebind.CaptureError) as refusal:
        latebind.export(lambda x: model(x), (torch.ones(3),))
    assert str(refusal.value).splitlines()[:-1] == [
        "cannot export `options['mask']`, which is None or a 1-d float32 tensor, depending on data.",
        f"  test_refusals.py:{model.__code__.co_firstlineno + 2}, in model",
        "    prepare(x, options)",
        "  masks/utils.py:3, in prepare",
        "  masks/utils.py:6, in drop_mask",
        "    if (",
        '        "mask" in options  # a comment',
        "        and x.all()",
        "    ):",
    ]


def test_a_function_without_source_is_refused():
    function = eval("lambda x: x + 1 if x.shape[0] else x")
    with pytest.raises(latebind.CaptureError, match="source is not available"):
        latebind.export(function, (torch.ones(3),), dynamic_shapes=({0: Dim.AUTO},))


def test_a_hint_is_narrowed_only_with_a_warning_and_a_check():
    with pytest.warns(UserWarning, match=r"needs x.shape\[0\] != 1"):
        run = latebind.export(
            rank_from_a_dynamic_size, (torch.ones(3),), dynamic_shapes=({0: Dim.AUTO},)
        ).module()
    assert run(torch.ones(0)).shape == (0,)
    with pytest.raises(RuntimeError, match=r"needs x.shape\[0\] != 1"):
        run(torch.ones(1))
