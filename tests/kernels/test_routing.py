"""A call with an opt-in option reaches only a function that honours it."""

import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest

from conformance_tests.inventory import inventory
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.ops import test_table_ops as checks
from fd_backends.contract import (
    AttentionOptions,
    CacheShape,
    MissingOpsError,
    RopeOptions,
    RouterOptions,
    RunnerOptions,
    honours,
)
from fd_backends.contract.opt_in import opt_in_fields
from fd_backends.kernels import kernel, kernels_of
from fd_backends.kernels.op_table import OPS_BY_OPTION
from fd_backends.kernels.routing import find_routes, require_options
from fd_backends.ops import NumpyOps, TorchOps
from tests.kernels.paged_vendor import Paged, Vendor
from tests.surface.plugin_v1 import OwnOps


def check(ops, option):
    """Run the suite's check of the option, in blocks that `Paged` takes."""
    checks.test_option(Shadow(ops, "float32", Judge(), block_size=64), option)


def never(self, *args):
    raise AssertionError("an unmarked function was called")


def subclass(*bases, **methods):
    return type("Acme", bases, methods)


def test_the_fields_that_every_implementation_must_honour_never_grow():
    """Released plugins know only these. Any later field must be marked `OPT_IN`."""
    released = {
        AttentionOptions: "num_heads num_kv_heads head_dim scale sliding_window",
        CacheShape: "block_size num_kv_heads head_dim",
        RopeOptions: "num_heads num_kv_heads head_dim interleaved norm",
        RouterOptions: "scoring num_groups top_groups top_k renormalize least_sum scale",
    }
    for kind, names in released.items():
        plain = [f.name for f in dataclasses.fields(kind) if f not in opt_in_fields(kind)]
        assert plain == names.split()


@pytest.mark.parametrize("option", OPS_BY_OPTION)
def test_the_definition_honours_each_option_and_its_cases_set_it(option):
    ops, [op, *_] = NumpyOps(), OPS_BY_OPTION[option]
    check(ops, option)
    assert type(ops) is NumpyOps and not ops.replaced
    if option in ("latent_dim", "kv_cache_dtype"):  # No op could read the cache without them.
        return

    @honours(option)
    def ignoring(self, *args):
        def unset(arg):
            fields = {f.name: f.default for f in opt_in_fields(arg)}
            return dataclasses.replace(arg, **fields) if fields else arg

        return getattr(NumpyOps, op)(self, *map(unset, args))

    with pytest.raises(Violation) as caught:
        check(subclass(NumpyOps, **{op: ignoring})(), option)
    assert f".{option}` is ignored" in caught.value.hint


@pytest.mark.parametrize(
    "methods",
    [
        {"attention": never},
        {"rope_attention": never},
        {"attention": functools.wraps(NumpyOps.attention)(lambda *args: never(*args))},
        {"attention": honours("soft_cap")(lambda *args: never(*args))},
        {"attention": never, "plan_attention": never, "upload_step": never, "make_graphs": never},
    ],
    ids=["plain", "fused", "a wrapper", "marked for another option", "with plans and graphs"],
)
def test_an_override_that_does_not_honour_an_option_is_passed_over(methods, caplog):
    ops = subclass(NumpyOps, **methods)()
    check(ops, "sinks")
    assert ops.make_graphs(None, 1, 1) is None
    assert f"Acme.{next(iter(methods))}" in ops.replaced["attention"]
    assert "the attention of NumpyOps replaces Acme." in caplog.text
    assert "this model sets sinks" in caplog.text


def test_a_plan_goes_with_its_attention_even_from_a_class_between():
    check(subclass(subclass(NumpyOps, plan_attention=never), attention=never)(), "sinks")


def test_without_options_and_for_other_objects_nothing_changes():
    kind = subclass(NumpyOps, attention=never)
    routed, plain = kind(), kind()
    require_options(routed, ["sinks"])
    require_options(plain, [])
    assert routed.attention.__func__ is NumpyOps.attention  # No wrapper stands between.
    assert plain.attention.__func__ is never and not plain.replaced


def test_routed_ops_are_freed_without_the_cycle_collector():
    ops = subclass(NumpyOps, attention=never)()
    require_options(ops, ["sinks"])
    gc.disable()
    try:
        alive = weakref.ref(ops)
        del ops
        assert alive() is None
    finally:
        gc.enable()


