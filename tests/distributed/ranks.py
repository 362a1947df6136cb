"""What each of two gloo processes does. Each check runs in eager and compiled, and compares the two."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from latebind._pipeline import compile_aten_graph
from latebind._registration import Backend

WORLD = 2
# For each step, how many of its rows each rank keeps or sends to the first expert.
COUNTS = [(5, 0), (0, 7), (1, 12), (0, 0)]


def counting_backend(graphs):
    def compiler(*args, **kwargs):
        graphs.append(compile_aten_graph(*args, **kwargs))
        return graphs[-1]

    return Backend(compiler)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        # Dynamo's smallest bucket is a megabyte, which is one such layer.
        self.embed, self.hidden, self.head = (nn.Linear(512, 512) for _ in range(3))

    def forward(self, x, labels):
        labelled = labels >= 0
        rows = self.embed(x)[labelled]
        logits = self.head(self.hidden(rows).relu() + rows)
        return F.cross_entropy(logits, labels[labelled], reduction="sum") / max(rows.shape[0], 1)


def data_parallel_training(rank):
    """The count of labelled rows crosses the places where Dynamo cuts the graph for each bucket."""
    torch.manual_seed(0)
    model, graphs, trained = Tagger(), [], []
    for compiles in (False, True):
        replica = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
        run = torch.compile(replica, backend=counting_backend(graphs)) if compiles else replica
        optimiser, seen = torch.optim.SGD(replica.parameters(), lr=0.5), []
        for step, counts in enumerate(COUNTS):
            torch.manual_seed(10 * step + rank)
            labels = torch.where(torch.randperm(12) < counts[rank], torch.randint(3, (12,)), -1)
            loss = run(torch.randn(12, 512), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            seen.append([loss.detach(), *(parameter.detach().clone() for parameter in replica.parameters())])
        trained.append(seen)
    torch.testing.assert_close(*trained, rtol=1e-4, atol=1e-4)
    assert 4 <= len(graphs) <= 6, (
        f"expected a forward and a backward for each bucket, not {len(graphs)} graphs"
    )


class SkipsIdleExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, choice):
        result = x.clone()
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(choice == number)
            if len(tokens):
                result.index_add_(0, tokens, expert(x[tokens]).tanh())
        return result.square().mean()


def data_parallel_control_flow(rank):
    """An expert may be idle on one rank, or on both. The optimiser then has to skip it."""
    torch.manual_seed(0)
    model, graphs, trained = SkipsIdleExperts(), [], []
    for compiles in (False, True):
        replica = DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
        run = torch.compile(replica, backend=counting_backend(graphs)) if compiles else replica
        optimiser = torch.optim.AdamW(replica.parameters(), lr=0.1)
        for step, counts in enumerate(COUNTS):
            torch.manual_seed(10 * step + rank)
            choice = torch.where(torch.randperm(12) < counts[rank], 0, 1 + (step == rank))
            optimiser.zero_grad()
            run(torch.randn(12, 4), choice).backward()
            optimiser.step()
        trained.append(replica.state_dict())
    torch.testing.assert_close(*trained, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 2


def _exchange_in_place(rows, received, sent):
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, received, sent)
    return result


def _exchange_with_gradients(rows, received, sent):
    return collectives.all_to_all_single_autograd(rows, received, sent, dist.group.WORLD)


def _experts(exchange):
    def layer(tokens, scores, weight):
        """Each rank holds one expert. Tokens travel to theirs, and their results travel back."""
        expert = scores.argmax(1)
        order, counts = expert.argsort(stable=True), F.one_hot(expert, WORLD).sum(0)
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts)
        sent, received = counts.tolist(), incoming.tolist()
        results = (exchange(tokens[order], received, sent) @ weight).tanh()
        return torch.zeros_like(tokens).index_copy(0, order, exchange(results, sent, received))

    return layer


def _expert_parallel(rank, exchange, trains):
    layer, graphs = _experts(exchange), []
    compiled = torch.compile(layer, backend=counting_backend(graphs), fullgraph=True)
    for step, counts in enumerate(COUNTS):
        torch.manual_seed(10 * step + rank)
        tokens, weight = (torch.randn(rows, 4, requires_grad=trains) for rows in (12, 4))
        scores, outcomes = F.one_hot((torch.randperm(12) >= counts[rank]).long(), WORLD).float(), []
        for run in (layer, compiled):
            result = run(tokens, scores, weight)
            gradients = torch.autograd.grad(result.sin().sum(), (tokens, weight)) if trains else ()
            outcomes.append([result + 0, *gradients])
        torch.testing.assert_close(*outcomes)
    assert len(graphs) == 1 + trains


def expert_parallel_inference(rank):
    _expert_parallel(rank, _exchange_in_place, trains=False)


def expert_parallel_training(rank):
    _expert_parallel(rank, _exchange_with_gradients, trains=True)


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=10)  # The other rank may be compiling on a busy machine.
    dist.init_process_group("gloo", f"file://{store}", patience, WORLD, rank)
    for check in (
        data_parallel_training,
        data_parallel_control_flow,
        expert_parallel_inference,
        expert_parallel_training,
    ):
        check(rank)
        print(f"rank {rank} passed {check.__name__}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), WORLD, start_method="fork")
