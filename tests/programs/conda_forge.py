"""conda-forge's newest builds, kept where any user can read them. Remove CACHE to update."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(f"/var/tmp/roi-conda-{os.geteuid()}")


def conda_prefix(*packages: str) -> Path | None:
    """None if they must be installed and there is no micromamba."""
    CACHE.mkdir(exist_ok=True)
    assert CACHE.lstat().st_uid == os.geteuid(), f"{CACHE} belongs to another user"
    CACHE.chmod(0o755)
    prefix = CACHE / "+".join(packages)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            if not shutil.which("micromamba"):
                return None
            subprocess.run(["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge",
                            *packages], check=True, umask=0o022)
            (prefix / "complete").touch()
    return prefix
