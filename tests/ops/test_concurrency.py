"""Every op from several threads, and from forked and spawned processes."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from op_calls import OPS, arguments_for, outcome
from op_samples import assert_same
from torch.utils.data import DataLoader, Dataset

from uapml_ext import ops

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
# Large enough for all but the prompt's ops to ask for a second thread.
SIZES = {"B": 4, "N": 33, "H": 48, "P": 24, "C": 4}


def run(name, variant=0, device="cpu"):
    arguments = arguments_for(name, **SIZES, variant=variant, device=device)
    return outcome(getattr(ops, name), arguments)


class Calls(Dataset):
    def __len__(self):
        return len(OPS)

    def __getitem__(self, index):
        return run(OPS[index])


def test_threads_that_call_at_once_get_their_own_results(backend, set_threads):
    set_threads(2)
    start = Barrier(3)

    def run_all(variant, wait=lambda: None):
        found = []
        for name in OPS:
            wait()
            found.append(run(name, variant, backend))
        return found

    with ThreadPoolExecutor(start.parties) as pool:
        together = list(
            pool.map(lambda i: run_all(i, lambda: start.wait(60)), range(start.parties))
        )
    for variant, found in enumerate(together):
        for actual, expected in zip(found, run_all(variant), strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(set_threads, start):
    if start == "fork" and torch.cuda.is_available():
        pytest.skip("torch refuses a backward pass in a fork once autograd has threads for a GPU")
    set_threads(2)
    expected = [run(name) for name in OPS]  # so that a fork inherits a used pool of threads
    loader = DataLoader(Calls(), None, num_workers=1, multiprocessing_context=start, timeout=300)
    for actual, wanted in zip(loader, expected, strict=True):
        assert_same(actual, wanted)


def test_a_fork_that_keeps_its_parents_thread_count_does_not_hang(set_threads):
    set_threads(2)
    candidates = torch.randn(20_000, 64, generator=torch.Generator().manual_seed(0))

    def search():
        assert ops.cosine_search(candidates[-1], candidates)[1].item() == len(candidates) - 1

    search()
    child = multiprocessing.get_context("fork").Process(target=search)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
