"""The schedulers and workers that kelpiex starts let in no one else. All are on loopback."""

import gc
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import dask
import psutil
import pytest
from distributed import Client, LocalCluster, Security, default_client

import kelpiex as kx
from kelpiex._parallel import batch_system, clusters
from kelpiex._parallel.batch_jobs import BatchJobs
from tests.support.campaigns import add_run
from tests.support.real_photons import N_CROSSTALK, NEIGHBOURS, write_linospad2

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


def listening(process):
    return {
        f"{ip}:{port}" for each in process.net_connections() if not each.raddr for ip, port in [each.laddr]
    }


@contextmanager
def only_tls_ports(cluster):
    """Starts the cluster, and checks that its scheduler, nanny and worker have one TLS port each."""
    before = listening(psutil.Process())
    with clusters.connected(cluster, [], wait_s=120, say=print):
        client = default_client()
        ((worker, pid),) = client.run(os.getpid).items()
        nanny = client.run(lambda dask_worker: dask_worker.nanny)[worker]
        processes = {psutil.Process(), psutil.Process(pid), psutil.Process(pid).parent()}
        ports = set().union(*map(listening, processes)) - before
        assert {f"tls://{port}" for port in ports} == {client.scheduler.address, worker, nanny}
        assert all(port.startswith("127.0.0.1:") for port in ports)
        yield client, processes


@pytest.mark.slow
def test_a_client_without_the_credentials_is_turned_away():
    with only_tls_ports(clusters.local_processes(1)) as (ours, _):
        address = ours.scheduler.address
        # It trusts our scheduler, so only the scheduler can be the one that refuses.
        stranger = Security.temporary()
        stranger.tls_ca_file = ours.security.tls_ca_file
        for target, security in [(address.replace("tls", "tcp"), None), (address, stranger)]:
            with pytest.raises(OSError, match=r"(?i)timed out|ssl|closed"):
                Client(target, security=security, timeout=1, set_as_default=False)
        with Client(address, security=ours.security, set_as_default=False) as welcome:
            assert welcome.submit(abs, -3).result() == 3


@pytest.mark.slow
def test_slurm_jobs_use_tls_on_one_interface_and_their_key_stays_private(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_system, "get_ip", lambda: "127.0.0.1")  # the address of the default route
    logs = tmp_path / "logs"
    (logs / ".kelpiex-keys-of-a-killed-command").mkdir(parents=True)
    with only_tls_ports(batch_system.batch_system("slurm", BatchJobs(), logs)) as (client, processes):
        (folder,) = logs.glob(".*")
        assert {path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {0o700, 0o600}
        secret = (folder / "key.pem").read_text().splitlines()[5]
        shown = [client.cluster.job_script(), *(f"{p.cmdline()} {p.environ()}" for p in processes)]
    assert not folder.exists()
    shown += [log.read_text() for log in logs.iterdir()]
    assert any("Registered to: " in text for text in shown)
    assert not any(secret in text for text in shown)


def test_a_key_is_not_written_where_others_could_read_it(tmp_path, monkeypatch):
    def as_on_a_share(path, mode, mkdir=os.mkdir):
        mkdir(path)
        os.chmod(path, 0o755)

    monkeypatch.setattr(os, "mkdir", as_on_a_share)
    with pytest.raises(kx.KelpieError, match="shared-temp-directory"):
        batch_system._credentials("slurm", tmp_path).__enter__()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_running_scheduler_is_reached_with_the_configured_credentials(cli, tmp_path):
    add_run(tmp_path / "raw", "DCR_S0C")
    security, pem = Security.temporary(), tmp_path / "both.pem"
    pem.write_text(security.tls_client_cert + security.tls_client_key)
    local = {"processes": False, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, security=security, **local) as cluster:
        command = ("reprocess", tmp_path / "raw", "--out", tmp_path / "out")
        command += ("--scheduler", cluster.scheduler_address, "--wait", "5s")
        refused = cli(*command)
        assert refused.exit_code == 1
        assert "distributed.comm.tls" in refused.stderr
        with dask.config.set({f"distributed.comm.tls.{key}": str(pem) for key in ("ca-file", "client.cert")}):
            assert cli(*command).exit_code == 0
    del refused
    gc.collect()
    assert dask.config.get("scheduler", None) is None


@pytest.mark.slow
def test_real_photons_go_through_archive_and_reprocess_over_tls(cli, tmp_path, monkeypatch):
    class NotingClient(Client):
        def __init__(self, cluster, **options):
            addresses.append(cluster.scheduler_address)
            super().__init__(cluster, **options)

    addresses = []
    monkeypatch.setattr(clusters, "Client", NotingClient)
    monkeypatch.chdir(tmp_path)
    Path("raw").mkdir()
    write_linospad2(Path("raw"))
    a, b = ([list(pixel) for pixel in group] for group in zip(*NEIGHBOURS, strict=True))
    Path("recipe.toml").write_text(
        f'[defaults]\nclock = "500ns"\na = {a}\nb = {b}\npairing = "one_to_one"\nwindow = "20ns"\n'
        'analyses = ["coincidences"]'
    )
    done = cli("archive", "raw", "--out", "archive", "--workers", 2)
    assert done.exit_code == 0, done.output
    done = cli("reprocess", "archive", "--out", "out", "--recipe", "recipe.toml", "--workers", 2)
    assert done.exit_code == 0, done.stderr
    peak = kx.load("out/lino_ORT.h5")["fit_peak"]
    print(f"{peak.n_coincidences:.1f} +- {peak.n_coincidences_error:.1f} pairs")
    assert abs(peak.n_coincidences - N_CROSSTALK) < peak.n_coincidences_error < 15
    assert [address[:16] for address in addresses] == ["tls://127.0.0.1:"] * 2
