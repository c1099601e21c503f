"""Models that are cut over the ranks, against transformers."""

from conformance_tests.kit.cases.graphs import batch_size_script, sweep_model
from conformance_tests.kit.cases.sampling import CASES
from conformance_tests.kit.models.kinds import each_kind
from conformance_tests.kit.references.sampling_checks import check_runner
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.lifecycle import check_new_engine, check_updates_and_sleep
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.script import Seq
from fd_backends.contract import Feature


@each_kind
def test_model(sharded, kind):
    """Each kind of weight is right when it is sharded, and stays so through updates and sleep."""
    if sharded.declares(Feature.WEIGHT_UPDATE):
        check_updates_and_sleep(sharded, kind.other_model(sharded), kind.model(sharded))
    else:
        check_new_engine(sharded, kind.model(sharded))


def test_large_step(sharded):
    """A sharded layer is right in steps whose activations take from kilobytes to tens of MiB."""
    rows = sharded.capped("max_num_batched_tokens", sharded.sizes.step_rows)
    rows = min(rows, sharded.capped("max_cache_slots", 3 * rows) // 3)
    length = sharded.capped("max_model_len", min(rows, 258)) - 1
    count = sharded.capped("max_num_seqs", -(-rows // length))
    texts = [Seq(f"T{number}", length + 1).tokens for number in range(3)]
    seqs = [Seq(f"S{number}", length + 1, texts[number % 3]) for number in range(count)]
    fewer = [Seq(f"R{number}", length, texts[number % 3]) for number in range(-(-count // 7))]
    script = [[seq[:length] for seq in seqs], [seq[:] for seq in fewer]]
    script.append([seq[length] for seq in seqs])
    recipe = sharded.recipe.with_heads(*sharded.recipe.heads, hidden=2048).one_layer("wide")
    play(sharded, script, sharded.model_of(recipe))


def test_sampling(sharded, judge):
    """Edits, draws and scores reach every id of a vocabulary that the ranks cannot share evenly."""
    most = sharded.max_sequences(16)
    for model in (sharded.model, sharded.wide_model):
        a = Seq("A", 5, [model.config["vocab_size"] * share // 7 for share in range(1, 7)])
        play(sharded, [[a[:4]], [a[4]]], model)
        driver = Driver(sharded, model)
        for case in CASES if model is sharded.model else ("greedy", "filters", "padding"):
            check_runner(driver, judge, [*CASES[case](driver.info.vocab_size)][:most])


def test_graphs(sharded):
    """Collectives inside a graph are right on both sides of each batch size that has a graph."""
    sharded.require_graphs()
    play(sharded, batch_size_script(sharded), sweep_model(sharded))
    sharded.require_replays()
