"""A real disk that fills up, and a checkpoint that is really cut short, under two ranks."""

import contextlib
import shutil
import time

from tests import jobs
from tests.cluster.rig import Rig, why_unavailable
from tests.conftest import require


def test_a_full_disk_and_then_a_truncated_checkpoint(reference, workspace):
    require(why_unavailable() is None, why_unavailable())
    train = f"mpirun -np 2 --host n1:2 python -m mpi_train {' '.join(jobs.EXACT)} --epochs 3"
    with Rig(hosts=1) as rig:
        folder = rig.path("n1", workspace / "results")
        rig.run("n1", "mkdir results && mount -t tmpfs -o size=2m tmpfs results", cwd=workspace)
        rig.run("n1", f"{train} --max_time 0.001s", cwd=workspace, status=75)
        saved = {path: path.read_bytes() for path in folder.glob("*.pt*")}

        # Room for the small files, but not for a checkpoint.
        free = shutil.disk_usage(folder).free
        (folder / "filler").write_bytes(bytes(free - 40_000))
        output = rig.run("n1", train, cwd=workspace, status=1)
        assert output.count("Cannot write results/checkpoint.pt: No space left") == 1
        assert "Traceback" not in output and jobs.summary(folder)["status"] == "failed"
        assert all(path.read_bytes() == content for path, content in saved.items())

        # No room at all, from the middle of a job on.
        (folder / "filler").unlink()
        shutil.copytree(folder, workspace / "kept")
        job = rig.start("n1", f"{train}000", cwd=workspace)
        jobs.wait_for(lambda: jobs.summary(folder)["status"] == "running", job)
        with (folder / "filler").open("wb", buffering=0) as filler:
            while job.poll() is None:
                with contextlib.suppress(OSError):
                    filler.write(bytes(1 << 21))
                time.sleep(0.001)
        assert "No space left" in jobs.finish(job, status=1)
        assert jobs.summary(folder)["status"] == "failed"

        (folder / "filler").unlink()
        shutil.copytree(workspace / "kept", folder, dirs_exist_ok=True)
        (folder / "checkpoint.pt").write_bytes(saved[folder / "checkpoint.pt"][:5000])
        assert "Going back to results/checkpoint.previous.pt" in rig.run("n1", train, cwd=workspace)
        jobs.assert_same_run(folder, reference / "results")
