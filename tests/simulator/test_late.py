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


RACES_IN_A_GRAPH = """
    import torch
    from vllm_ascend_mtp import simulator

    simulator.install()
    side, source = torch.npu.Stream(), torch.zeros(4, device="npu")

    def fork_before_the_input_is_written(main, careful):
        written = torch.zeros_like(source)
        side.wait_stream(main)
        written.copy_(source)
        if careful:
            side.wait_stream(main)
        with torch.npu.stream(side):
            result = written * 1
        main.wait_stream(side)
        return result

    def read_before_the_join(main, careful):
        side.wait_stream(main)
        with torch.npu.stream(side):
            written = source * 1
        if careful:
            main.wait_stream(side)
        result = written * 1
        main.wait_stream(side)
        return result

    def free_what_the_other_stream_reads(main, careful):
        written = source * 1
        side.wait_stream(main)
        with torch.npu.stream(side):
            result = written * 1
        if careful:
            written.record_stream(side)
        del written
        source * 0
        main.wait_stream(side)
        return result

    def free_what_only_this_stream_reads(main, careful):
        side.wait_stream(main)
        with torch.npu.stream(side):
            result = source * 1 * 1
        source * 0
        main.wait_stream(side)
        return result

    def right_replays(program, careful):
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            result = program(torch.npu.current_stream(), careful)
        right = 0
        for value in range(1, 101):
            source.fill_(value)
            graph.replay()
            right += result.tolist() == [value] * 4
        return right

    for program in (
        fork_before_the_input_is_written,
        read_before_the_join,
        free_what_the_other_stream_reads,
        free_what_only_this_stream_reads,
    ):
        print(*(right_replays(program, careful) for careful in (True, False)))
"""


def test_races_inside_a_graph_show_only_when_late(run_python):
    def outcome(**environment):
        run = run_python(RACES_IN_A_GRAPH, **environment)
        assert run.returncode == 0, run.stderr
        return [tuple(map(int, line.split())) for line in run.stdout.splitlines()]

    assert outcome() == [(100, 100)] * 4
    *races, sound = outcome(VLLM_ASCEND_MTP_SIM_LATE_SEED="1")
    assert sound == (100, 100)
    for careful, careless in races:
        assert careful == 100
        assert 10 < careless < 90