def test_a_marked_override_keeps_its_calls():
    seen = set()

    class Acme(NumpyOps):
        @honours("soft_cap", "an_option_of_a_later_release")
        def attention(self, qkv, cache, plan, options):
            seen.add(options.soft_cap)
            return super().attention(qkv, cache, plan, options)

    check(ops := Acme(), "soft_cap")
    assert seen == {1.5} and not ops.replaced


def test_a_marked_override_of_the_fusion_does_not_hide_an_unmarked_attention():
    class Acme(subclass(NumpyOps, attention=never)):
        @honours("sinks")
        def rope_attention(self, *args):
            return super().rope_attention(*args)

    check(Acme(), "sinks")


def test_a_later_option_does_not_lead_to_a_class_that_lacks_an_earlier_one():
    only_sinks = subclass(NumpyOps, attention=honours("sinks")(lambda *args: never(*args)))
    ops = subclass(only_sinks, attention=honours("soft_cap")(lambda *args: never(*args)))()
    require_options(ops, ["soft_cap"])
    require_options(ops, ["sinks"])
    assert ops.attention.__func__ is NumpyOps.attention


def test_an_unmarked_kernel_is_not_run_and_not_called_wrong():
    check(ops := Paged(), "soft_cap")
    [usage] = kernels_of(ops).usage()
    assert (usage.in_use, usage.calls, usage.given_up) == (False, 0, "")
    assert ops.replaced == {"attention": "paged_decode: this model sets soft_cap"}


@pytest.mark.parametrize("mark_first", [False, True])
def test_a_marked_kernel_runs_and_is_given_up_if_its_claim_is_false(mark_first):
    def attention(self, qkv, cache, plan, options):
        return NumpyOps.attention(self, qkv, cache, plan, dataclasses.replace(options, sinks=None))

    mark, declare = honours("soft_cap", "sinks"), kernel("acme")
    method = declare(mark(attention)) if mark_first else mark(declare(attention))
    check(ops := subclass(NumpyOps, attention=method)(), "soft_cap")
    assert kernels_of(ops).usage()[0].calls > 0
    with pytest.raises(Violation, match="the kernel acme"):
        check(ops, "sinks")
    assert kernels_of(ops).usage()[0].given_up.startswith("it is off by")
    check(ops, "sinks")  # The fallback has taken over.


def test_a_marked_kernel_is_passed_over_with_an_unmarked_fallback():
    class Plain(NumpyOps):
        def attention(self, qkv, cache, plan, options):
            assert options.sinks is None
            return super().attention(qkv, cache, plan, options)

    class Acme(Plain):
        @kernel("declines")
        @honours("sinks")
        def attention(self, qkv, cache, plan, options):
            return (
                NotImplemented
                if len(qkv) > 1
                else NumpyOps.attention(self, qkv, cache, plan, options)
            )

    check(Acme(), "sinks")


class HeadsFirst(TorchOps):
    """Its cache has a layout of its own."""

    attention = never

    def allocate_cache(self, shape, num_blocks):
        return super().allocate_cache(shape, num_blocks).transpose(0, 1).contiguous()


def test_the_inherited_op_reads_another_layout_through_its_accessors():
    class Acme(HeadsFirst):
        def write_kv_slots(self, cache, slots, keys_values):
            cache[:, slots] = keys_values.transpose(0, 1)

        def read_kv_slots(self, cache, slots):
            return cache[:, slots].transpose(0, 1)

    check(Acme("cpu", "float32"), "sinks")


def with_own_attribute():
    ops = NumpyOps()
    ops.attention = never
    return ops


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: HeadsFirst("cpu", "float32"), "cannot read what its allocate_cache makes"),
        (OwnOps, "no base class does"),
        (with_own_attribute, "its attention is set on the object"),
    ],
)
def test_where_nobody_can_take_the_call_the_option_is_refused_by_name(make, cause):
    with pytest.raises(MissingOpsError, match=f"the option soft_cap of attention.*{cause}"):
        find_routes(make(), ["soft_cap"])


def test_the_report_says_who_takes_each_option():
    def owner(ops):
        found = inventory(Vendor("acme", ops), RunnerOptions(dtype="float32"))
        return found.implementations["attention with sinks"]

    definition = "fd_backends.ops.numpy.portable.NumpyOps"
    assert owner(NumpyOps) == definition
    assert owner(Paged) == f"{definition}, in place of paged_decode"
    assert owner(OwnOps) == "absent"


def test_honours_without_names_is_an_error():
    with pytest.raises(TypeError, match="needs the names of options"):
        honours(np.sum)
