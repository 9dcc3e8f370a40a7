from flatstep.files.room import free_in_cgroups


def group(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"memory.{name}").write_text(f"{text}\n")


def test_a_slurm_jobs_limit_counts_wherever_it_is_set(tmp_path):
    (membership := tmp_path / "cgroup").write_text("0::/slurm/job_7/step_0\n4:memory:/slurm/job_7\n3:cpu:/other\n")
    group(tmp_path / "slurm/job_7/step_0", max="max", stat="anon 100\nfile 900")
    group(tmp_path / "slurm/job_7", max=1000, stat="anon 300\nfile 700")
    group(tmp_path / "memory/slurm/job_7", limit_in_bytes=2000, stat="total_rss 500")
    assert list(free_in_cgroups(membership, tmp_path)) == [700, 1500]
    assert not list(free_in_cgroups(tmp_path / "missing", tmp_path))
