"""Uses an installed cclscope as a new user would, in an empty folder. The PATH needs only `cclscope`."""

from __future__ import annotations

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import cclscope

JOB = "import cclscope; cclscope.span('installed')(print)()"


def command(*arguments: str) -> str:
    return subprocess.run(["cclscope", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def check_recording() -> None:
    command("run", "-o", "own", "--", sys.executable, "-c", JOB)
    command("trace", "own", "-o", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("installed") == 1


def check_demo() -> None:
    command("demo", "-o", "demo", "--delay-rank", "2")
    assert Path("demo/report.html").stat().st_size > 0
    report = json.loads(command("report", "demo/capture", "--json"))
    assert report["findings"][0]["ranks"] == [2], report["findings"]
    command("report", "demo/capture", "-o", "report.xlsx")
    assert zipfile.ZipFile("report.xlsx").testzip() is None


def check_api() -> None:
    with cclscope.load("demo/capture") as job:
        assert job.findings[0].ranks == (2,), job.findings
        assert job.what_if(fix="rank=2").gain_pct > 0


if __name__ == "__main__":
    check_recording()
    check_demo()
    check_api()
