"""Reservations of the disk quota. tests/kv_cache/test_disk_quota.py tests the quota through running models."""

import errno
import subprocess
import sys
import time

import pytest
from filelock import FileLock, Timeout

from overspill.storage import disk_quota
from overspill.storage.disk_quota import DirectoryLock, DiskQuota, DiskReservation, QuotaUsage

EXIT_WITHOUT_RELEASE_SCRIPT = """
import os, pathlib, sys
from overspill.storage.disk_quota import DiskQuota, DiskReservation
reservation = DiskReservation(DiskQuota(pathlib.Path(sys.argv[1]), 1000))
reservation.resize(1000)
os._exit(0)
"""


@pytest.fixture
def quota(tmp_path):
    return DiskQuota(tmp_path, limit_bytes=1000)


def list_reservation_ids(quota):
    return {path.stem for path in quota.swap_directory.iterdir()} - {"overspill"}


def test_reservations_share_the_limit(quota):
    ring = DiskReservation(quota, is_ring=True)
    swap = DiskReservation(quota)
    ring.resize(1000)
    ring.resize(60)
    swap.resize(900)
    with pytest.raises(OSError, match="exceeds --disk"):
        swap.resize(941)
    assert quota.measure_usage() == QuotaUsage(page_bytes=0, ring_bytes=60, offload_bytes=900)
    ring.release()
    swap.resize(1000)
    swap.release()
    assert not list_reservation_ids(quota)


def test_new_reservation_removes_dead_and_orphaned_files(quota):
    subprocess.run([sys.executable, "-c", EXIT_WITHOUT_RELEASE_SCRIPT, quota.cache_dir], check=True)
    (quota.swap_directory / f"{'0' * 16}-ring.reclaim").touch()
    (quota.swap_directory / "notes.claim").write_text("1000")
    reservation = DiskReservation(quota)
    reservation.resize(1000)
    assert list_reservation_ids(quota) == {reservation.reclaim_path.stem, "notes"}


def test_claim_without_zero_padding_counts_while_its_owner_holds_the_lock(quota):
    """A process of commit 657b0e9, which may share the cache directory, writes its size without padding."""
    quota.swap_directory.mkdir()
    claim_path = quota.swap_directory / f"{'0' * 16}-ring.claim"
    claim_path.write_text("600")
    with FileLock(claim_path.with_suffix(".alive")):
        assert quota.measure_usage() == QuotaUsage(page_bytes=0, ring_bytes=600, offload_bytes=0)
    assert quota.measure_usage().total_bytes == 0


def test_failed_resize_keeps_the_published_size(quota):
    resource = pytest.importorskip("resource")
    reservation = DiskReservation(quota)
    reservation.resize(500)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, original_limits[1]))  # Every write now fails, as on a full drive.
    try:
        with pytest.raises(OSError, match="too large"):
            reservation.resize(600)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert quota.measure_usage().offload_bytes == reservation.size_bytes == 500


def test_reservation_still_counts_if_its_lock_cannot_be_tested(quota, monkeypatch):
    def raise_descriptor_error(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    reservation = DiskReservation(quota)
    reservation.resize(500)
    monkeypatch.setattr(disk_quota.FileLock, "acquire", raise_descriptor_error)
    assert quota.measure_usage().offload_bytes == 500


def test_unresponsive_ring_is_waited_for_only_once(quota, monkeypatch):
    ring = DiskReservation(quota, is_ring=True)
    ring.resize(1000)
    monkeypatch.setattr(disk_quota, "RECLAIM_TIMEOUT_S", 0.05)
    assert not DiskReservation(quota).reclaim_space(100)
    assert ring.reclaim_path.exists()
    monkeypatch.setattr(time, "sleep", lambda duration_s: pytest.fail("waited for the same request again"))
    assert not DiskReservation(quota).reclaim_space(100)


def test_directory_lock_does_not_wait_again_after_a_timeout(tmp_path, monkeypatch):
    def enter_lock():
        with lock.acquire():
            pass

    lock = DirectoryLock(tmp_path)
    monkeypatch.setattr(disk_quota, "LOCK_TIMEOUT_S", 0.01)
    with DirectoryLock(tmp_path).acquire():
        with pytest.raises(Timeout):
            enter_lock()
        monkeypatch.setattr(time, "sleep", lambda duration_s: pytest.fail("waited for the same holder again"))
        with pytest.raises(Timeout):
            enter_lock()
    enter_lock()
