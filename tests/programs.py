"""Small host programs. Each runs in a fresh interpreter, and fails by raising or dying."""

import hashlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

import convjit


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


def fork_and_convolve():
    child = multiprocessing.get_context("fork").Process(target=convolve, daemon=True)
    child.start()
    return child


def convolve_for_ever(_):
    layer, x = ones(24)
    while True:
        layer(x)


def terminated_workers():
    convolve()
    for _ in range(40):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map_async(convolve_for_ever, range(2), 1)
            time.sleep(0.02)
        convolve()


def fork_during_first_calls():
    children, first = [], threading.Thread(target=convolve)
    first.start()
    while first.is_alive() and len(children) < 6:
        time.sleep(0.01)
        children.append(fork_and_convolve())
    for child in children:
        child.join(300)
        assert child.exitcode == 0


def fork_while_an_import_logs():
    import logging

    from convjit import hosting

    def log_in_an_import():
        with hosting.undisturbed():
            inside.set()
            time.sleep(0.3)
            logging.getLogger("a library")

    inside = threading.Event()
    threading.Thread(target=log_in_an_import).start()
    inside.wait()
    if not os.fork():
        os._exit(0)


def print_unguarded_imports():
    """A child that is forked while another thread imports a module can never import it."""
    from convjit import hosting

    def watch(event, arguments):
        if event == "import" and not hosting._locks[0]._is_owned() and threading.current_thread() is main:
            print(arguments[0])

    main, (layer, x), row = threading.main_thread(), ones(), [1.0, 2, 3]
    sys.addaudithook(watch)
    convolve(layer, x)
    convjit.conv2d(
        x, x[0, :3, :3, :, None], activation="gelu", padding="SAME", padding_mode="constant", padding_value=1
    )
    convjit.conv_transpose1d(row, row, stride=2, padding="SAME", padding_mode="reflect")
    convjit.conv_grad_weight(row, row, (1,))
    convjit.filter2d(x[0, ..., 0], np.ones((40, 40)), dtype="bfloat16")
    convjit.separable_filter(x, [row, row], nan_policy="omit")
    convjit.max_pool1d(row, 2, backend="numpy")
    convjit.prepare(convjit.avg_pool2d, x, 2)
    convjit.explain(row, row)
    convjit.backends()


def steps_from_njit_code():
    import numba

    layer, x = ones()
    step = convjit.prepare(layer, x)

    @numba.njit(parallel=True)
    def in_prange(step, x, outs):
        for number in numba.prange(len(outs)):
            alone(step, x, outs[number])

    @numba.njit(nogil=True)
    def alone(step, x, out):
        step(x, out)

    def check(_=None):
        alone(step, x, out := np.zeros_like(x))
        assert (out == 9 * 32).all()

    check()
    in_prange(step, x, outs := np.zeros((4, *x.shape), x.dtype))
    assert (outs == 9 * 32).all()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(16)))
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(300)
    assert child.exitcode == 0


def thread_setting_changes():
    import numba

    numba.get_num_threads()
    os.environ["NUMBA_NUM_THREADS"] = "5"
    convolve()
    pad_a_row()


def beside_tbb():
    import numba

    convolve()
    assert numba.threading_layer() == "tbb"
    assert "omppool" in Path("/proc/self/maps").read_text()
    assert len(list(Path("/proc/self/task").iterdir())) > 1
    numba.set_num_threads(1)
    convolve()


def threads_on_one_core():
    """Most calls then leave the second thread asleep, or spinning outside ours."""
    from convjit.backend.cpu.runtime import threads

    layer, x = ones()
    convolve(layer, x)
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):  # a thread that was joined may still be listed
            os.sched_setaffinity(int(task.name), [min(os.sched_getaffinity(0))])
    for _ in range(50):
        layer(x)
    assert threads.Team(*threads.TEAM._words).limit == 1


def interrupted_first_calls():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interruptions = 0
    for delay in np.random.default_rng(0).uniform(0.002, 0.05, 200):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            convolve()
            break
        except KeyboardInterrupt:
            interruptions += 1
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert interruptions > 3
    convolve()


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

    from convjit.backend.cpu.runtime import threads

    def ticks():
        stats = {}
        for task in Path("/proc/self/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                stats[task.name] = (task / "stat").read_text()
        return {task: int(stat.rpartition(")")[2].split()[11]) for task, stat in stats.items()}

    layer, x = ones(128, 4, 128)
    out, before, end = layer(x), ticks(), time.process_time() + 1
    while time.process_time() < end:
        threads.TEAM.set(limit_ends=0)  # there may be fewer free cores than threads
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
        "filter": lambda n: convjit.filter2d(
            np.ones((4 * n, 4 * n), np.float32), np.ones((501, 501), np.float32), precision="highest"
        ),
        "separable": lambda n: convjit.separable_filter(x[0, : n // 4], [np.ones(3 * n + 1, np.float32)] * 3),
        "pool": lambda n: convjit.max_pool2d(np.broadcast_to(x[..., :1], (1, 900, 900, n**2)), 900),
        "underestimated": lambda n: convjit.conv2d(x[:, :n, :n], w[:7, :7], precision="highest"),
    }[operation]
    if operation == "underestimated":
        from convjit.backend.cpu import tuning

        tuning.MULTIPLY_ADDS_PER_CYCLE = 10_000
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
    """Each line has the number of kernels that the calls have chosen so far, and that of the cache's entries."""
    folder, kernels = Path(os.environ["CONVJIT_CACHE_DIR"]), set()
    for size, batch in (56, 1), (57, 1), (64, 2), (97, 3), (130, 1), (33, 8), (224, 1), (14, 1), (7, 5):
        layer, x = ones(size, batch)
        image = np.ones((5 * size, 7 * size), np.uint8)
        calls = (layer, x), (convjit.filter2d, image, np.ones((5, 5))), (convjit.max_pool2d, x, 3)
        for number, (function, *arguments) in enumerate(calls):
            function(*arguments)
            kernels |= {(number, name) for name in re.findall(r"(\S+): chosen", convjit.explain(function, *arguments))}
        print(len(kernels), len(list(folder.iterdir())))


def print_routines_for_new_sizes():
    """How many routines two ranges of sizes ask for. None is compiled or run."""
    from unittest.mock import patch

    from convjit.backend.cpu.runtime import compiler, link

    link.fingerprinter()  # the one routine that does run
    image, layer, signal = (np.ones(shape, np.float32) for shape in ((400, 400), (1, 400, 400, 16), 20000))

    def calls(n):
        convjit.max_pool2d(layer, n)
        convjit.avg_pool2d(image, n, stride=1)
        convjit.max_pool2d(layer, 3, stride=n)
        convjit.filter1d(signal, signal[:n])
        convjit.filter1d(signal, signal[: 4 * n], stride=n)
        convjit.filter2d(image, image[:5, :5], stride=n)
        convjit.separable_filter(image, [signal[:n]] * 2)
        convjit.conv2d(layer, layer[0, :5, :5, None], groups=16, stride=n)

    for sizes in range(1, 260), range(260, 380, 3):  # a signal's longest tile is 16 vectors
        with (
            patch.object(convjit.cache, "read", return_value=b"code"),
            patch.object(compiler, "load", return_value=1) as load,
            patch.object(link.Linked, "__call__", return_value=0),
        ):
            for n in sizes:
                calls(n)
        print(load.call_count)


def print_imported_packages():
    convolve()
    print(*{name.partition(".")[0] for name in sys.modules}, *(name for name in sys.modules if "cuda" in name))
