"""Host programs that use PyTorch, each for a fresh interpreter. They import convjit only when they come to use it."""

import multiprocessing

import torch
from torch.utils.data import DataLoader

PATIENCE = 240  # seconds; a worker that inherits a thread pool hangs for ever


def use_pytorch():
    """A convolution large enough to start PyTorch's threads."""
    torch.nn.functional.conv2d(torch.ones(1, 32, 96, 96), torch.ones(32, 32, 3, 3)).relu()


def use_convjit(level=1):
    """A convolution large enough for our threads. It leaves PyTorch's alone, which do not survive a fork."""
    import numpy as np

    import convjit

    x, w = np.full((96, 96, 32), level, np.float32), np.ones((3, 3, 32, 32), np.float32)
    y = convjit.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding="SAME", padding_mode="reflect")
    assert (y.numpy() == 9 * 32 * level).all()
    return y


USES = {"pytorch": use_pytorch, "convjit": use_convjit}


def worker(method, *parent_uses):
    for name in parent_uses:
        USES[name]()
    process = multiprocessing.get_context(method).Process(target=use_convjit, daemon=True)
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0
    use_convjit()


def data_loader(method):
    """Workers convolve each sample while the parent trains on the batches."""
    from convjit.torch import Conv2d

    layer = Conv2d(32, 32, 3, padding="same")
    use_pytorch()
    use_convjit()
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": PATIENCE}
    levels = []
    for sample in DataLoader(range(1, 7), batch_size=None, collate_fn=use_convjit, **options):
        layer(sample.permute(2, 0, 1)).mean().backward()
        levels.append(sample.mean().item() / (9 * 32))
    assert levels == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(layer.bias.grad, torch.full((32,), 6 / 32))


def thread_count(threads, *parent_uses):
    torch.set_num_threads(threads)
    for name in parent_uses:
        USES[name]()
    settings = torch.__config__.parallel_info()
    use_convjit()
    from convjit.torch import Conv2d

    Conv2d(32, 32, 3)(torch.ones(1, 32, 96, 96, requires_grad=True)).sum().backward()
    assert torch.get_num_threads() == threads
    assert torch.__config__.parallel_info() == settings
