"""Small host programs. Each runs in a fresh interpreter, and fails by raising or dying."""

import hashlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np

import convjit

ROOT = Path(__file__).parents[1]


def start(*command, cwd=ROOT, **environment):
    """Start Python with these arguments. A function of this module, and its arguments, work too."""
    if callable(command[0]):
        function, *arguments = command
        command = ["-c", f"from tests import programs; programs.{function.__name__}(*{arguments!r})"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *command], cwd=cwd, env=environment, text=True, **pipes)


def finish(process):
    """What the process printed, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{output[-4000:]}\n{errors[-2000:]}"
    return output


def run(*command, **settings):
    return finish(start(*command, **settings))


def ones(size=96, batch=1, channels=32):
    """A layer and an input of ones, large enough for threads."""
    w = np.ones((3, 3, channels, channels), np.float32)
    return convjit.Conv(w, padding="SAME", padding_mode="reflect"), np.ones((batch, size, size, channels), np.float32)


def convolve(layer=None, x=None, level=1):
    if layer is None:
        layer, x = ones()
    assert (layer(x * level) == 9 * x.shape[-1] * level).all()


def pad_a_row():
    """About the least compiling that a call can do."""
    assert convjit.pad(np.float32([1, 2]), 1).tolist() == [0, 1, 2, 0]


def call_after_main_has_ended():
    threading.Thread(target=lambda: (threading.main_thread().join(), convolve(), print("done"))).start()


def eight_threads():
    """They start together, before anything is compiled or packed, and each has its own values and sizes."""
    (layer, x), barrier = ones(), threading.Barrier(8)

    def work(number):
        barrier.wait()
        for turn in range(12):
            convolve(layer, x[:, turn % 3 * number :], number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


def others_run_during_a_call():
    x, w = np.ones((1, 256, 256, 64), np.float32), np.ones((9, 9, 64, 64), np.float32)
    layer, ticks = convjit.Conv(w), []
    layer(x)

    def tick():
        while True:
            ticks.append(time.sleep(1e-4))

    sys.setswitchinterval(1000)  # from here on, the GIL changes hands only where it is released
    threading.Thread(target=tick, daemon=True).start()
    for _ in range(50):
        before = len(ticks)
        layer(x)
        if len(ticks) > before + 5:
            return
    raise AssertionError("no other thread ran during a call")


def workers(method):
    """The parent computes before, while and after its workers do."""
    layer, x = ones()
    convolve(layer, x)
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        jobs = [pool.submit(convolve, layer, x, level) for level in (2, 3, 4)]
        convolve(layer, x)
        for job in jobs:
            job.result()
    convolve(layer, x)


def fork_while_another_thread_computes():
    layer, x = ones()
    convolve(layer, x)

    def keep_busy():
        while True:
            convolve(layer, x)

    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(5):
        child = multiprocessing.get_context("fork").Process(target=convolve, args=(layer, x), daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
    os._exit(0)


def settings_are_left_alone():
    def settings():
        tiny = np.float32(1e-38) * np.float32(0.01)  # zero if denormals are flushed
        rounded = [np.float32(1) + np.float32(step) for step in (1e-10, -1e-10)]  # not 1 in other rounding modes
        handler, method = signal.getsignal(signal.SIGINT), multiprocessing.get_start_method(allow_none=True)
        return tiny > 0, rounded, np.geterr(), dict(os.environ), os.sched_getaffinity(0), handler, method

    before = settings()
    convolve()
    assert settings() == before


def print_busy_threads(cores=None, lowered_to=None):
    """How many threads take a real share of large calls."""
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    if lowered_to:
        import numba

        numba.set_num_threads(lowered_to)

    def ticks():
        stats = {task.name: (task / "stat").read_text() for task in Path("/proc/self/task").iterdir()}
        return {task: int(stat.rpartition(")")[2].split()[11]) for task, stat in stats.items()}

    layer, x = ones(128, 4, 128)
    out, before, end = layer(x), ticks(), time.process_time() + 1
    while time.process_time() < end:
        layer(x, out=out)
    spent = [count - before.get(task, 0) for task, count in ticks().items()]
    assert threading.active_count() == 1, "Python's threads did the work, rather than prange's"
    print(sum(count > sum(spent) / 20 for count in spent))


def print_digests():
    """A hash of each CPU kernel's results on large problems."""
    from tests.cases import LARGE, LINEAR, pairings, search
    from tests.checks import CPU

    for target, operation in pairings(CPU, (*LINEAR, "separable_filter", "avg_pool")):
        for space in LARGE["deep"], LARGE["wide"]:
            for case in search(target, operation, 1, space, dtypes=("float32",)):
                result = target.run(case.function, **case.arguments())
                print(target, case.name, hashlib.sha256(result.tobytes()).hexdigest())


def interrupted(operation):
    """Ctrl-C, in a call that would take minutes. Time is the main thread's own, so a busy machine does not matter."""
    x, w = np.broadcast_to(np.float32(1), (1, 900, 900, 256)), np.broadcast_to(np.float32(1), (15, 15, 256, 256))
    call = {
        "conv": lambda n: convjit.conv2d(x[:, :n, :n], w, padding="SAME", stride=2),
        "weight gradient": lambda n: convjit.conv_grad_weight(x[:, :n, :n], x[:, :n, :n], w.shape, padding="SAME"),
        "filter": lambda n: convjit.filter2d(np.ones((4 * n, 4 * n), np.float32), np.ones((501, 501), np.float32)),
    }[operation]
    call(32)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    clock, sent = time.pthread_getcpuclockid(threading.get_ident()), []

    def press(at):
        while time.clock_gettime(clock) < at:
            time.sleep(0.01)
        sent.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, args=(time.clock_gettime(clock) + 1,), daemon=True).start()
    try:
        call(900)
    except KeyboardInterrupt:
        assert time.clock_gettime(clock) - sent[0] < 1
        return convolve()
    raise AssertionError("the call ran to its end")


def under_a_memory_cap():
    import resource

    convolve()
    layer, x = ones(4)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
    for padding in 10**12, 2**26, 10**5:
        try:
            convjit.conv2d(x, np.ones((3, 3, 32, 32)), padding=padding, padding_mode="reflect")
        except (ValueError, MemoryError) as error:
            print(error)
    convolve(layer, x)


def ever_new_shapes(calls):
    """Once the caches are full, further shapes keep nothing."""
    import gc
    import resource

    layer, x = ones(400, channels=2)
    footprints = []
    for numbers in range(1500), range(1500, 1500 + calls):
        for number in chain(numbers, range(600)):  # so that the plan cache ends up with the same plans
            layer(x[:, : 9 + number % 389, : 9 + number // 389 % 389])
        layer(x)
        gc.collect()
        footprints.append((sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    blocks, kilobytes = np.diff(footprints, axis=0)[0]
    assert blocks < 1000, f"{blocks} more objects"
    assert kilobytes < 8000, f"{kilobytes} kB more"


def print_entries_after_each_size():
    folder = Path(os.environ["CONVJIT_CACHE_DIR"])
    for size, batch in (56, 1), (57, 1), (64, 2), (97, 3), (130, 1), (33, 8), (224, 1), (14, 1), (7, 5):
        convolve(*ones(size, batch))
        convjit.filter2d(np.ones((5 * size, 7 * size), np.uint8), np.ones((5, 5)))
        convjit.max_pool2d(ones(size, batch)[1], 3)
        print(len(list(folder.iterdir())))


def print_imported_packages():
    convolve()
    print(*{name.partition(".")[0] for name in sys.modules}, *(name for name in sys.modules if "cuda" in name))
