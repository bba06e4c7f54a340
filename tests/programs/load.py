"""Cases for `cclscope.load`. The first argument names the case, and the others are its inputs."""

import dataclasses
import gc
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cclscope


def command(*arguments):
    return subprocess.run(["cclscope", *arguments], capture_output=True, text=True)


def failure(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} raised no {kind}")


def servers():
    return pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


def as_json(records):
    return json.loads(json.dumps([dataclasses.asdict(each) for each in records]))


def what_if(path):
    """Rank 2 works for 30 ms in each step, and its peers for 10 ms."""
    job = cclscope.load(path)
    assert (job.verdict, job.unjudged, job.findings[0].ranks) == ("findings", (), (2,))
    fixed = job.what_if(fix="rank=2")
    assert (fixed.change, fixed.ranks) == ("rank=2", (2,))
    assert 64 < fixed.gain_pct < 68 and 10_000 < fixed.step_us < 11_000, fixed
    assert job.what_if(fix="rank=1").gain_pct < 1

    both = job.what_if(fix=["rank=1", "rank=2"], scale=iter(["compute=0.5"]))
    printed = json.loads(
        command("what-if", path, "--fix=rank=1", "--fix=rank=2", "--scale=compute=0.5", "--json").stdout
    )
    assert as_json([both])[0].items() <= printed.items() and 5_000 < both.step_us < 5_500, both
    assert job.what_if(scale="all_reduce=2").gain_pct < 0

    assert "choose from node0, node1" in failure(cclscope.Error, job.what_if, fix="host=node9")
    assert "all_reduce" in failure(cclscope.Error, job.what_if, scale="allreduce=0.5")
    assert "something to fix" in failure(cclscope.Error, job.what_if)
    for bad in (2, [2], {"all_reduce": 0.5}):
        assert "all_reduce=0.5" in failure(TypeError, job.what_if, scale=bad)


def baseline(path):
    """The log's own figures are the expectation, where the model's would be far higher."""
    assert set(cclscope.load(path).table("performance")["expected_from"].to_pylist()) == {"model"}
    rows = cclscope.load(path, baseline=pathlib.Path(path)).table("performance").to_pylist()
    assert all(row["expected_from"] == "baseline" for row in rows), rows
    assert all(abs(row["expected_busbw_gbps"] / row["busbw_gbps"] - 1) < 0.01 for row in rows), rows
    assert "missing.log" in failure(cclscope.Error, cclscope.load, path, baseline="missing.log")


def tables(*inputs):
    schemas = {}
    for path in inputs:
        report = json.loads(command("report", path, "--json", "--warmup=1").stdout)
        with cclscope.load(path, warmup=1) as job:
            assert as_json(job.findings) == report.pop("findings")
            assert as_json(job.unjudged) == report.pop("unjudged")
            assert job.verdict == report.pop("verdict")
            for name in ("summary", "warnings", "notes"):
                assert list(getattr(job, name)) == report.pop(name)
            assert set(report) - set(job.table_names) == {"cclscope", "replay", "stalled_ranks", "lost_events"}
            for name in job.table_names:
                table = job.table(name)
                assert table.to_pylist() == report[name], name
                # A table has its types whether it has rows or not.
                assert schemas.setdefault(name, table.schema) == table.schema
    types = [str(schemas["stragglers"].field(name).type) for name in ("rank", "host", "caused_wait_us", "blamed")]
    assert types == ["int64", "string", "double", "bool"]


def exports(path):
    odd = os.fsdecode(b"caf\xe9")
    shutil.copytree(path, odd)
    job = cclscope.load([pathlib.Path(odd)])
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    job.write_report(odd + ".csv")
    job.write_timeline(pathlib.Path("timeline.json"))
    job.write_traces("traces")
    job.write_parquet("tables")
    for ours, arguments in [
        (odd + ".csv", ["report", "-o", "its.csv"]),
        ("timeline.json", ["trace", "-o", "its.json"]),
        ("traces", ["export", "-o", "its-traces"]),
        ("tables", ["export", "--parquet", "-o", "its-tables"]),
    ]:
        command(*arguments, path).check_returncode()
        subprocess.run(["diff", "-r", ours, arguments[-1]], check=True)


def errors(path):
    pathlib.Path("notes.txt").write_text("no input")
    for bad in ("missing", "notes.txt"):
        assert command("report", bad).stderr == f"cclscope: error: {failure(cclscope.Error, cclscope.load, bad)}\n"
    assert "no such attempt" in failure(cclscope.Error, cclscope.load, path, attempt=2)
    assert "no input" in failure(cclscope.Error, cclscope.load)
    assert "hang_timeout" in failure(ValueError, cclscope.load, path, hang_timeout=-1)
    assert not servers()

    job = cclscope.load(path)
    assert "stragglers" in failure(cclscope.Error, job.table, "colectives")
    assert ".html" in failure(cclscope.Error, job.write_report, "report.doc")
    assert "can't write" in failure(cclscope.Error, job.write_timeline, "missing/trace.json")
    assert "one of the inputs" in failure(cclscope.Error, job.write_report, os.path.join(path, "0.pt.trace.json"))
    failure(dataclasses.FrozenInstanceError, setattr, job.findings[0], "kind", "none")
    assert job.table("ranks").num_rows == 8
    os.kill(int(servers()[0]), signal.SIGKILL)
    assert "signal 9" in failure(cclscope.Error, job.table, "ranks")
    job.close()
    assert "closed" in failure(cclscope.Error, job.table, "ranks")

    sys.modules["pyarrow"] = sys.modules["pyarrow.parquet"] = None
    assert "cclscope[arrow]" in failure(ImportError, cclscope.load(path).table, "ranks")

    other = pathlib.Path("other/cclscope")
    other.parent.mkdir()
    other.write_text("""#!/bin/sh\necho '{"protocol": 0}'\n""")
    other.chmod(0o755)
    os.environ["PATH"] = "other"
    assert "another release" in failure(cclscope.Error, cclscope.load, path)


def interrupt_a_request(job):
    """The server can't answer until somebody reads the pipe that it writes to."""
    os.mkfifo("pipe.json")
    interrupted = threading.Event()

    def press_ctrl_c():
        with open("pipe.json", "rb") as pipe:
            os.killpg(0, signal.SIGINT)
            interrupted.wait()
            pipe.read()

    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    failure(KeyboardInterrupt, job.write_timeline, "pipe.json")
    interrupted.set()


def lifetime(path):
    job = cclscope.load(path)
    (server,) = servers()
    assert b"libcclscope" not in pathlib.Path(f"/proc/{server}/maps").read_bytes()
    assert b"CCLSCOPE_DIR" not in pathlib.Path(f"/proc/{server}/environ").read_bytes()

    expected = [job.table(name) for name in job.table_names]
    interrupt_a_request(job)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(job.table, job.table_names * 4)) == expected * 4

    child = os.fork()
    if child == 0:
        is_refused = "fork" in failure(cclscope.Error, job.table, "ranks")
        job.close()
        os._exit(0 if is_refused else 1)
    assert os.waitpid(child, 0)[1] == 0 and job.table("ranks").num_rows == 8

    del job
    gc.collect()
    assert not servers()
    global left_open
    left_open = cclscope.load(path)
    print(*servers())


globals()[sys.argv[1]](*sys.argv[2:])
