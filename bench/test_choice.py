"""How often the dispatcher's kernel is the fastest that we have, on random layers that its costs were not fitted to."""

from statistics import geometric_mean

from bench.harness import choice
from bench.harness.results import Figure

SEED, LAYERS, NEAR = 7, 300, 1.15


def test_choice(record):
    def measure():
        timings = (choice.time_kernels(layer) for layer in choice.layers(SEED, LAYERS))
        losses = [seconds[chosen] / min(seconds.values()) for chosen, seconds in timings]
        near = 100 * sum(loss <= NEAR for loss in losses) / LAYERS
        return [
            Figure(f"random layers whose kernel is within {NEAR} of our fastest", near, "%", least=95),
            Figure("time of the chosen kernel over that of the fastest, mean", geometric_mean(losses), ""),
            Figure("time of the chosen kernel over that of the fastest, worst", max(losses), ""),
        ]

    record(measure)
