"""A late device runs work only when something needs it."""

RACES = """
    import torch
    from vllm_ascend_mtp import simulator

    simulator.install()
    main, side = torch.npu.current_stream(), torch.npu.Stream()

    def reuse_a_pinned_buffer(careful):
        pinned = torch.ones(1).pin_memory()
        uploaded = pinned.to("npu", non_blocking=True)
        if careful:
            main.synchronize()
        pinned.zero_()
        return uploaded.item() == 1

    def read_from_another_stream(careful):
        with torch.npu.stream(side):
            written = torch.zeros(1, device="npu") + 1
        if careful:
            main.wait_stream(side)
        right = (written * 1).item() == 1
        side.synchronize()
        return right

    def poll():
        x, event = torch.ones(1, device="npu") + 1, torch.npu.Event()
        event.record()
        return next(tries for tries in range(100) if event.query())

    for race in reuse_a_pinned_buffer, read_from_another_stream:
        print(*(sum(race(careful) for _ in range(200)) for careful in (True, False)))
    print(max(poll() for _ in range(20)))
"""


def test_races_show_only_when_late_and_a_seed_repeats_them(run_python):
    def outcome(**environment):
        run = run_python(RACES, **environment)
        assert run.returncode == 0, run.stderr
        return [int(count) for count in run.stdout.split()]

    assert outcome() == [200, 200, 200, 200, 0]
    late = outcome(VLLM_ASCEND_MTP_SIM_LATE_SEED="1")
    waited, reused, ordered, unordered, polls = late
    assert (waited, reused, ordered) == (200, 0, 200)
    assert 0 < unordered < 100  # The streams interleave.
    assert polls > 0
    assert outcome(VLLM_ASCEND_MTP_SIM_LATE_SEED="1") == late
