"""The commands on a model that is split over devices."""

import pytest

RUN = ("run", "hi", "-n", 4, "-t", 0, "-c", 256, "--json")


def test_flags_and_variables_name_a_split(hipfire):
    flagged = hipfire(*RUN, "--device", "CPU, cpu", "--split", "3, 1").json
    assert "layers 0 to 2) + cpu (" in flagged["device"] and flagged["device"].endswith("layer 3)")
    assert hipfire(*RUN, DEVICE="cpu,cpu", SPLIT="3,1").json["device"] == flagged["device"]
    alone = hipfire(*RUN, "--device", "cpu", DEVICE="cpu,cpu", SPLIT="3,1").json
    assert "layer" not in alone["device"] and alone["token_ids"] == flagged["token_ids"]
    assert "-ngl has no effect" in hipfire(*RUN, "-ngl", 2).err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--device cpu,cpu --split 3,3", "adds up to 6 layers, but the model has 4"),
        ("--device cpu,cpu --split 4", "is for 1 device, but --device names 2"),
        ("--split 2,2", "is for 2 devices, but --device names 1"),
        ("--device cpu,cpu --split 0.5,0.5", "--split must be a number of layers for each device"),
        ("--device cpu,auto", "unknown device 'cpu,auto'"),
        ("--device cpu,", "unknown device 'cpu,'"),
        ("--device cpu,cpu -ngl 2", "use only --split"),
        ("--device cpu,hip:99", "HIP"),
    ],
)
def test_a_wrong_split_is_refused(hipfire, flags, complaint):
    outcome = hipfire("run", "hi", *flags.split())
    assert outcome.status and complaint.lower() in " ".join(outcome.err.lower().split())


def test_show_plans_each_device(hipfire):
    request = ("show", "-c", 256, "--device", "cpu,cpu", "--split", "1,3")
    whole, shares = (
        hipfire(*request[:3], "--json").json["memory"],
        hipfire(*request, "--json").json["devices"],
    )
    assert [(share["first_layer"], share["layers"]) for share in shares] == [(0, 1), (1, 3)]
    for part in "weights", "caches":
        assert sum(share["memory"][part] for share in shares) == whole[part]
    assert hipfire(*request).out.count("Memory on cpu") == 2


def test_a_cost_table_belongs_to_its_split(hipfire, any_timings):
    split = ("--device", "cpu,cpu", "--threads", 1, "--split")
    assert hipfire("calibrate", "-c", 256, *split, "1,3").status == 0
    sources = [hipfire(*RUN, *split, counts).json["speculation"]["cost_source"] for counts in ("1,3", "2,2")]
    assert sources == ["calibrated", "generic"]


def test_doctor_checks_a_split(hipfire):
    report = hipfire("doctor", "--device", "cpu,cpu", "--tokens", 32, "--json").json
    assert report["passed"] and "layers 2 to 3" in report["checks"]["cpu,cpu"][0]["detail"]


def test_bench_takes_a_split(hipfire):
    flags = "--device cpu,cpu --split 1,3 --threads 1 -n 4 --runs 1 --synthetic-acceptance 0.5 --json"
    assert hipfire("bench", *flags.split()).json["results"][0]["device"].endswith("layers 1 to 3)")


def test_a_profile_times_every_device(hipfire):
    alone, split = (
        hipfire("bench", "--profile", "-c", 64, "--json", "--device", device).json["profiles"][0]["passes"][
            0
        ]["ops"]
        for device in ("cpu", "cpu,cpu")
    )
    assert sum(op["bytes"] for op in split) == sum(op["bytes"] for op in alone)
